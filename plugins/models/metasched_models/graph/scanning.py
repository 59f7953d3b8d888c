"""Making scans, from a Python function that makes the nodes of one round."""

from collections.abc import Callable, Sequence

from metasched.sizes import Extent

from . import tensors
from .constraints import can_equal, require_at_most
from .hoisting import Round, do_afterwards, do_ahead, stand_in
from .nodes import (
    Body,
    Node,
    Scan,
    Scatter,
    Segments,
    Take,
    Unsupported,
    in_order,
    is_fixed,
    node,
)

MOST_UNROLLED = 256
_FEW_ROUNDS = 8

Nodes = Sequence[Node]
Step = Callable[[Nodes, Nodes], tuple[Nodes, Nodes]]
"""From the states and a row of each stack, to the next states and the rows to give out."""


def loop(
    step: Step, count: Extent, firsts: Nodes, stacks: Nodes = ()
) -> tuple[list[Node], list[Node]]:
    """As `scan`, but unrolled if it is short, or if its step is more than one kernel can hold."""
    if not is_fixed([count]) or count > _FEW_ROUNDS:
        try:
            return scan(step, count, firsts, stacks)
        except Unsupported:
            if not is_fixed([count]) or count > MOST_UNROLLED:
                raise
    states, made = firsts, []
    for number in range(int(count)):
        rows = [tensors.along(x, 0, slice(number, number + 1)) for x in stacks]
        states, given = step(states, [tensors.reshape(x, x.shape[1:]) for x in rows])
        made.append([tensors.reshape(x, (1, *x.shape)) for x in given])
    return list(states), [tensors.concat(rows, 0) for rows in zip(*made, strict=True)]


def scan(
    step: Step, count: Extent, firsts: Nodes, stacks: Nodes = (), *, ranks: bool = False
) -> tuple[list[Node], list[Node]]:
    """The last states, and the stacks of the rows that were given out.

    `step` may use any other nodes. What is the same in every round is computed once.
    """
    require_at_most(1, count)
    states = [tensors.with_rank(x, max(1, x.rank)) for x in firsts]
    one = Round(states, [stand_in(f"state {n}", x) for n, x in enumerate(states)], [], [], [], [])
    given = [one.give(tensors.conformed(x, (count, *x.shape[1:]))) for x in stacks]
    following, rows = step(
        [tensors.reshape(x, first.shape) for x, first in zip(one.held, firsts, strict=True)],
        [tensors.reshape(x, x.shape[1:]) for x in given],
    )
    if not states or any(x.size == 0 for x in (*states, *stacks, *rows)):
        raise Unsupported("a loop with no state, or with an empty tensor, is not supported")
    one.following = [_as_state(*pair) for pair in zip(following, one.held, strict=True)]
    one.rows = [tensors.reshape(x, (1, *x.shape)) for x in rows]
    do_ahead(one)
    summed = do_afterwards(one)
    kept = [n for n in range(len(states)) if n not in summed] or [0]
    results = _results(one, kept, count, ranks)
    made, lasts = results[: len(one.rows)], dict(zip(kept, results[len(one.rows) :], strict=True))
    lasts |= {number: last(made) for number, last in summed.items()}
    return [tensors.reshape(lasts[n], x.shape) for n, x in enumerate(firsts)], made[: len(rows)]


def _results(one: Round, kept: Sequence[int], count: Extent, ranks: bool) -> list[Node]:
    """Of the scan that has only these of the states, and only the stacks that it still reads."""
    firsts, held, following = (
        [side[n] for n in kept] for side in (one.firsts, one.held, one.following)
    )
    outputs, others = _closed([*following, *one.rows], {*held, *one.given})
    read = set(in_order(outputs))
    stacks = {row: stack for row, stack in zip(one.given, one.stacks, strict=True) if row in read}
    inputs = *held, *stacks, *others.values()
    body = Body(inputs, tuple(outputs[: len(held)]), tuple(outputs[len(held) :]), len(stacks))
    shapes = [*((count, *x.shape[1:]) for x in one.rows), *(x.shape for x in held)]
    return [
        node(Scan(body, count, n, ranks), [*firsts, *stacks.values(), *others], shape, x.dtype)
        for n, (x, shape) in enumerate(zip(body.outputs, shapes, strict=True))
    ]


def _as_state(x: Node, state: Node) -> Node:
    x = tensors.with_rank(x, max(1, x.rank))
    is_alike = x.rank == state.rank and all(map(can_equal, x.shape, state.shape))
    if not is_alike or x.dtype != state.dtype:
        raise Unsupported(f"its state changes from {state} to {x}")
    return tensors.conformed(x, state.shape)


def _closed(outputs: Nodes, moving: set[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The outputs as a graph of their own, and the input in it for each node from outside."""
    new, others = {x: x for x in moving}, dict[Node, Node]()

    def inside(x: Node) -> Node:
        return new.get(x) or others.setdefault(x, stand_in(f"other {len(others)}", x))

    for x in in_order(outputs):
        if not new.keys().isdisjoint(x.inputs):
            is_checked = isinstance(x.op, Take) and x.inputs[1].value is None
            if is_checked or isinstance(x.op, Scatter | Segments | Scan):
                raise Unsupported("it has a lookup, a scatter or another loop in its body")
            new[x] = node(x.op, list(map(inside, x.inputs)), x.shape, x.dtype)
    return list(map(inside, outputs)), others
