"""Splitting one of AOTAutograd's graphs into a core for kernels, and what PyTorch does around it.

The core takes and gives contiguous tensors that share no memory. Around it, PyTorch computes sizes
and takes the views that lead to outputs. So outputs have the strides and the aliasing as traced.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from metasched import UsageError

from .devices import device_of

aten = torch.ops.aten

Layout = tuple[Sequence[int], Sequence[int]] | None
"""An output's shape and strides. None where only the kernels can tell."""
Core = Callable[[Sequence[Any], Sequence[Layout]], Sequence[Any]]

_WITH_EFFECTS, _CHECK = torch.ops.higher_order.with_effects, aten._linalg_check_errors.default
_ADDRESSING = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
)


@dataclass(frozen=True)
class Output:
    dtype: Any
    device: Any
    order: Sequence[int] | None
    """Of its dimensions in memory, which is how the core gives it. None if that is as usual."""


class Split:
    """Raises `UsageError` if PyTorch has to run all of the graph."""

    def __init__(self, module: Any) -> None:
        self._graph = graph = module.graph
        _unwrap_checks(graph)
        _require_plain(graph)
        self.device = device_of(graph)
        self._given = graph.find_nodes(op="placeholder")
        self._symbols = dict(_bindings(self._given))
        results = list(self._results(graph.output_node().all_input_nodes, set()))
        self._inner, self._outer = _Builder(), _Builder()
        self._outer.graph.placeholder("core")
        for node in self._given:
            self._outer.made[node] = self._outer.graph.node_copy(node)
        self._passed: list[Node] = []
        self.positions: list[int | None] = []
        """For each of the core's inputs, which of the graph's it is."""
        values = (x.meta["val"] for x in results)
        self.outputs = [Output(x.dtype, x.device, _order(x)) for x in values]
        self.offsets = _offsets(graph, self._given, results)
        """Where the graph addresses memory itself: the storage offset that each input must have."""
        self._make_core(results)
        self._make_outer(results)
        self.core = GraphModule(module, self._inner.graph)
        self.outer: Callable[..., Any] = GraphModule(module, self._outer.graph).forward
        """It takes a `Core`, and then the graph's inputs."""

    def _is_size(self, value: Any) -> bool:
        """Whether it is an integer that follows from the inputs' sizes, by way of no float."""
        if not isinstance(value, torch.SymInt):
            return isinstance(value, int)
        expression = value.node.expr
        is_whole = all(x.is_integer for x in sympy.preorder_traversal(expression))
        return bool(is_whole and expression.free_symbols <= self._symbols.keys())

    def _results(self, nodes: Sequence[Node], seen: set[Node]) -> Iterator[Node]:
        """The tensors that the core has to give, for PyTorch to make `nodes` of."""
        for node in nodes:
            value = node.meta.get("val")
            if node not in seen and node.op == "call_function" and not self._is_size(value):
                seen.add(node)
                if torch.is_tensor(value) and not is_view(node):
                    yield node
                else:
                    yield from self._results(node.all_input_nodes, seen)

    def _make_core(self, results: Sequence[Node]) -> None:
        inner = self._inner
        needed = {*results, *(x for x in self._graph.nodes if _has_effect(x))}
        for node in reversed(self._graph.nodes):
            if node in needed and not self._is_size(node.meta.get("val")):
                needed.update(node.all_input_nodes)
        nodes = [x for x in self._graph.nodes if x in needed]
        tensors = {x: self._take_tensor(x) for x in nodes if _is_input(x)}
        inner.symbols.update(_bindings(list(tensors.values())))
        sizes = [x.meta["val"] for x in nodes if isinstance(x.meta.get("val"), torch.SymInt)]
        wanted = {s for size in sizes if self._is_size(size) for s in size.node.expr.free_symbols}
        lacking = sorted(wanted - inner.symbols.keys(), key=str)
        for symbol, (carrier, sign) in [(each, self._take_size(each)) for each in lacking]:
            length = inner.graph.call_function(aten.sym_size.int, (carrier, 0))
            inner.symbols[symbol] = inner.graph.call_function(operator.mul, (length, sign)), None
        for node in nodes:
            value = node.meta.get("val")
            if node in tensors:
                inner.made[node] = inner.permuted(tensors[node], inverse(_order(value)))
            elif self._is_size(value):
                inner.made[node] = inner.size(value)
            elif node.op == "placeholder":
                raise UsageError(f"one of its inputs is a {type(value).__name__}.")
            else:
                inner.copy(node)
        pairs = zip(results, self.outputs, strict=True)
        inner.graph.output([inner.permuted(inner.made[x], output.order) for x, output in pairs])

    def _take_tensor(self, node: Node) -> Node:
        value, outer = node.meta["val"], self._outer
        passed = outer.made.get(node) or outer.copy(node)
        if value.is_neg() or value.is_conj():
            passed = outer.graph.call_function(_resolved, (passed,))
        if order := _order(value):
            value, passed = (
                value.permute(order),
                outer.graph.call_method("permute", (passed, order)),
            )
        return self._take(value, passed, self._given.index(node) if node in self._given else None)

    def _take_size(self, symbol: Any) -> tuple[Node, int]:
        """A size that none of the core's tensors has is that of an empty one, times a sign."""
        holder, axis = self._symbols[symbol]
        size = holder.meta["val"] if axis is None else holder.meta["val"].shape[axis]
        sign = -1 if (size.node.hint or 0) < 0 else 1
        with torch._guards.detect_fake_mode([x.meta["val"] for x in self._given]):
            value = torch.empty((size * sign, 0), device=self.device)
        passed = self._outer.graph.call_function(_empty, (self._size(size * sign), self.device))
        return self._take(value, passed, None), sign

    def _take(self, value: Any, passed: Node, position: int | None) -> Node:
        node = self._inner.graph.placeholder(f"input{len(self._passed)}")
        node.meta["val"] = value
        self._passed.append(passed)
        self.positions.append(position)
        return node

    def _size(self, value: Any) -> Any:
        outer = self._outer
        outer.symbols = {s: (outer.made[x], axis) for s, (x, axis) in self._symbols.items()}
        return outer.size(value)

    def _layout(self, value: Any) -> Any:
        if not all(map(self._is_size, (*value.shape, *value.stride()))):
            return None
        return list(map(self._size, value.shape)), list(map(self._size, value.stride()))

    def _make_outer(self, results: Sequence[Node]) -> None:
        outer, graph = self._outer, self._outer.graph
        layouts = [self._layout(x.meta["val"]) for x in results]
        core = graph.find_nodes(op="placeholder")[0]
        given = graph.call_method("__call__", (core, self._passed, layouts))
        for number, node in enumerate(results):
            outer.made[node] = graph.call_function(operator.getitem, (given, number))

        def made(node: Node) -> Any:
            if node in outer.made:
                return outer.made[node]
            if self._is_size(node.meta.get("val")):
                return self._size(node.meta["val"])
            return outer.copy(node, made)

        graph.output(map_arg(self._graph.output_node().args[0], made))


