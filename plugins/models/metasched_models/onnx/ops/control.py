"""Branches whose course is known when the model is read, and loops of a known length."""

import itertools
from collections.abc import Sequence
from typing import Any

from metasched.sizes import Extent

from ...graph import scanning, tensors
from ...graph.nodes import Node, Unsupported, constant, is_fixed
from ...graph.scanning import MOST_UNROLLED
from ...graph.symbolic import iota
from .reshaping import concat_from_sequence
from .table import Body, converts, extents, known, refuse_open

_SHORT = 16


@converts("If")
def branch(condition: Node, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if _holds(condition) else else_branch)([]))


@converts("Loop")
def loop(
    count: Node | None = None, condition: Node | None = None, *state: Any, body: Body
) -> tuple[Any, ...]:
    condition, rows = condition or constant(True), []
    if count and _holds(condition) and (found := _as_scan(extents(count)[0], state, body)):
        return found
    for number in range(known(count).item()) if count else itertools.count():
        if not _holds(condition):
            break
        _require_short(number + 1)
        condition, *results = body([constant(number, "int64"), condition, *state])
        state = tuple(results[: len(state)])
        rows.append(results[len(state) :])
    return *state, *(
        concat_from_sequence(list(x), axis=0, new_axis=1) for x in zip(*rows, strict=True)
    )


def _as_scan(count: Extent, state: Sequence[Any], body: Body) -> tuple[Node, ...] | None:
    """None if it has to be unrolled, where its counter and what follows from that are known."""

    def step(states: Sequence[Node], rows: Sequence[Node]) -> tuple[Any, Any]:
        goes_on, *results = body([*rows, constant(True), *states])
        if not _holds(goes_on) or not all(isinstance(x, Node) for x in results):
            raise Unsupported("it ends early, or makes a sequence")
        return results[: len(states)], results[len(states) :]

    if (is_fixed([count]) and count <= _SHORT) or not all(isinstance(x, Node) for x in state):
        return None
    try:
        lasts, stacks = scanning.scan(step, count, state, [iota((count,))])
    except Unsupported:
        if is_fixed([count]):
            return None
        raise
    return *lasts, *stacks


@converts("Scan")
def scan(
    *inputs: Node,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> tuple[Node, ...]:
    if opset < 9:
        raise Unsupported("its form before opset 9 is not supported")
    state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]

    def step(states: Sequence[Node], rows: Sequence[Node]) -> tuple[Any, Any]:
        results = body([*states, *rows])
        return results[: len(states)], results[len(states) :]

    given = zip(scanned, _or_zeros(scan_input_axes), _or_zeros(scan_input_directions), strict=False)
    stacks = [_in_turn(tensors.move_axis(x, axis, 0), way) for x, axis, way in given]
    lasts, made = scanning.loop(step, stacks[0].shape[0], state, stacks)
    wanted = zip(made, _or_zeros(scan_output_axes), _or_zeros(scan_output_directions), strict=False)
    return *lasts, *(tensors.move_axis(_in_turn(x, way), 0, axis) for x, axis, way in wanted)


def _in_turn(stack: Node, is_reversed: int) -> Node:
    return tensors.along(stack, 0, slice(None, None, -1 if is_reversed else 1))


def _holds(condition: Node) -> bool:
    if condition.value is None:
        refuse_open(condition)
        raise Unsupported("a condition that depends on the inputs' values is not supported")
    return bool(condition.value.item())


def _require_short(iterations: int) -> None:
    if iterations > MOST_UNROLLED:
        raise Unsupported(f"it is unrolled, so it may have at most {MOST_UNROLLED} iterations")


def _or_zeros(values: Sequence[int]) -> Any:
    return values or itertools.repeat(0)
