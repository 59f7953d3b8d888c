"""Walking a graph of ATen's operators, to make ours."""

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from metasched.runtime import as_tensor
from metasched.sizes import Size, Undecided

from ..graph import builders, interpreter, scanning
from ..graph.constraints import demanded_by
from ..graph.nodes import Node, Unsupported, constant, in_order, open_sizes
from ..source import COMPUTED_TYPES, NeedsFixedSizes, Refusal, Source
from . import numbers, ops
from .devices import CPU, gpu_of, moved
from .ops.checking import Assertion, asserted
from .program import FxNode, is_seeded, needed_calls, to_numpy, type_name
from .tracing import decomposed

_MOST_DEPTH = 12
_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_FAILURES = (Unsupported, TypeError, ValueError, IndexError, ArithmeticError)

Values = dict[FxNode, Any]
"""A tensor is a `Node`, and a size an `Extent`. Among several results, one may be a function that
makes it, so that only those that are used have to be possible."""


class Importer:
    def __init__(self, source: Source, hints: Mapping[str, int]) -> None:
        self._path, self._added, self._hints = source.path, source.operators, hints
        self._assertions: list[Assertion] = []
        self._label = ""

    def outputs(
        self, calls: Iterable[FxNode], values: Values, results: Sequence[FxNode]
    ) -> list[Node]:
        """Raises `Refusal`."""
        try:
            for call in calls:
                if call.target is not operator.getitem:
                    self._label = f"{call.target} in node '{call.name}'"
                with demanded_by(self._label):
                    values[call] = self._value(call, values, 0)
            return asserted([numbers.as_node(values[x]) for x in results], self._assertions)
        except Undecided as error:
            raise NeedsFixedSizes.of(f"{self._path}: {self._label}", error) from None
        except _FAILURES as error:
            raise Refusal(f"{self._path}: {self._label}: {error}.") from None

    def _value(self, call: FxNode, values: Values, depth: int) -> Any:
        target, traced = call.target, call.meta.get("val")
        args, kwargs = map_arg((call.args, call.kwargs), values.__getitem__)
        if target is operator.getitem:
            item = args[0][args[1]]
            return _as_traced(item() if callable(item) else item, traced)
        if target is torch.ops.higher_order.scan:
            return self._scanned(*args, depth=depth)
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise Unsupported("control flow is not supported")
        if not isinstance(target, torch._ops.OpOverload):
            return numbers.computed(target, args)
        args, kwargs = moved((args, kwargs), CPU) if gpu_of(call) else (args, kwargs)
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Node | Size)]
        is_known = all(isinstance(x, Node) and x.value is not None for x in operands)
        result = self._converted(target, args, kwargs, traced)
        if result is NotImplemented and is_known and _is_pure(target):
            result = _run(target, args, kwargs)
        if result is NotImplemented:
            result = self._decomposed(target, args, kwargs, depth)
        if isinstance(result, Assertion):
            self._assertions.append(result)
        return _as_traced(_folded(result) if is_known else result, traced)

    def _scanned(self, body: Any, firsts: Any, stacks: Any, others: Any, *, depth: int) -> Any:
        graph, known = body.graph, len(self._assertions)
        held = {x: operator.attrgetter(x.target)(body) for x in graph.find_nodes(op="get_attr")}
        held = {x: constant(to_numpy(y)) if torch.is_tensor(y) else y for x, y in held.items()}

        def step(states: Sequence[Node], rows: Sequence[Node]) -> tuple[Any, Any]:
            inputs = graph.find_nodes(op="placeholder")
            values = held | dict(zip(inputs, (*states, *rows, *others), strict=True))
            for call in needed_calls(graph):
                values[call] = self._value(call, values, depth)
            if len(self._assertions) > known:
                raise Unsupported("a scan that checks values is not supported")
            results = [values[x] for x in graph.output_node().args[0] if x is not None]
            return results[: len(states)], results[len(states) :]

        lasts, made = scanning.loop(step, stacks[0].shape[0], firsts, stacks)
        results = iter((*lasts, *made))
        return [x and next(results) for x in graph.output_node().args[0]]

    def _converted(self, target: Any, args: Any, kwargs: Any, traced: Any) -> Any:
        tensors = [x for x in pytree.tree_leaves(traced) if torch.is_tensor(x)]
        given = (x.dtype for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Node))
        types = [*(type_name(x.dtype) for x in tensors), *given]
        is_plain = all(x.layout == torch.strided for x in tensors)
        if not is_plain or not set(types).issubset(COMPUTED_TYPES):
            return NotImplemented
        if added := self._added.get(str(target)) or self._added.get(ops.name_of(target)):
            results = builders.converted(added, *ops.with_defaults(target, args, kwargs))
            return results if isinstance(traced, tuple | list) else results[0]
        return ops.convert(target, args, kwargs, dtype=next(iter(types), ""), label=self._label)

    def _decomposed(self, target: Any, args: Any, kwargs: Any, depth: int) -> Any:
        for x in pytree.tree_leaves((args, kwargs)):
            if isinstance(x, Node) and x.dtype not in COMPUTED_TYPES:
                raise Unsupported(f"the type {x.dtype} is not supported")
        found = decomposed(target, args, kwargs, self._hints) if depth < _MOST_DEPTH else None
        if found is None:
            raise Unsupported(_why_not(target, depth))
        calls, values, results = found
        for call in calls:
            values[call] = self._value(call, values, depth + 1)
        return map_arg(results, values.__getitem__)


def _why_not(target: Any, depth: int) -> str:
    if is_seeded(target):
        return "random numbers are not supported"
    if not _BY_VALUES.isdisjoint(target.tags):
        return "its result's size depends on the inputs' values"
    return (
        f"it needs {target}, which is not supported" if depth else "the operator is not supported"
    )


def _is_pure(target: Any) -> bool:
    return target.namespace in ("aten", "prims") and not is_seeded(target)


def _run(target: Any, args: Any, kwargs: Any) -> Any:
    """In PyTorch, on constants."""

    def tensor(x: Node) -> Any:
        return as_tensor(np.array(x.value)).reshape(x.shape)

    args, kwargs = pytree.tree_map_only(Node, tensor, (args, kwargs))
    with contextlib.suppress(RuntimeError, Refusal):
        result = target(*args, **kwargs)
        return pytree.tree_map_only(torch.Tensor, lambda x: constant(to_numpy(x)), result)
    return NotImplemented


def _folded(x: Any) -> Any:
    """Of what depends on no input."""
    if isinstance(x, Node) and x.value is None and not any(map(open_sizes, in_order([x]))):
        return constant(interpreter.run([x], {})[0])
    return x


def _as_traced(result: Any, traced: Any) -> Any:
    """In the type that PyTorch gives. A converter may leave it in the one that it computes in."""
    if not torch.is_tensor(traced):
        return result
    if not isinstance(result, Node):
        raise Unsupported("this result of it is not supported")
    pairs = zip(result.shape, traced.shape, strict=False)
    if result.rank != traced.dim() or any(type(a) is type(b) and a != b for a, b in pairs):
        raise Unsupported(f"it would give {result}, where PyTorch gives {list(traced.shape)}")
    dtype = type_name(traced.dtype)
    if dtype not in COMPUTED_TYPES and result.value is None:
        raise Unsupported(f"the type {dtype} is not supported")
    return ops.typed(result, dtype)
