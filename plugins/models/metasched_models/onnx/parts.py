"""Finding every node of an ONNX model that cannot be compiled.

The model is imported as usual. The outputs of a node that is refused then count as further inputs,
with the types that ONNX Runtime gives them, and with open dimensions wherever sizes are unknown.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import shape_inference

from metasched import MetaschedError, UsageError
from metasched.backends import Argument, ModelOptions, Program
from metasched.sizes import Extent, Size, names_in, value_of

from ..check import liberties
from ..check.checks import resized
from ..check.examples import drawn_input
from ..check.verdicts import Misread
from ..graph.constraints import Constraints
from ..graph.nodes import (
    Conv,
    Dequantise,
    Generated,
    Input,
    MatMul,
    Node,
    Reshape,
    Shape,
    View,
    node,
)
from ..parts.partition import (
    PRODUCTS_AN_ELEMENT,
    Divider,
    Divisible,
    Pieces,
    PlanItem,
    in_parts,
    surveyed,
)
from ..parts.segments import Segment, Unit
from ..pipeline import to_program
from ..ranges import batches_of, default_ranges
from ..shapes import choose_shapes, dimension_names, own_ranges, with_extents
from ..source import COMPUTED_TYPES, DeclaredInput, Refusal, Source
from .branches import in_branches
from .file import OnnxFile
from .importer import (
    Importer,
    Scope,
    describe,
    first_scope,
    needed_nodes,
    reads,
)
from .probe import Probe
from .reference import type_of

_PROBED_SIZE = 64
"""Of a dimension that has no range. Windows and strides leave nothing of a much smaller one."""
_COUNTING = "Compress ConstantOfShape Loop NonMaxSuppression NonZero Range Slice TopK Unique"
"""An extent of 1 from one of these may be chance. From any other, it is taken to be fixed."""


def read(source: OnnxFile, options: ModelOptions) -> Program:
    source.operators = options.operators
    while True:
        try:
            return _read(source, options)
        except Misread as error:
            if source.misread.keys() >= error.nodes.keys():
                raise
            source.misread = {**source.misread, **error.nodes}


def _read(source: OnnxFile, options: ModelOptions) -> Program:
    try:
        return to_program(source, options)
    except Refusal as refusal:
        inputs = _merged(choose_shapes(source, options))
        least = dict.fromkeys(dimension_names(source, inputs), 1)
        branched = in_branches(source, options, [a.at(least) for a in inputs], _steps)
        return branched or in_parts(lambda: OnnxParts(source, options), refusal, options)


def _steps(
    branch: OnnxFile, options: ModelOptions, refusal: MetaschedError, pieces: Pieces
) -> list[PlanItem]:
    model = surveyed(lambda: OnnxParts(branch, options), refusal, options)
    return Divider(model, options, pieces).steps()


class OnnxParts(Divisible):
    framework, package = OnnxFile.framework, "onnxruntime"

    def __init__(self, source: OnnxFile, options: ModelOptions) -> None:
        self.path, self._source = source.path, source
        self.outputs = [output.name for output in source.proto.graph.output]
        self._nodes, self._needed = needed_nodes(source.proto.graph.node, self.outputs)
        if not {name for each in self._nodes for name in each.output}.issuperset(self.outputs):
            raise UsageError("an output is an input or a weight.")
        inputs = _merged(choose_shapes(source, options))
        names = dimension_names(source, inputs)
        self._given = own_ranges(source, options.ranges)
        self.ranges = _default_ranges(inputs, self._nodes) | dict(self._given)
        self._sizes, self._probe = self._first_probe(inputs, options)
        self._known = Constraints(names)
        self._known.has_learnt = True
        while self._known.has_learnt:
            resolved = (tuple(map(self._known.resolved, a.extents)) for a in inputs)
            self._scope = first_scope(source, list(map(with_extents, inputs, resolved)))
            self._counted: set[Node] = set()
            with self._known.collecting():
                self.units = list(self._surveyed(self._scope))
        self.inputs = [argument.at(self._sizes) for argument in inputs]

    def values(self, names: Sequence[str]) -> list[Any]:
        return self._probe.values(names)

    def seconds(self) -> Mapping[Unit, float]:
        return dict(zip(self.units, self._probe.seconds(self._nodes, self.outputs), strict=True))

    def source(self, segment: Segment) -> Source:
        part = self._excerpt(segment)
        part.inputs = list(map(self._declared, segment.inputs))
        return part

    def serialised(self, segment: Segment) -> bytes:
        return self._excerpt(segment).with_weights().SerializeToString()

    def _excerpt(self, segment: Segment) -> OnnxFile:
        nodes = [unit.content for unit in segment.units]
        return self._source.excerpt(nodes, self._probe.declared(segment.inputs), segment.outputs)

    def _declared(self, name: str) -> DeclaredInput:
        """Equal extents get the same name, and the model's own dimensions keep theirs."""
        value = self._scope[name]
        assert isinstance(value, Node)

        def dim(extent: Extent) -> int | str:
            if not isinstance(extent, Size):
                return extent
            return extent.names[0] if extent.linear() == (extent.names[0], 1, 0) else str(extent)

        return DeclaredInput(name, value.dtype, tuple(map(dim, value.shape)))

    def _first_probe(
        self, inputs: Sequence[Argument], options: ModelOptions
    ) -> tuple[dict[str, int], Probe]:
        """If it can, with no open dimension of 1, which would pass for a fixed one."""
        middle = dict.fromkeys(self.ranges, _PROBED_SIZE)
        middle |= {
            name: math.isqrt(max(low, 1) * high) for name, (low, high) in self._given.items()
        }
        batches = [name for name in batches_of(inputs) if name not in self._given]
        tables = {x.input[1]: x.input[0] for x in self._nodes if x.op_type == "Gather"}
        rng = np.random.default_rng(0)

        def drawn(argument: Argument) -> Any:
            table = self._source.weights.get(tables.get(argument.name, ""))
            argument = dataclasses.replace(
                argument, index_limit=None if table is None else len(table)
            )
            return drawn_input(argument, rng, 0, is_positive=True).astype(argument.dtype)

        def probe(batch: int) -> tuple[dict[str, int], Probe]:
            sizes = {name: max(n, batch) for name, n in middle.items()} | dict.fromkeys(
                batches, batch
            )
            sized = [argument.at(sizes) for argument in inputs]
            given = resized(options.samples or {}, sized)
            example = {a.name: given.get(a.name, drawn(a)).astype(a.dtype) for a in sized}
            self._source.run(example)
            return sizes, Probe(self._source, example)

        with contextlib.suppress(UsageError):
            return probe(2)
        return probe(1)

    def _surveyed(self, scope: Scope) -> Iterator[Unit]:
        importer, opaque = Importer(self._source), set[str]()
        for proto in self._nodes:
            outputs = [name for name in proto.output if name in self._needed]
            unit = Unit(proto.op_type, proto.name or outputs[0], [*reads(proto)], outputs, proto)
            try:
                for name in opaque.intersection(unit.inputs):
                    raise Refusal(f"its input '{name}' is not a tensor of numbers")
                importer.run([proto], scope, outputs)
                results = [scope[name] for name in outputs]
                if not all(isinstance(scope[x], Node) for x in outputs if x in self.outputs):
                    raise Refusal("it gives an output that is not a tensor")
            except UsageError as error:
                start = f"{self.path}: {describe(proto)}: "
                unit.reason = (
                    str(error).removeprefix(start).removeprefix(f"{self.path}: ").rstrip(".")
                )
                for name, value in zip(outputs, self._probe.values(outputs), strict=True):
                    if isinstance(value, np.ndarray) and value.dtype.name in COMPUTED_TYPES:
                        shape = self._shape(proto, name, value.shape)
                        scope[name] = node(Input(name), [], shape, value.dtype.name)
                    else:
                        opaque.add(name)
            else:
                unit.is_free = all(map(_is_free, results))
                unit.work = self._work([x for x in results if isinstance(x, Node)])
            yield unit

    def _shape(self, proto: onnx.NodeProto, name: str, seen: tuple[int, ...]) -> Shape:
        given = {x: value for x in proto.input if isinstance(value := self._scope.get(x), Node)}
        extents = {str(n): n for value in given.values() for n in value.shape}
        inferred = _inferred(self._source.proto, proto, given).get(name, onnx.TypeProto())
        dims = inferred.tensor_type.shape.dim
        shape: list[Extent] = []
        for axis, size in enumerate(seen):
            dim = dims[axis] if len(dims) == len(seen) else onnx.TensorShapeProto.Dimension()
            if dim.dim_param in extents:
                shape.append(extents[dim.dim_param])
            elif dim.HasField("dim_value") or (
                size == 1 and proto.op_type not in _COUNTING.split()
            ):
                shape.append(size)
            else:
                own = re.sub(r"\W", "_", f"{name}_{axis}_{list(self._nodes).index(proto)}")
                self._sizes[own] = size
                shape.append(self._known.opened(own))
        return tuple(shape)

    def _work(self, results: list[Node]) -> float:
        """Of the nodes behind them that no earlier unit has made."""
        work = 0.0
        while results:
            if (x := results.pop()) not in self._counted:
                self._counted.add(x)
                results += x.inputs
                if x.inputs and not isinstance(x.op, View | Reshape | Dequantise):
                    depth = x.inputs[0].shape[-1] if isinstance(x.op, MatMul) else 0
                    depth = liberties.terms(x) if isinstance(x.op, Conv) else depth
                    most = max(value_of(each.size, self._sizes) for each in (x, x.inputs[0]))
                    work += most + value_of(x.size * depth, self._sizes) / PRODUCTS_AN_ELEMENT
        return work


