"""A parallel prefix scan of `h = a * h + b`, as the loop that it stands for.

`associative_scan` is traced as a tree of slices, which passes over its tensors many times. Whatever
the tree's shape, this follows which run of rounds each row of each node holds. One whose row t
holds all the rounds up to t is the recurrence.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph.interpreter import strided
from ..graph.nodes import (
    Concat,
    Map,
    Node,
    Pad,
    Reshape,
    Shape,
    Slice,
    in_order,
    is_fixed,
    node,
    rewrite,
)
from ..graph.scanning import scan
from ..graph.symbolic import iota
from ..graph.tensors import apply, broadcast, number, reshape

_LEAST_ROUNDS = 8


class _Run(NamedTuple):
    """Of the rounds from `first` to `last`. With no `factors`, it is the product of the `terms`."""

    terms: Node
    first: int
    last: int
    factors: Node | None = None
    lacks: int = 0
    """How many of the last rounds have multiplied it, and have yet to add their terms."""


Rows = np.ndarray[Any, Any]
"""A `_Run` or None for each of the equal pieces that a node's elements lie in."""


def with_prefix_scans_as_loops(outputs: Sequence[Node]) -> list[Node]:
    nodes, found = list(in_order(outputs)), dict[Node, Rows]()
    halved = {x.inputs[0] for x in nodes if _is_every_other(x)}
    for x in nodes if halved else ():
        operands = [found[operand] for operand in x.inputs if operand in found]
        shapes = {_row_shape(each) for each in operands}
        is_followed = len(operands) == len(x.inputs) and len(shapes) == 1
        rows = _followed(x, operands) if is_followed else None
        if rows is not None and any(rows):
            found[x] = rows
        elif x in halved:
            found[x] = _rows([_Run(x, n, n) for n in range(int(x.shape[0]))])
    whole = {x: rows[-1] for x, rows in found.items() if _is_whole(x, rows)}

    def rule(old: Node, inputs: list[Node]) -> Node:
        if run := whole.get(old):
            new[old] = reshape(_loop(new[run.factors], new[run.terms]), old.shape)
        return new.setdefault(old, node(old.op, inputs, old.shape, old.dtype))

    new = {x: x for x in found if not x.inputs}
    return rewrite(outputs, rule) if whole else list(outputs)


def _row_shape(rows: Rows) -> Shape:
    return next(filter(None, rows)).terms.shape[1:]


def _is_every_other(x: Node) -> bool:
    is_strided = isinstance(x.op, Slice) and x.op.steps[0] == 2 and x.is_float
    return is_strided and is_fixed(x.inputs[0].shape[:1]) and x.inputs[0].shape[0] >= _LEAST_ROUNDS


def _followed(x: Node, operands: Sequence[Rows]) -> Rows | None:
    """None if it does anything within a row."""
    rows, source = operands[0], x.inputs[0]
    splits = range(source.rank + 1)
    leading = [n for n in splits if math.prod(source.shape[:n]) == len(rows)]
    is_outside = bool(leading) and x.shape[leading[-1] :] == source.shape[leading[-1] :]
    match x.op:
        case Reshape():
            return rows
        case Concat(axis) if is_fixed(x.shape[:axis]):
            outer = int(math.prod(x.shape[:axis]))
            if all(len(each) % outer == 0 for each in operands):
                return np.concatenate([each.reshape(outer, -1) for each in operands], 1).ravel()
        case Slice(starts, steps) if is_outside and is_fixed((*starts, *x.shape[: leading[-1]])):
            if set(steps[(n := leading[-1]) :]) <= {1}:
                whole = rows.reshape(source.shape[:n])
                return strided(whole, starts[:n], steps[:n], x.shape[:n]).ravel()
        case Pad(before, strides) if source.shape == (len(rows), *x.shape[1:]):
            if not any(before) and set(strides) == {1} and is_fixed(x.shape[:1]):
                return _rows([*rows, *[None] * int(x.shape[0])][: int(x.shape[0])])
        case Map("mul" | "add" as function) if len({y.shape for y in x.inputs}) == 1:
            combine = _times if function == "mul" else _plus
            pairs = zip(*operands, strict=True)
            return _rows([a and b and (combine(a, b) or combine(b, a)) for a, b in pairs])
    return None


def _times(early: _Run, late: _Run) -> _Run | None:
    if late.factors or early.lacks or late.first != early.last + 1:
        return None
    if early.terms is late.terms and not early.factors:
        return early._replace(last=late.last)
    if not _is_sum_by(early, late.terms):
        return None
    return early._replace(last=late.last, factors=late.terms, lacks=late.last - early.last)


def _plus(early: _Run, late: _Run) -> _Run | None:
    is_rest = (late.terms, late.first, late.last) == (
        early.terms,
        early.last - early.lacks + 1,
        early.last,
    )
    return early._replace(lacks=0) if is_rest and _is_sum_by(late, early.factors) else None


def _is_sum_by(run: _Run, factors: Node | None) -> bool:
    """A single round's term is its own sum."""
    return not run.lacks and (run.factors is factors if run.factors else run.first == run.last)


def _is_whole(x: Node, rows: Rows) -> bool:
    last = rows[-1]
    if not last or not last.factors or x.size != last.terms.size:
        return False
    return all(
        run and run[:3] == (last.terms, 0, n) and _is_sum_by(run, last.factors)
        for n, run in enumerate(rows)
    )


def _rows(runs: Sequence[_Run | None]) -> Rows:
    return np.fromiter(runs, object, len(runs))


def _loop(factors: Node, terms: Node) -> Node:
    """The first round's factor plays no part, whatever it is."""

    def step(states: Sequence[Node], rows: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        factor, term, is_first = rows
        state = apply("where", is_first, term, apply("add", apply("mul", factor, states[0]), term))
        return [state], [state]

    count, first = terms.shape[0], broadcast(number(0, terms.dtype), terms.shape[1:])
    return scan(step, count, [first], [factors, terms, apply("equal", iota((count,)), 0)])[1][0]
