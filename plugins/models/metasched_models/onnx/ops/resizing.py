"""Resize, one axis at a time.

Which pixel is the nearest can hang on the last bit of a coordinate. So coordinates are computed as
ONNX Runtime computes them: in float32, and in the same order. With open sizes, kernels
compute them, and only the nearest pixel and plain linear interpolation are supported.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched import Array
from metasched.sizes import Extent, Size, Undecided, maximum

from ...graph.constraints import require_at_most
from ...graph.nodes import Node, Shape, Unsupported, constant
from ...graph.symbolic import fixed, iota
from ...graph.tensors import apply, cast, number, reduce, reshape, take, widened
from .reshaping import squeeze
from .table import Ints, converts, extents, ints, known

_TIE = 1e-6
"""A coordinate this near to the middle of two pixels counts as in the middle."""
_MOST_UNROLLED_TAPS = 4
_LARGEST_DENOMINATOR = 16
_LARGEST_EXACT = 1 << 24

_add, _sub, _mul, _div = (functools.partial(apply, name) for name in ("add", "sub", "mul", "div"))


@dataclass(frozen=True)
class _Axis:
    old: Extent
    new: Extent
    scale: Node
    start: Node
    end: Node

    def coordinates(self, transformation: str) -> Node:
        """Where each new pixel lies among the old ones."""
        require_at_most(1, self.old)
        at = cast(iota((self.new,)), "float32")
        moved = self._transformed(at, transformation)
        is_kept = apply("equal", self.scale, 1)
        return moved if self.scale.value is not None else apply("where", is_kept, at, moved)

    def _transformed(self, at: Node, transformation: str) -> Node:
        lengths = self.old, self.new, self.old - 1, maximum(self.new - 1, 1)
        old, new, last, gaps = (number(n, "float32") for n in lengths)
        centres, is_single = _div(_add(at, 0.5), self.scale), apply("equal", new, 1)
        match transformation:
            case "asymmetric":
                return _div(at, self.scale)
            case "half_pixel":
                return _sub(centres, 0.5)
            case "pytorch_half_pixel":
                return apply("where", is_single, at, _sub(centres, 0.5))
            case "half_pixel_symmetric":
                offset = _mul(_mul(old, 0.5), _sub(1, _div(new, _mul(self.scale, old))))
                offset, at, scale = (cast(x, "float64") for x in (offset, at, self.scale))
                return cast(_sub(_add(offset, _div(_add(at, 0.5), scale)), 0.5), "float32")
            case "tf_half_pixel_for_nn":
                return centres
            case "align_corners":
                return _div(_mul(at, last), gaps)
            case "tf_crop_and_resize":
                middle = _mul(_mul(_add(self.start, self.end), 0.5), last)
                along = _div(_mul(_mul(at, _sub(self.end, self.start)), last), gaps)
                return apply("where", is_single, middle, _add(_mul(self.start, last), along))
        raise Unsupported(f"the coordinate transformation '{transformation}' is not supported")


@converts("Upsample")
def upsample(x: Node, scales: Any, *, mode: str = "nearest") -> Node:
    return resize(x, constant(known(scales)), mode=mode, opset=10)


@converts("Resize")
def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Ints | None = None,
    opset: int,
) -> Node:
    transformation = coordinate_transformation_mode
    if opset < 11:
        scales, transformation, nearest_mode = roi, "asymmetric", ""
    is_cropped = transformation == "tf_crop_and_resize"
    dims = [range(x.rank)[dim] for dim in ints(axes) or range(x.rank)]
    olds = tuple(x.shape[dim] for dim in dims)
    news, ratios = _sizes_and_scales(olds, scales, sizes, keep_aspect_ratio_policy)
    if news == olds:
        return x
    box = known(roi).reshape(2, -1) if is_cropped else np.repeat([[0], [1]], len(dims), 1)
    starts, ends = ([constant(end, "float32") for end in side] for side in box)
    plan = zip(dims, map(_Axis, olds, news, ratios, starts, ends), strict=True)
    result, outside = x if mode == "nearest" else _interpolable(x), []
    for dim, axis in plan:
        if axis.scale.value == 1 or (antialias and axis.new == axis.old):
            continue
        at = axis.coordinates(transformation)
        is_outside = apply("or", apply("less", at, 0), apply("less", axis.old - 1, at))
        outside.append(_along(is_outside, x, dim))
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if known(axis.scale) < 1 else "floor")
            result = take(result, cast(_clipped(_nearest(at, rounding), axis.old), "int32"), dim)
        elif mode == "linear" and not antialias:
            result = _add(*(_sampled(result, dim, *tap) for tap in _neighbours(at, axis.old)))
        else:
            stretch = max(1, 1 / float(known(axis.scale))) if antialias else 1
            taps, weights = _filtered(known(at), mode, stretch, cubic_coeff_a)
            if exclude_outside:
                weights = weights * ((taps >= 0) & (taps < int(axis.old)))
            totals = weights.sum(1, keepdims=True)
            weights = weights / np.where(totals, totals, 1)
            result = _weighted(result, dim, taps.clip(0, int(axis.old) - 1), weights)
    for is_outside in outside if is_cropped else ():
        result = apply("where", is_outside, extrapolation_value, result)
    return cast(result, x.dtype)


def _sizes_and_scales(
    olds: Shape, scales: Node | None, sizes: Node | None, policy: str
) -> tuple[Shape, list[Node]]:
    is_sized = sizes is not None and sizes.size != 0
    given = sizes if is_sized else scales
    is_complete = given is not None and int(given.size) == len(olds)
    values = (extents(given) if is_sized else list(known(given).flat)) if is_complete else [0]
    if not all(isinstance(n, Size) or n > 0 for n in values):
        raise Unsupported(f"it needs a positive scale or size for each of its {len(olds)} axes")
    if not is_sized:
        ratios = known(given).astype("float32").reshape(-1)
        return tuple(map(_scaled, olds, ratios)), list(map(constant, ratios))
    if policy == "stretch":
        return tuple(values), list(map(_ratio, values, olds))
    lengths = np.array(fixed(olds), "float32")
    ratios = known(given).astype("float32") / lengths
    ratios[:] = ratios.min() if policy == "not_larger" else ratios.max()
    return tuple(int(float(n) + 0.5) for n in ratios * lengths), list(map(constant, ratios))


def _scaled(extent: Extent, scale: np.float32) -> Extent:
    if not isinstance(extent, Size):
        return int(scale * np.float32(extent))
    times, over = scale.as_integer_ratio()
    # A scale just over 1 leaves some sizes as they are, and then ONNX Runtime only copies.
    if over > _LARGEST_DENOMINATOR or 1 < scale < 1.5:
        raise Undecided(extent)
    if scale != 1:
        require_at_most(extent * times, _LARGEST_EXACT)
    return extent * times // over


def _ratio(new: Extent, old: Extent) -> Node:
    if isinstance(old, Size) and isinstance(times := new // old, int):
        return constant(times, "float32")
    return _div(number(new, "float32"), number(old, "float32"))


def _interpolable(x: Node) -> Node:
    if not x.is_float:
        raise Unsupported("interpolating integers is not supported")
    return widened(x)


def _nearest(at: Node, rounding: str) -> Node:
    below = apply("floor", at)
    past_middle = _sub(_sub(at, below), 0.5)
    match rounding:
        case "floor":
            return below
        case "ceil":
            return apply("ceil", at)
        case "round_prefer_floor":
            return _add(below, cast(apply("less", _TIE, past_middle), at.dtype))
        case "round_prefer_ceil":
            return _add(below, cast(apply("less_equal", -_TIE, past_middle), at.dtype))
    raise Unsupported(f"the nearest_mode '{rounding}' is not supported")


def _clipped(at: Node, extent: Extent) -> Node:
    return apply("min", apply("max", at, 0), extent - 1)


def _neighbours(at: Node, extent: Extent) -> list[tuple[Node, Node]]:
    """The pixel on each side of each coordinate, with its weight."""
    at = _clipped(at, extent)
    below = apply("floor", at)
    above = apply("min", _add(below, 1), extent - 1)
    share = apply("where", apply("less", below, above), _sub(at, below), 0.5)
    return [(below, _sub(1, share)), (above, share)]


def _filtered(at: Array, mode: str, stretch: float, a: float) -> tuple[Array, Array]:
    """The pixels under a filter that is centred on each coordinate, and their weights."""
    if mode not in ("linear", "cubic"):
        raise Unsupported(f"the mode '{mode}' is not supported")
    centres, radius = at.astype("float64")[:, None], stretch * (1 if mode == "linear" else 2)
    taps = np.floor(centres - radius) + 1 + np.arange(math.ceil(2 * radius))
    distances = np.abs(taps - centres) / stretch
    if mode == "linear":
        return taps, np.maximum(1 - distances, 0)
    return taps, known(cubic_weights(constant(np.minimum(distances, 2)), a))


def cubic_weights(distances: Node, a: float) -> Node:
    """Keys's cubic convolution kernel, for distances up to 2."""

    def polynomial(*coefficients: float) -> Node:
        total = constant(coefficients[0], distances.dtype)
        for coefficient in coefficients[1:]:
            total = apply("add", apply("mul", total, distances), coefficient)
        return total

    near, far = polynomial(a + 2, -a - 3, 0, 1), polynomial(a, -5 * a, 8 * a, -4 * a)
    return apply("where", apply("less", distances, 1), near, far)


def _weighted(x: Node, dim: int, taps: Array, weights: Array) -> Node:
    """Each new pixel has a row of `taps` and of `weights`."""

    def terms(at: Array, shares: Array) -> Node:
        return _sampled(x, dim, constant(at), constant(shares))

    if taps.shape[1] > _MOST_UNROLLED_TAPS:
        return squeeze(reduce("sum", terms(taps, weights), [dim + 1]), [dim + 1])
    return functools.reduce(_add, map(terms, taps.T, weights.T))


def _sampled(x: Node, dim: int, at: Node, shares: Node) -> Node:
    return _mul(take(x, cast(at, "int32"), dim), _along(cast(shares, x.dtype), x, dim))


def _along(values: Node, x: Node, dim: int) -> Node:
    """So that they broadcast over the dimensions after `dim`."""
    return reshape(values, (*values.shape, *[1] * (x.rank - 1 - dim)))
