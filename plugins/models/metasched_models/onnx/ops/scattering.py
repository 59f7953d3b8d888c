"""Operators that write elements at indices.

A kernel writes each element of its result once, so each element has to find its own updates. For
constant indices that is a table. For computed ones it is a search of all the indices.
Indices that only count along open extents are an assignment to a slice, and need neither.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from metasched import Array
from metasched.sizes import Extent, Size, bounds

from ...graph.constraints import require_at_most, require_equal
from ...graph.nodes import Broadcast, Concat, Node, Reducer, Unsupported, constant, is_fixed
from ...graph.symbolic import as_iota, fixed, grid, iota, line
from ...graph.tensors import (
    apply,
    broadcast,
    cast,
    identity,
    move_axis,
    pad,
    reduce,
    reshape,
    widened,
)
from .indexing import columns, flat_index, look_up
from .table import Ints, converts, ints
from .windows import windows_over

_REDUCERS: dict[str, Reducer] = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
_MOST_STEPS = 1 << 30


@converts("ScatterElements", "Scatter")
def scatter_elements(
    x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none", label: str
) -> Node:
    if updates.size == 0:
        return x
    axis = range(x.rank)[axis]
    at = flat_index([x.shape[axis]], [indices], label)
    missing = [0 if dim == axis else n - at.shape[dim] for dim, n in enumerate(x.shape)]
    for extent, given in zip(at.shape, updates.shape, strict=True):
        require_equal(extent, given)
    for amount in missing:
        require_at_most(0, amount)
    at, updates = pad(at, [0] * x.rank, missing, -1), pad(updates, [0] * x.rank, missing)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    return _scatter(x, reshape(at, (outer, -1, inner, 1)), updates, reduction, label)


@converts("ScatterND")
def scatter_nd(
    x: Node, indices: Node, updates: Node, *, reduction: str = "none", label: str
) -> Node:
    if updates.size == 0:
        return x
    is_open = not is_fixed((*x.shape, *indices.shape))
    if is_open and reduction == "none" and (runs := _runs(indices)):
        return _assigned(x, runs, updates)
    at = flat_index(x.shape[: int(indices.shape[-1])], columns(indices), label)
    for extent, given in zip(
        x.shape[int(indices.shape[-1]) :][::-1], updates.shape[::-1], strict=False
    ):
        require_equal(extent, given)
    return _scatter(x, reshape(at, (1, -1, 1, 1)), updates, reduction, label)


def _runs(indices: Node) -> list[tuple[Extent, int, Extent]] | None:
    """The start, the step and the length of each column, if together they are a slice."""
    parts = indices.inputs if indices.op == Concat(indices.rank - 1) else [indices]
    runs, covered = [], []
    for part in parts:
        source = part.inputs[0] if isinstance(part.op, Broadcast) else part
        start, step = line(as_iota(source) or source) or (-1, 0)
        step = 1 if source.size == 1 else step
        if part.shape[-1] != 1 or bounds(start)[0] < 0 or isinstance(step, Size) or step < 1:
            return None
        runs.append((start, step, source.size))
        covered += [dim for dim, n in enumerate(source.shape) if n != 1]
    return runs if covered == [dim for dim, n in enumerate(indices.shape[:-1]) if n != 1] else None


def _assigned(x: Node, runs: Sequence[tuple[Extent, int, Extent]], updates: Node) -> Node:
    whole = [*runs, *((0, 1, extent) for extent in x.shape[len(runs) :])]
    starts, steps, counts = zip(*whole, strict=True)
    ends = [start + (count - 1) * step + 1 for start, step, count in whole]
    for end, extent in zip(ends, x.shape, strict=True):
        require_at_most(end, extent)
    updates = reshape(updates, counts)
    if counts == x.shape:
        return updates
    after = [extent - end for end, extent in zip(ends, x.shape, strict=True)]
    is_new, new = (
        pad(part, starts, after, 0, steps) for part in (broadcast(constant(True), counts), updates)
    )
    return apply("where", is_new, new, x)


@converts("TensorScatter")
def tensor_scatter(
    cache: Node,
    update: Node,
    starts: Node | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    label: str,
) -> Node:
    """The rows follow one another, so each can tell where in the update it is."""
    if update.size == 0:
        return cache
    axis = range(cache.rank)[axis]
    length, count = cache.shape[axis], update.shape[axis]
    starts = reshape(starts or constant(0, "int64"), (-1, *[1] * axis))
    if mode == "linear":  # This checks that the update fits.
        starts = flat_index([length - count + 1], [starts], label)
    rows = apply("mod", apply("sub", iota((length,)), starts), length)
    leading = grid((*cache.shape[:axis], 1))[:-1]
    new = look_up(update, [*leading, apply("min", rows, count - 1)], label)
    is_new = reshape(apply("less", rows, count), (*rows.shape, *[1] * (cache.rank - 1 - axis)))
    return apply("where", is_new, new, cache)


@converts("MaxUnpool")
def max_unpool(
    x: Node, indices: Node, output_shape: Ints | None = None, *, label: str, **sliding: Any
) -> Node:
    windows = windows_over(x.shape[2:], **sliding)
    extents = ((w.extent - 1) * w.stride + w.reach - w.before - w.after for w in windows)
    shape = ints(output_shape) or fixed([*x.shape[:2], *extents])
    zeros = constant(np.zeros(math.prod(shape), x.dtype))
    flat = scatter_elements(zeros, reshape(indices, [-1]), reshape(x, [-1]), label=label)
    return reshape(flat, shape)


@converts("Col2Im")
def columns_to_image(
    x: Node, image_shape: Ints, block_shape: Ints, *, label: str, **sliding: Sequence[int]
) -> Node:
    extents, at = tuple(ints(image_shape)), np.zeros((), "int64")
    windows = windows_over(extents, kernel_shape=ints(block_shape), **sliding)  # type: ignore[arg-type]
    places = np.indices([w.taps for w in windows] + [int(w.count) for w in windows], sparse=True)
    for w, tap, block in zip(windows, places, places[len(windows) :], strict=False):
        place = block * w.stride + tap * w.dilation - int(w.before)
        at = np.where(
            (at >= 0) & (place >= 0) & (place < int(w.extent)), at * int(w.extent) + place, -1
        )
    updates = move_axis(reshape(x, (-1, at.size)), 0, 1)
    zeros = broadcast(constant(0, x.dtype), (math.prod(extents), updates.shape[1]))
    image = _scatter(zeros, constant(at.reshape(1, -1, 1, 1)), updates, "add", label)
    return reshape(move_axis(image, 0, 1), (x.shape[0], -1, *extents))


def _scatter(x: Node, at: Node, updates: Node, reduction: str, label: str) -> Node:
    """`x[a, at[a, u, b, 0], b, :] = updates[a, u, b, :]`, with both reshaped to suit `at`.

    Where `at` is -1, nothing is written. Of several writes to one place, the last stays.
    """
    outer, count, inner, _ = at.shape
    updates = reshape(updates, (outer, count, inner, -1))
    old = reshape(x, (outer, -1, inner, updates.shape[-1]))
    if reduction == "none":
        writers = _last_writers(at, old.shape[1])
        a, _, b = grid((outer, 1, inner))
        new = look_up(updates, [a, reshape(writers, writers.shape[:3]), b], label)
        return reshape(apply("where", apply("less", writers, 0), old, new), x.shape)
    if reduction not in _REDUCERS:
        raise Unsupported(f"the reduction '{reduction}' is not supported")
    total = _reduced(_REDUCERS[reduction], at, widened(updates), old.shape[1], label)
    return reshape(
        cast(apply(reduction, widened(old), reshape(total, old.shape)), x.dtype), x.shape
    )


def _last_writers(at: Node, length: Extent) -> Node:
    """For each place, the number of its last update, or -1."""
    if at.value is None or isinstance(length, Size):
        numbers = iota((at.shape[1], 1, 1), dtype="int32")
        found = reduce("max", apply("where", _hits(at, length, 1), numbers, -1), [2])
        return reshape(found, (at.shape[0], length, at.shape[2], 1))
    outer, _, inner, _ = at.value.shape
    a, u, b, _ = np.nonzero(at.value >= 0)
    writers = np.full(outer * length * inner, -1, "int32")
    np.maximum.at(writers, (a * length + at.value[a, u, b, 0]) * inner + b, u)
    return constant(writers.reshape(outer, length, inner, 1))


def _reduced(reducer: Reducer, at: Node, updates: Node, length: Extent, label: str) -> Node:
    """Of the updates of each place."""
    outer, _, inner, width = updates.shape
    nothing = identity(reducer, updates.dtype)
    if at.value is None or isinstance(length, Size):
        spread = reshape(updates, (outer, 1, *updates.shape[1:]))
        return reduce(reducer, apply("where", _hits(at, length, width), spread, nothing), [2])
    a, _, _, b = grid((outer, 1, 1, inner))
    padded = pad(updates, [0] * 4, [0, 1, 0, 0], nothing)
    writers = constant(_all_writers(at.value, length))
    return reduce(reducer, look_up(padded, [a, writers, b], label), [2])


def _all_writers(at: Array, length: int) -> Array:
    """For each place, the numbers of its updates along the third axis, filled up with -1."""
    outer, _, inner, _ = at.shape
    a, u, b, _ = np.nonzero(at >= 0)
    row = at[a, u, b, 0]
    places = (a * length + row) * inner + b
    order, turns = np.argsort(places, kind="stable"), np.empty_like(places)
    turns[order] = np.arange(places.size) - np.searchsorted(places[order], places[order])
    shape = outer, length, turns.max(initial=0) + 1, inner
    _require_affordable(math.prod(shape), length, shape[2])
    writers = np.full(shape, -1, "int32")
    writers[a, row, turns, b] = u
    return writers


def _hits(at: Node, length: Extent, width: Extent) -> Node:
    """Whether each place, along a new second axis, is that of each update."""
    _require_affordable(at.size * length * width, length, at.shape[1])
    places = iota((length, 1, 1, 1), dtype="int32")
    return apply("equal", places, reshape(cast(at, "int32"), (at.shape[0], 1, *at.shape[1:])))


def _require_affordable(steps: Extent, places: Extent, updates: Extent) -> None:
    if isinstance(steps, Size):
        require_at_most(steps, _MOST_STEPS)
    elif steps > _MOST_STEPS:
        raise Unsupported(
            f"each of its {places} places would search {updates} updates, which takes {steps:.1e} "
            f"steps in all. At most {_MOST_STEPS:.1e} are supported"
        )
