"""How the rounds of an unrolled loop take rows of a tensor, and how their results are joined."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

aten = torch.ops.aten

Index = tuple[Any, ...]
_ALL = slice(None)


def value_of(node: Node) -> Any:
    """The fake tensor or the size that tracing gave it."""
    return node.meta.get("example_value", node.meta.get("val"))


def _name(node: Node) -> str:
    """The same for a function, a method and an operator of ATen's."""
    target = getattr(node.target, "overloadpacket", node.target)
    is_torch = isinstance(target, str) or "torch" in (getattr(target, "__module__", None) or "")
    is_item = target in (operator.getitem, operator.setitem)
    return str(getattr(target, "__name__", target)) if is_torch or is_item else ""


def _argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


class Builder:
    """Adds calls of ATen's operators to a graph, each with its fake value."""

    def __init__(self, graph: Graph, like: Any) -> None:
        self._graph, self._mode = graph, like.fake_mode

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node: Node = self._graph.call_function(target, args, kwargs)
        node.meta["val"] = self.fake(target, *map_arg(args, value_of), **kwargs)
        return node

    def fake(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        with self._mode, torch.no_grad():
            return function(*args, **kwargs)

    def input(self, like: Any) -> Node:
        node: Node = self._graph.placeholder(f"input{len(self._graph.nodes)}")
        node.meta["val"] = value_of(like) if isinstance(like, Node) else like
        return node

    def copy(self, x: Node) -> Node:
        return self(aten.clone.default, x, memory_format=torch.contiguous_format)

    def blank(self, count: int) -> Node:
        """A scan takes its length from its rows."""
        return self(aten.zeros.default, [count], device=torch.device("cpu"))

    def moved(self, x: Node, source: int, destination: int) -> Node:
        order = [dim for dim in range(value_of(x).dim()) if dim != source]
        return self(aten.permute.default, x, [*order[:destination], source, *order[destination:]])

    def scan(self, name: str, body: GraphModule, *operands: Sequence[Node]) -> list[Node]:
        """Of the body that the module holds under `name`."""
        held = self._graph.get_attr(name)
        node = self._graph.call_function(torch.ops.higher_order.scan, (held, *operands))
        made = [value_of(x) for x in body.graph.output_node().args[0]]
        states, count = len(operands[0]), value_of(operands[1][0]).shape[0]
        stacks = [self.fake(x.new_empty, (count, *x.shape)) for x in made[states:]]
        node.meta["val"] = [*made[:states], *stacks]
        return [self(operator.getitem, node, n) for n in range(len(made))]

    def joined(
        self, pieces: list[Node], dim: int, is_new: bool, rows: Sequence[Node], stack: Node
    ) -> Node | None:
        """`torch.stack` or `torch.cat` of the pieces, if the rows of `stack` are a run of them."""
        for run in (list(rows), list(rows[::-1])):
            at = pieces.index(run[0]) if run[0] in pieces else 0
            if pieces[at : at + len(run)] == run:
                break
        else:
            return None
        whole = stack if run[0] is rows[0] else self(aten.flip.default, stack, [0])
        whole, sides = self.moved(whole, 0, dim), [pieces[:at], pieces[at + len(run) :]]
        if is_new:
            sides = [[self(aten.unsqueeze.default, x, dim) for x in side] for side in sides]
        else:
            whole = self(aten.flatten.using_ints, whole, dim, dim + 1)
        return self.copy(self(aten.cat.default, [*sides[0], whole, *sides[1]], dim))


def joined_pieces(node: Node) -> tuple[list[Node], int, bool] | None:
    """For `torch.stack` or `torch.cat`: the tensors, the dimension, and whether that is new."""
    if _name(node) not in ("stack", "cat") or not node.args or node.kwargs.keys() - {"dim"}:
        return None
    dim = _argument(node, 1, "dim", 0) % value_of(node).dim()
    return list(node.args[0]), dim, _name(node) == "stack"


@dataclass(frozen=True)
class Rows:
    """`whole[index]`, where the entry at `moving` takes each of `picks` in turn."""

    whole: Node
    index: Index
    moving: int
    picks: range

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> "Rows | None":
        """If that is what these nodes read, or assign to."""
        found = list(map(_indexing, nodes))
        wholes, indices = zip(*(each or (None, ()) for each in found), strict=True)
        if None in found or len(set(wholes)) > 1 or len(set(map(len, indices))) > 1:
            return None
        entries = list(zip(*indices, strict=True))
        moving = [n for n, seen in enumerate(entries) if any(x != seen[0] for x in seen)]
        if len(moving) != 1:
            return None
        picks = list(map(_single, entries[moving[0]]))
        if None in picks or len({type(x) for x in entries[moving[0]]}) > 1:
            return None
        extent = value_of(wholes[0]).shape[sum(x is not None for x in indices[0][: moving[0]])]
        if min(picks) < 0 and isinstance(extent, int):
            picks = [pick % extent for pick in picks]
        step = picks[1] - picks[0] or 1
        run = range(picks[0], picks[-1] + step, step)
        is_run = list(run) == picks and min(picks) >= 0
        return cls(wholes[0], indices[0], moving[0], run) if is_run else None

    def stacked(self, make: Builder) -> Node:
        view = self._view(make)
        return make(aten.flip.default, view, [0]) if self.picks.step < 0 else view

    def fill(self, make: Builder, stack: Node) -> None:
        view = self._view(make)
        stack = make(aten.flip.default, stack, [0]) if self.picks.step < 0 else stack
        while value_of(stack).dim() < value_of(view).dim():
            stack = make(aten.unsqueeze.default, stack, 1)
        make(aten.copy_.default, view, stack)

    def _view(self, make: Builder) -> Node:
        """All the rows, in the order in which they lie."""
        x, dim, rounds = self.whole, 0, 0
        for position, entry in enumerate(self.index):
            is_moving = position == self.moving
            if is_moving:
                ends = min(self.picks), max(self.picks) + 1, abs(self.picks.step)
                x, rounds, dim = make(aten.slice.Tensor, x, dim, *ends), dim, dim + 1
            if entry is None or (is_moving and isinstance(entry, slice)):
                x, dim = make(aten.unsqueeze.default, x, dim), dim + 1
            elif isinstance(entry, slice):
                ends = entry.start, entry.stop, entry.step or 1
                x, dim = make(aten.slice.Tensor, x, dim, *ends), dim + 1
            elif not is_moving:
                x = make(aten.select.int, x, dim, entry)
        return make.moved(x, rounds, 0)


def _indexing(node: Node) -> tuple[Node, Index] | None:
    """The node as plain indexing, with no `...`."""
    name, source = _name(node), node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if name == "getitem" and _name(source) == "unbind":
        return _along(source.args[0], _argument(source, 1, "dim", 0), node.args[1])
    if name == "getitem" and _name(source) == "split" and source.args[1:2] == (1,):
        row = slice(node.args[1], node.args[1] + 1)
        return _along(source.args[0], _argument(source, 2, "dim", 0), row)
    if name == "select":
        return _along(source, _argument(node, 1, "dim"), _argument(node, 2, "index"))
    if name == "slice":
        return _along(source, _argument(node, 1, "dim", 0), slice(*node.args[2:] or [None]))
    if name not in ("getitem", "setitem") or not torch.is_tensor(whole := value_of(source)):
        return None
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not all(x is None or x is ... or type(x) in (int, slice) for x in index):
        return None
    rest = [_ALL] * (whole.dim() - sum(x is not None and x is not ... for x in index))
    return source, tuple(y for x in index for y in (rest if x is ... else [x]))


def _along(whole: Node, dim: int, entry: Any) -> tuple[Node, Index]:
    return whole, (*[_ALL] * (dim % value_of(whole).dim()), entry)


def _single(entry: Any) -> Any:
    """The one element that an entry of an index takes, or None."""
    if not isinstance(entry, slice):
        return entry if isinstance(entry, int) else None
    is_one = isinstance(entry.start, int) and entry.start >= 0 and entry.stop == entry.start + 1
    return entry.start if is_one else None