class _Builder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.made: dict[Node, Any] = {}
        self.symbols: dict[Any, tuple[Node, int | None]] = {}
        """What has each: an integer, or a tensor and its axis."""
        self._tracer = GraphAppendingTracer(self.graph)
        self._sizes: dict[Any, Any] = {}

    def copy(self, node: Node, operand: Callable[[Node], Any] | None = None) -> Node:
        """Without its stack trace, which must not reach the cache's key."""
        made: Node = self.graph.node_copy(node, operand or self.made.__getitem__)
        made.meta = {"val": node.meta["val"]} if "val" in node.meta else {}
        self.made[node] = made
        return made

    def permuted(self, node: Node, order: Sequence[int] | None) -> Node:
        if order is None:
            return node
        made: Node = self.graph.call_function(aten.permute.default, (node, order))
        made.meta["val"] = node.meta["val"].permute(order)
        return made

    def size(self, value: Any) -> Any:
        expression = value.node.expr if isinstance(value, torch.SymInt) else None
        if expression is None or expression.is_number:
            return value if expression is None else int(expression)
        if expression not in self._sizes:
            known = {
                symbol: self._symbol(symbol) for symbol in sorted(expression.free_symbols, key=str)
            }
            self._sizes[expression] = sympy_interp(PythonReferenceAnalysis, known, expression)
        return self._sizes[expression].node

    def _symbol(self, symbol: Any) -> Any:
        if symbol not in self._sizes:
            holder, axis = self.symbols[symbol]
            if axis is not None:
                holder = self.graph.call_function(aten.sym_size.int, (holder, axis))
            self._sizes[symbol] = Proxy(holder, self._tracer)
        return self._sizes[symbol]


