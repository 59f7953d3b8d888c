"""Operators that write elements at indices.

Indices that only count along open extents are an assignment to a slice, which needs no scatter.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from metasched.sizes import Extent, Size, bounds

from ...graph.constraints import require_at_most, require_equal
from ...graph.nodes import Broadcast, Concat, Node, Unsupported, constant, is_fixed
from ...graph.symbolic import as_iota, fixed, grid, iota, line
from ...graph.tensors import (
    apply,
    broadcast,
    cast,
    move_axis,
    pad,
    reshape,
    scatter,
    widened,
)
from .indexing import columns, flat_index, look_up
from .table import Ints, converts, ints
from .windows import windows_over

_REDUCTIONS = ("add", "mul", "max", "min")


@converts("ScatterElements", "Scatter")
def scatter_elements(
    x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none", label: str
) -> Node:
    if updates.size == 0:
        return x
    axis = range(x.rank)[axis]
    distinct = indices.inputs[0] if isinstance(indices.op, Broadcast) else indices
    at = broadcast(flat_index([x.shape[axis]], [distinct], label), indices.shape)
    missing = [0 if dim == axis else n - at.shape[dim] for dim, n in enumerate(x.shape)]
    for extent, given in zip(at.shape, updates.shape, strict=True):
        require_equal(extent, given)
    for amount in missing:
        require_at_most(0, amount)
    at, updates = pad(at, [0] * x.rank, missing, -1), pad(updates, [0] * x.rank, missing)
    return scattered(x, at, updates, axis, reduction)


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
    row = x.shape[int(indices.shape[-1]) :]
    old, new = reshape(x, (-1, *row)), reshape(updates, (at.size, *row))
    places = reshape(at, (at.size, *[1] * len(row)))
    return reshape(scattered(old, places, new, 0, reduction), x.shape)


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
    x: Node, image_shape: Ints, block_shape: Ints, **sliding: Sequence[int]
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
    image = scattered(zeros, constant(at.reshape(-1, 1)), updates, 0, "add")
    return reshape(move_axis(image, 0, 1), (x.shape[0], -1, *extents))


def scattered(x: Node, places: Node, terms: Node, axis: int, reduction: str) -> Node:
    """Where a place is -1, nothing is written. Of several writes to one place, the last stays."""
    places = cast(places.inputs[0] if isinstance(places.op, Broadcast) else places, "int32")
    if reduction == "none":
        return scatter(x, places, terms, axis, None)
    if reduction not in _REDUCTIONS:
        raise Unsupported(f"the reduction '{reduction}' is not supported")
    return cast(scatter(widened(x), places, widened(terms), axis, reduction), x.dtype)
