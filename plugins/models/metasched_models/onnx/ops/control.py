"""Branches and loops whose course is known when the model is read. Loops are unrolled."""

import itertools
from collections.abc import Sequence
from typing import Any

from ...graph import tensors
from ...graph.nodes import Node, Unsupported, constant
from .reshaping import concat_from_sequence, squeeze
from .table import Body, converts, known, refuse_open

_MOST_ITERATIONS = 256


@converts("If")
def branch(condition: Node, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if _holds(condition) else else_branch)([]))


@converts("Loop")
def loop(
    count: Node | None = None, condition: Node | None = None, *state: Any, body: Body
) -> tuple[Any, ...]:
    condition, rows = condition or constant(True), []
    for number in range(known(count).item()) if count else itertools.count():
        if not _holds(condition):
            break
        _require_short(number + 1)
        condition, *results = body([constant(number, "int64"), condition, *state])
        state = tuple(results[: len(state)])
        rows.append(results[len(state) :])
    return *state, *map(_stacked, zip(*rows, strict=True), itertools.repeat(0))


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
    state, scanned, rows = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:], []
    columns = map(_unstacked, scanned, _or_zeros(scan_input_axes), _or_zeros(scan_input_directions))
    for elements in zip(*columns, strict=True):
        results = body([*state, *elements])
        state = tuple(results[: len(state)])
        rows.append(results[len(state) :])
    ways = _or_zeros(scan_output_axes), _or_zeros(scan_output_directions)
    return *state, *map(_stacked, zip(*rows, strict=True), *ways)


def _holds(condition: Node) -> bool:
    if condition.value is None:
        refuse_open(condition)
        raise Unsupported("a condition that depends on the inputs' values is not supported")
    return bool(condition.value.item())


def _require_short(iterations: int) -> None:
    if iterations > _MOST_ITERATIONS:
        raise Unsupported(f"it is unrolled, so it may have at most {_MOST_ITERATIONS} iterations")


def _or_zeros(values: Sequence[int]) -> Any:
    return values or itertools.repeat(0)


def _unstacked(x: Node, axis: int, is_reversed: int) -> list[Node]:
    _require_short(count := int(x.shape[axis]))
    parts = [squeeze(tensors.along(x, axis, slice(n, n + 1)), [axis]) for n in range(count)]
    return parts[::-1] if is_reversed else parts


def _stacked(parts: Sequence[Node], axis: int, is_reversed: int = 0) -> Node:
    return concat_from_sequence(list(parts[::-1] if is_reversed else parts), axis=axis, new_axis=1)
