"""Walking an ONNX graph, with every shape worked out, to make ours."""

import contextlib
import copy
import functools
import inspect
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from metasched import UsageError
from metasched.backends import Argument
from metasched.sizes import Undecided

from ..graph import builders, interpreter
from ..graph.constraints import demanded_by
from ..graph.nodes import Input, Node, Unsupported, constant, is_fixed, node
from ..passes import quantised
from ..source import COMPUTED_TYPES, NeedsFixedSizes, Refusal
from . import reference
from .ops import CONVERTERS
from .source import OnnxSource

Value = Node | list[Node] | None
"""A tensor, a sequence of them, or an optional input that is left out."""
Scope = MutableMapping[str, Value]

# These only pick among the elements of their first input, so they may as well pick its integers.
_PICKING = ("Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_TAKING_PACKED = ("Gather", "Gemm", "Identity", "MatMul", "Transpose")
"""Any other operator gets a block-quantised constant as floats."""
_SIZED_BY_VALUES = ("NonMaxSuppression", "NonZero", "Unique")


def import_graph(
    source: OnnxSource, inputs: Sequence[Argument]
) -> tuple[dict[str, Node], dict[str, Node]]:
    """The outputs and the values that are `source.rounded`, by name."""
    scope = first_scope(source, inputs)
    names, outputs = [output.name for output in source.proto.graph.output], {}
    Importer(source).run(source.proto.graph.node, scope, names)
    for name in names:
        if not isinstance(value := scope.get(name), Node):
            raise Refusal(f"{source.path}: the output '{name}' is not a tensor.")
        outputs[name] = value
    rounded = {name: scope.get(name) for name in source.rounded}
    return outputs, {name: x for name, x in rounded.items() if isinstance(x, Node)}


def first_scope(source: OnnxSource, inputs: Sequence[Argument]) -> Scope:
    scope: Scope = dict(source.constants)
    scope.update((a.name, node(Input(a.name), [], a.extents, a.dtype)) for a in inputs)
    return scope


class Importer:
    def __init__(self, source: OnnxSource) -> None:
        self._path, self._added = source.path, source.operators
        self._opsets = {_domain(entry.domain): entry.version for entry in source.proto.opset_import}
        self._functions = {(f.domain, f.name, f.overload): f for f in source.proto.functions}
        self._misread = source.misread

    def run(self, nodes: Iterable[onnx.NodeProto], scope: Scope, outputs: Iterable[str]) -> None:
        """Only what `outputs` need, so that nothing else can be refused."""
        nodes, needed = needed_nodes(nodes, outputs)
        for proto in nodes:
            if reason := self._misread.get(proto.output[0]):
                raise Refusal(f"{self._path}: {reason}.")
            try:
                with demanded_by(describe(proto)):
                    results = self._convert(proto, scope, needed)
                if missing := needed.intersection(proto.output[len(results) :]):
                    raise Unsupported(f"its output '{min(missing)}' is not supported")
            except UsageError:
                raise
            except Undecided as error:
                raise NeedsFixedSizes.of(f"{self._path}: {describe(proto)}", error) from None
            except (Unsupported, ValueError, IndexError, ArithmeticError) as error:
                raise Refusal(f"{self._path}: {describe(proto)}: {error}.") from None
            scope.update(zip(proto.output, results, strict=False))

    def _convert(self, proto: onnx.NodeProto, scope: Scope, needed: set[str]) -> Sequence[Value]:
        for name in proto.input:
            if name and name not in scope:
                raise Unsupported(f"nothing before it gives its input '{name}'")
        inputs = [scope[name] if name else None for name in proto.input]
        if _operator(proto) not in _TAKING_PACKED:
            inputs = [_evaluated(x) if isinstance(x, Node) and x.is_weight else x for x in inputs]
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._call(function, proto, inputs, needed)
        if added := self._added.get(_operator(proto)):
            return builders.converted(added, inputs, {a.name: _plain(a) for a in proto.attribute})
        if _operator(proto) in CONVERTERS and _domain(proto.domain):
            return self._apply(proto, inputs, scope)
        if _domain(proto.domain):
            raise Unsupported("the operator is not supported")
        if empty := reference.empty_outputs(proto, inputs, self._opsets):
            return empty
        if (kept := self._keeping_integers(proto, inputs)) is not None:
            return kept
        if reference.can_fold(proto, inputs):
            return self._folded(proto, inputs)
        return self._translated(proto, inputs, scope)

    def _folded(self, proto: onnx.NodeProto, inputs: list[Value]) -> Sequence[Value]:
        """An operator means the same on constants as on any input.

        ONNX's reference, which at times means something else, gets only what we cannot translate.
        """
        if all(x.dtype in COMPUTED_TYPES for x in inputs if isinstance(x, Node)):
            with contextlib.suppress(Unsupported, UsageError):
                return list(map(_evaluated, self._translated(proto, inputs, {})))
        return reference.fold(proto, inputs, self._opsets)

    def _translated(
        self, proto: onnx.NodeProto, inputs: Sequence[Value], scope: Scope
    ) -> Sequence[Value]:
        is_open = any(isinstance(x, Node) and not is_fixed(x.shape) for x in inputs)
        if proto.op_type in reference.MOVERS and not (is_open and proto.op_type in CONVERTERS):
            return reference.rearrange(proto, inputs, self._opsets)
        if proto.op_type in CONVERTERS:
            return self._apply(proto, inputs, scope)
        return self._as_defined(proto, inputs)

    def _as_defined(self, proto: onnx.NodeProto, inputs: Sequence[Value]) -> Sequence[Value]:
        inputs = [*inputs, *[None] * len(proto.input)][: len(proto.input)]
        if function := reference.definition(proto, inputs, self._opsets):
            return self._call(function, proto, inputs, set(filter(None, proto.output)))
        if proto.op_type.startswith(reference.RANDOM):
            raise Unsupported("random numbers are not supported")
        if proto.op_type in _SIZED_BY_VALUES:
            raise Unsupported("a shape that depends on the inputs' values is not supported")
        raise Unsupported("the operator is not supported")

    def _keeping_integers(
        self, proto: onnx.NodeProto, inputs: list[Value]
    ) -> Sequence[Value] | None:
        """Dequantised values remember their integers, even as constants, for a product to use."""
        if not inputs or not isinstance(first := inputs[0], Node):
            return None
        if proto.op_type == "DequantizeLinear":
            with contextlib.suppress(Unsupported):  # Constants of other types become floats.
                return self._apply(proto, inputs, {})
            return None
        origin = quantised.origin(first)
        if origin is None or origin.scale.value is None or not (origin.scale.value > 0).all():
            return None
        if proto.op_type != "Transpose" and not (proto.op_type in _PICKING and origin.is_uniform):
            return None

        def move(x: Node) -> Node:
            moved = self._apply(proto, [x, *inputs[1:]], {})[0]
            assert isinstance(moved, Node)
            return moved

        others = self._apply(proto, inputs, {})[1:] if proto.output[1:] else ()
        return [quantised.dequantise(origin.moved(move)), *others]

    def _apply(
        self, proto: onnx.NodeProto, inputs: Sequence[Value], scope: Scope
    ) -> Sequence[Value]:
        converter = CONVERTERS[_operator(proto)]
        signature = inspect.signature(converter)
        context = {
            "opset": self._opsets[""],
            "outputs": len(proto.output),
            "label": describe(proto),
            "definition": functools.partial(self._as_defined, proto),
        }
        named = {
            a.name: functools.partial(self._enter, a.g, scope) if a.HasField("g") else _plain(a)
            for a in proto.attribute
        }
        named |= {key: value for key, value in context.items() if key in signature.parameters}
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        try:
            signature.bind(*inputs, **named)
        except TypeError as error:
            raise Unsupported(f"this form of it is not supported ({error})") from None
        result = converter(*inputs, **named)
        return result if isinstance(result, tuple) else (result,)

    def _enter(
        self, graph: onnx.GraphProto, outer: Scope, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        own: Scope = {t.name: constant(numpy_helper.to_array(t)) for t in graph.initializer}
        own.update(zip((x.name for x in graph.input), inputs, strict=False))
        scope, names = ChainMap(own, outer), [output.name for output in graph.output]
        self.run(graph.node, scope, names)
        return [scope[name] for name in names]

    def _call(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        inputs: Sequence[Value],
        needed: set[str],
    ) -> Sequence[Value]:
        given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
        scope: Scope = dict.fromkeys(function.input)
        scope.update(zip(function.input, inputs, strict=False))
        pairs = zip(function.output, call.output, strict=False)
        inner = copy.copy(self)
        inner._misread = {}  # A function's values have names of their own.
        inner._opsets = self._opsets | {_domain(e.domain): e.version for e in function.opset_import}
        body = (_instance(proto, given, call) for proto in function.node)
        inner.run(body, scope, [own for own, name in pairs if name in needed])
        return [scope.get(name) for name in function.output]


def needed_nodes(
    nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes and the values that lead to `outputs`."""
    kept, names = [], set(outputs)
    for proto in reversed(list(nodes)):
        if not names.isdisjoint(proto.output):
            kept.append(proto)
            names.update(reads(proto))
    return kept[::-1], names


def reads(proto: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, proto.input)
    for graph in (attribute.g for attribute in proto.attribute if attribute.HasField("g")):
        yield from needed_nodes(graph.node, (output.name for output in graph.output))[1]


def _evaluated(x: Value) -> Value:
    """Of what depends on no input. The parts of a sequence are slices, which fold as they are."""
    if isinstance(x, Node) and x.value is None:
        return constant(interpreter.run([x], {})[0])
    return x


def _instance(
    proto: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto], call: onnx.NodeProto
) -> onnx.NodeProto:
    """A node of a function's body, with the attributes of one call."""
    name = f"{call.name or call.op_type}/{proto.name or proto.op_type}"
    made = helper.make_node(proto.op_type, proto.input, proto.output, name, domain=proto.domain)
    for attribute in proto.attribute:
        value = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if value is not None:
            made.attribute.append(value)
            made.attribute[-1].name = attribute.name
    return made


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return np.asarray(numpy_helper.to_array(value))
    return value.decode() if isinstance(value, bytes) else value


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _operator(proto: onnx.NodeProto) -> str:
    return ".".join(filter(None, (_domain(proto.domain), proto.op_type)))


def describe(proto: onnx.NodeProto) -> str:
    which = f"node '{proto.name}'" if proto.name else f"the node that gives {list(proto.output)}"
    return f"{_operator(proto)} in {which}"
