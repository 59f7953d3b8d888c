"""Making scans, from a Python function that makes the nodes of one round."""

from collections.abc import Callable, Sequence

from metasched.sizes import Extent

from . import tensors
from .constraints import can_equal, require_at_most
from .nodes import (
    Body,
    Input,
    Node,
    Reshape,
    Scan,
    Take,
    Unsupported,
    in_order,
    is_fixed,
    node,
    rewrite,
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
    stacks = [tensors.conformed(x, (count, *x.shape[1:])) for x in stacks]
    held = [_input(f"state {n}", x) for n, x in enumerate(states)]
    given = [_input(f"row {n}", tensors.along(x, 0, slice(1))) for n, x in enumerate(stacks)]
    following, rows = step(
        [tensors.reshape(x, first.shape) for x, first in zip(held, firsts, strict=True)],
        [tensors.reshape(x, x.shape[1:]) for x in given],
    )
    following = [_as_state(*pair) for pair in zip(following, held, strict=True)]
    rows = [tensors.reshape(x, (1, *x.shape)) for x in rows]
    if not states or any(x.size == 0 for x in (*states, *stacks, *rows)):
        raise Unsupported("a loop with no state, or with an empty tensor, is not supported")
    outputs = _with_lookups_as_rows([*following, *rows], held, given, stacks)
    outputs, others = _closed(outputs, {*held, *given})
    inputs = *held, *given, *others.values()
    body = Body(inputs, tuple(outputs[: len(held)]), tuple(outputs[len(held) :]), len(given))
    shapes = [*((count, *x.shape[1:]) for x in rows), *(x.shape for x in states)]
    results = [
        node(Scan(body, count, n, ranks), [*states, *stacks, *others], shape, x.dtype)
        for n, (x, shape) in enumerate(zip(body.outputs, shapes, strict=True))
    ]
    lasts = map(tensors.reshape, results[len(rows) :], (x.shape for x in firsts))
    return list(lasts), results[: len(rows)]


def _input(name: str, like: Node) -> Node:
    return node(Input(f"\0{name}", like.is_parameter), [], like.shape, like.dtype)


def _as_state(x: Node, state: Node) -> Node:
    x = tensors.with_rank(x, max(1, x.rank))
    is_alike = x.rank == state.rank and all(map(can_equal, x.shape, state.shape))
    if not is_alike or x.dtype != state.dtype:
        raise Unsupported(f"its state changes from {state} to {x}")
    return tensors.conformed(x, state.shape)


def _with_lookups_as_rows(
    outputs: Nodes, held: Nodes, given: list[Node], stacks: list[Node]
) -> list[Node]:
    """`table[row]` is looked up for all rounds ahead, and added to `given` and `stacks`."""

    def rule(old: Node, inputs: list[Node]) -> Node:
        if isinstance(old.op, Take) and (row := _bare(inputs[1])) in given and row.size == 1:
            table, stack = inputs[0], stacks[given.index(row)]
            if {*held, *given}.isdisjoint(in_order([table])):
                axis, at = old.op.axis, tensors.reshape(stack, stack.shape[:1])
                found = tensors.take(table, at, axis, old.op.user, wraps=old.op.wraps)
                stacks.append(tensors.move_axis(found, axis, 0))
                given.append(_input(f"row {len(given)}", tensors.along(stacks[-1], 0, slice(1))))
                return tensors.reshape(given[-1], old.shape)
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule)


def _bare(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, Reshape) else x


def _closed(outputs: Nodes, moving: set[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The outputs as a graph of their own, and the input in it for each node from outside."""
    new, others = {x: x for x in moving}, dict[Node, Node]()

    def inside(x: Node) -> Node:
        return new.get(x) or others.setdefault(x, _input(f"other {len(others)}", x))

    for x in in_order(outputs):
        if not new.keys().isdisjoint(x.inputs):
            is_checked = isinstance(x.op, Take) and x.inputs[1].value is None
            if is_checked or isinstance(x.op, Scan):
                raise Unsupported("a loop that holds a lookup or another loop is not supported")
            new[x] = node(x.op, list(map(inside, x.inputs)), x.shape, x.dtype)
    return list(map(inside, outputs)), others