def _bindings(nodes: Sequence[Node]) -> Iterator[tuple[Any, tuple[Node, int | None]]]:
    for node in reversed(nodes):
        value = node.meta.get("val")
        for axis, size in enumerate(value.shape) if torch.is_tensor(value) else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                yield size.node.expr, (node, axis)


def _unwrap_checks(graph: Any) -> None:
    """Tokens keep side effects in order. One that only raises needs none."""
    for node in graph.find_nodes(op="call_function", target=_WITH_EFFECTS):
        token, target, *args = node.args
        if target is _CHECK:
            for item in list(node.users):
                item.replace_all_uses_with(None if item.args[1] else token)
                graph.erase_node(item)
            node.target, node.args, node.meta["val"] = target, tuple(args), None


def _require_plain(graph: Any) -> None:
    for node in graph.nodes:
        is_effect = node.target is _WITH_EFFECTS
        target = node.args[1] if is_effect else node.target
        if is_effect or (isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable):
            raise UsageError(f"{target} has side effects.")
        for value in filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val"))):
            if value.layout != torch.strided or value.is_nested or value.is_quantized:
                raise UsageError("it has sparse, nested or quantised tensors.")


def _offsets(graph: Any, given: Sequence[Node], results: Sequence[Node]) -> dict[int, int]:
    if not any(node.target in _ADDRESSING for node in graph.nodes):
        return {}
    if any(hint(x.meta["val"].storage_offset()) != 0 for x in results):
        raise UsageError("it addresses memory that is not one tensor's.")
    values = enumerate(x.meta.get("val") for x in given)
    starts = {n: x.storage_offset() for n, x in values if torch.is_tensor(x)}
    return {n: start for n, start in starts.items() if isinstance(start, int)}


def _is_input(node: Node) -> bool:
    """A tensor that the graph holds may be written to later, unless it is a literal."""
    is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
    is_outside = node.op == "placeholder" or (node.op == "get_attr" and not is_literal)
    return is_outside and torch.is_tensor(node.meta.get("val"))


def _has_effect(node: Node) -> bool:
    return bool(node.op == "call_function" and (node.target is _CHECK or node.is_impure()))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def computes(node: Node) -> bool:
    """Whether it makes tensors from tensors, and is no view."""
    sides = (node.meta.get("val"), [x.meta.get("val") for x in node.all_input_nodes])
    has_tensors = all(any(map(torch.is_tensor, pytree.tree_leaves(side))) for side in sides)
    return has_tensors and node.target is not operator.getitem and not is_view(node)


def _order(value: Any) -> list[int] | None:
    """Of a dense tensor's dimensions in memory, at the sizes that it was traced with."""
    shape, strides = (list(map(hint, each)) for each in (value.shape, value.stride()))
    if None in (*shape, *strides):
        return None
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    long = [dim for dim in order if shape[dim] != 1]
    steps = itertools.accumulate((shape[dim] for dim in long[::-1]), operator.mul, initial=1)
    is_dense = all(strides[dim] == step for dim, step in zip(long[::-1], steps, strict=False))
    return order if is_dense and long != sorted(long) else None


def inverse(order: Sequence[int] | None) -> list[int] | None:
    return None if order is None else sorted(range(len(order)), key=order.__getitem__)


def hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _resolved(x: Any) -> Any:
    return x.resolve_conj().resolve_neg()


def _empty(size: int, device: Any) -> Any:
    if size < 0:
        raise UsageError("an integer that it takes has changed its sign.")
    return torch.empty((size, 0), device=device)
