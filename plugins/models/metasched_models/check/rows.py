"""Which rows of each node of a fixed graph a few elements of its outputs depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from metasched import Array

from ..graph.dimensions import groups
from ..graph.nodes import Broadcast, Map, MatMul, Node, Reduce, Reshape, Transpose, in_order


@dataclass(frozen=True)
class Rows:
    axis: int
    places: tuple[int, ...]

    @property
    def index(self) -> tuple[Any, ...]:
        return *[slice(None)] * self.axis, list(self.places)

    def of(self, node: Node) -> Node:
        """What gives these rows of it, from those of its operands."""
        shape = list(node.shape)
        shape[self.axis] = len(self.places)
        return replace(node, shape=tuple(shape))


def needed_rows(wanted: Mapping[Node, Array]) -> dict[Node, Rows]:
    """For the nodes that need not be computed whole. `wanted` marks elements of each output."""
    asked = {output: {_fewest_rows(marks)} for output, marks in wanted.items()}
    needed = {}
    for node in reversed(list(in_order(wanted))):
        rows, *others = asked[node]
        if rows and not others and _has_separate_rows(node, rows.axis):
            needed[node] = rows
        for operand, own in zip(node.inputs, operand_rows(node, needed.get(node)), strict=True):
            asked.setdefault(operand, set()).add(own)
    return needed


def operand_rows(node: Node, rows: Rows | None) -> list[Rows | None]:
    """What of each operand gives these rows of the node. None stands for all of it."""
    if rows is None:
        return [None] * len(node.inputs)
    axes: list[int | None]
    match node.op:
        case Transpose(order):
            axes = [order[rows.axis]]
        case Reshape():
            axes = [_unchanged_axes(node)[rows.axis]]
        case MatMul() if rows.axis >= node.rank - 2:
            axes = [None, rows.axis] if rows.axis == node.rank - 1 else [rows.axis, None]
        case _:
            axes = [None if x.shape[rows.axis] == 1 else rows.axis for x in node.inputs]
    return [None if axis is None else Rows(axis, rows.places) for axis in axes]


def _fewest_rows(marks: Array) -> Rows | None:
    """Along the axis on which the marks leave out the greatest share, if they leave out any."""
    axes = range(marks.ndim)
    used = [marks.any(tuple(other for other in axes if other != axis)) for axis in axes]
    axis = min(axes, key=lambda axis: used[axis].mean(), default=None)
    if axis is None or used[axis].all():
        return None
    return Rows(axis, tuple(np.flatnonzero(used[axis]).tolist()))


def _has_separate_rows(node: Node, axis: int) -> bool:
    if isinstance(node.op, Reshape):
        return axis in _unchanged_axes(node)
    return isinstance(node.op, Map | Reduce | MatMul | Transpose | Broadcast)


def _unchanged_axes(reshape: Node) -> dict[int, int]:
    """For each that is neither split nor merged, its place in the operand."""
    runs = groups(reshape.shape, reshape.inputs[0].shape)
    return {own[0]: theirs[0] for own, theirs in runs if len(own) == len(theirs) == 1}