def _is_free(value: Any) -> bool:
    """A sequence counts too, since only tensors pass between compiled parts."""
    return not isinstance(value, Node) or value.value is not None or isinstance(value.op, Generated)


def _inferred(
    model: onnx.ModelProto, proto: onnx.NodeProto, given: Mapping[str, Node]
) -> Mapping[str, onnx.TypeProto]:
    """What the standard knows of a node's outputs, from its inputs."""
    version = {entry.domain: entry.version for entry in model.opset_import}.get(proto.domain, 0)
    types = {name: type_of(x) for name, x in given.items()}
    small = {name: x.value for name, x in given.items() if x.value is not None and x.rank <= 1}
    known = {name: onnx.numpy_helper.from_array(value) for name, value in small.items()}
    try:
        schema = onnx.defs.get_schema(proto.op_type, version, proto.domain)
        return shape_inference.infer_node_outputs(schema, proto, types, known)
    except (
        onnx.defs.SchemaError,
        shape_inference.InferenceError,
        onnx.checker.ValidationError,
        KeyError,
    ):
        return {}


def _merged(shapes: Sequence[Sequence[Argument]]) -> list[Argument]:
    """Where `--input` gives several shapes, the dimensions in which they differ are open."""

    def common(*extents: Extent) -> Extent:
        is_same = len(set(extents)) == 1
        return extents[0] if is_same else Size.named("_or_".join(map(str, ("size", *extents))))

    return [
        with_extents(same[0], tuple(map(common, *(argument.extents for argument in same))))
        for same in zip(*shapes, strict=True)
    ]


def _default_ranges(inputs: Sequence[Argument], nodes: Sequence[Any]) -> dict[str, tuple[int, int]]:
    """The whole has no graph to tell its images by, so their ranks do."""
    has_windows = any(each.op_type in ("Conv", "MaxPool", "AveragePool") for each in nodes)
    images = [a for a in inputs if has_windows and len(a.shape) > 3]
    sides = {name: len(a.shape) - 2 for a in images for name in names_in(*a.extents[1:])}
    names = names_in(*(extent for a in inputs for extent in a.extents))
    return default_ranges(names, batches_of(inputs), sides, has_images=bool(images))
