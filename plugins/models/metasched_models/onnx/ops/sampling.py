"""Interpolating at coordinates that the model computes."""

import math

import numpy as np

from metasched.sizes import Extent, maximum

from ...graph.constraints import require_at_most, require_equal
from ...graph.nodes import Node, Unsupported, constant
from ...graph.symbolic import iota
from ...graph.tensors import along, apply, cast, move_axis, reduce, reshape, take, widened
from .resizing import cubic_weights
from .table import converts

_FARTHEST = 2.0**30


@converts("GridSample")
def grid_sample(
    x: Node,
    grid: Node,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
    label: str,
) -> Node:
    """The taps of each spatial dimension get an axis of their own, and one reduction sums them."""
    if not x.is_float:
        raise Unsupported("sampling integers is not supported")
    batch, channels, *extents = x.shape
    require_equal(grid.shape[0], batch)
    require_equal(grid.shape[-1], len(extents))
    rank, pixels = len(extents), widened(reshape(move_axis(x, 1, -1), (-1, channels)))
    points = reshape(cast(grid, pixels.dtype), (batch, -1, *[1] * (rank - 1), rank))
    rows = iota((batch, *[1] * (rank + 1)), 0, math.prod(extents), "int32")
    weights, is_inside = constant(1, pixels.dtype), constant(True)
    for dim, extent in enumerate(extents):
        require_at_most(1, extent)
        unit = apply("add", along(points, -1, slice(rank - 1 - dim, rank - dim)), 1)
        if align_corners:
            at = apply("mul", apply("mul", unit, 0.5), extent - 1)
        else:
            at = apply("mul", apply("sub", apply("mul", unit, extent), 1), 0.5)
        taps, shares = _taps(at, mode.removeprefix("bi"), rank - 1 - dim)
        inside = _brought_inside(taps, extent, padding_mode, bool(align_corners))
        rows = apply("add", rows, apply("mul", inside, math.prod(extents[dim + 1 :])))
        weights = apply("mul", weights, shares)
        is_inside = apply("and", is_inside, apply("equal", inside, taps))
    samples = take(pixels, rows, 0, label)
    if padding_mode == "zeros":
        samples = apply("where", reshape(is_inside, (*is_inside.shape, 1)), samples, 0)
    terms = apply("mul", samples, reshape(weights, (*weights.shape, 1)))
    total = cast(reduce("sum", terms, range(2, 2 + rank)), x.dtype)
    return move_axis(reshape(total, (*grid.shape[:-1], channels)), -1, 1)


def _taps(at: Node, mode: str, trailing: int) -> tuple[Node, Node]:
    """The pixels around each coordinate, along an axis with `trailing` after it, and weights."""
    if mode == "nearest":
        return _as_integers(apply("nearbyint", at)), constant(1, at.dtype)
    if mode not in ("linear", "cubic"):
        raise Unsupported(f"the mode '{mode}' is not supported")
    offsets = np.reshape([0, 1] if mode == "linear" else [-1, 0, 1, 2], (-1, *[1] * trailing))
    below = apply("floor", at)
    distances = apply("abs", apply("sub", apply("sub", at, below), constant(offsets, at.dtype)))
    weights = apply("sub", 1, distances) if mode == "linear" else cubic_weights(distances, -0.75)
    return apply("add", _as_integers(below), constant(offsets, "int32")), weights


def _as_integers(whole: Node) -> Node:
    """NaN lies far outside."""
    limited = apply("where", apply("less", whole, _FARTHEST), whole, _FARTHEST)
    return cast(apply("max", limited, -_FARTHEST), "int32")


def _brought_inside(taps: Node, extent: Extent, padding: str, is_aligned: bool) -> Node:
    if padding != "reflection" or extent == 1:
        return apply("min", apply("max", taps, 0), extent - 1)
    # The mirror stands on the last pixel, or else on its outer edge.
    period = maximum(2 * (extent - is_aligned), 1)
    wrapped = apply("mod", taps, period)
    return apply("min", wrapped, apply("sub", period - (not is_aligned), wrapped))
