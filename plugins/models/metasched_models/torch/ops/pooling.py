"""Pooling, forward and backward. A batch is optional."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...graph.nodes import Node, Reducer, Unsupported, constant, identity, is_fixed
from ...graph.symbolic import fixed, iota
from ...graph.tensors import (
    apply,
    cast,
    move_axis,
    pad,
    reduce,
    reshape,
    take,
    widened,
    with_rank,
)
from ...onnx.ops.windows import Window, padded, pooled, windows_over
from .convolutions import taps_of
from .reductions import average
from .scattering import scatter
from .table import converts, filled, for_each, replaced

Ints = Sequence[int]

_MOST_TAPS = 128
"""An expression has a term for each."""


def _windows(
    rank: int, x: Node, taps: Ints, strides: Ints, padding: Ints, gaps: Ints, rounds_up: bool
) -> list[Window]:
    return windows_over(
        x.shape[-rank:],
        kernel_shape=for_each(taps, rank),
        strides=for_each(strides or taps, rank),
        pads=for_each(padding, rank) * 2,
        dilations=for_each(gaps, rank),
        ceil_mode=rounds_up,
    )


def _like(x: Node, result: Node) -> Node:
    """Without a batch, if `x` has none."""
    return reshape(result, result.shape[-x.rank :])


def _taps(x: Node, windows: list[Window], filler: Any) -> list[Node]:
    if math.prod(w.taps for w in windows) > _MOST_TAPS:
        raise Unsupported(f"its window has over {_MOST_TAPS} elements")
    return taps_of(padded(x, windows, filler), windows, [w.count for w in windows])


def _places(windows: list[Window]) -> list[Node]:
    """For each tap, its index in the plane. In the padding that is past any other."""
    extents = [w.extent for w in windows]
    plane = reshape(iota((math.prod(extents),), dtype="int32"), (1, 1, *extents))
    return _taps(plane, windows, np.iinfo("int32").max)


def _max_pool(rank: int, x: Node, *sliding: Any) -> tuple[Node, Callable[[], Node]]:
    windows, batch = _windows(rank, x, *sliding), with_rank(x, rank + 2)
    least = identity("max", x.dtype)
    peaks = pooled("max", padded(batch, windows, least), windows)

    def indices() -> Node:
        """Of the first peak, or else of the last NaN."""
        peak, found = move_axis(peaks, 1, -1), constant(np.iinfo("int32").max, "int32")
        for tap, place in zip(_taps(batch, windows, least), _places(windows), strict=True):
            found = apply("where", apply("equal", tap, peak), apply("min", place, found), found)
            found = apply("where", apply("isnan", tap), place, found) if x.is_float else found
        return _like(x, move_axis(found, -1, 1))

    return _like(x, peaks), indices


def _max_pool_gradient(rank: int, gradient: Node, x: Node, *rest: Any) -> Node:
    """Each element adds up the windows that chose it."""
    *sliding, indices = rest
    windows = _windows(rank, x, *sliding)
    shares, chosen = (move_axis(with_rank(y, rank + 2), 1, -1) for y in (gradient, indices))
    offsets = itertools.product(*(range(0, w.reach, w.dilation) for w in windows))
    terms = []
    for offset, place in zip(offsets, _places(windows), strict=True):
        own = apply("where", apply("equal", cast(chosen, "int32"), place), widened(shares), 0)
        before = [at - w.before for at, w in zip(offset, windows, strict=True)]
        terms.append(_spread(own, windows, before, [w.extent for w in windows]))
    return _like(x, move_axis(functools.reduce(partial(apply, "add"), terms), -1, 1))


def _spread(x: Node, windows: list[Window], before: Sequence[Any], extents: Sequence[Any]) -> Node:
    """One element for each window, with its channels last, put a stride apart among zeros."""
    layout = zip(windows, before, extents, x.shape[1:-1], strict=True)
    after = [extent - start - (count - 1) * w.stride - 1 for w, start, extent, count in layout]
    return pad(x, [0, *before, 0], [0, *after, 0], 0, [1, *(w.stride for w in windows), 1])


def _averaging(
    rank: int,
    x: Node,
    taps: Ints,
    strides: Ints,
    padding: Ints,
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> tuple[list[Window], Node]:
    """The windows, and what the sum of each is divided by."""
    windows, counts = _windows(rank, x, taps, strides, padding, (1,), rounds_up), constant(1)
    for each in windows:
        counts = apply("mul", reshape(counts, (*counts.shape, 1)), each.terms(counts_padding))
    return windows, cast(constant(divisor) if divisor else counts, widened(x).dtype)


def _average_pool(rank: int, x: Node, *settings: Any) -> Node:
    windows, counts = _averaging(rank, x, *settings)
    total = pooled("sum", padded(with_rank(widened(x), rank + 2), windows, 0), windows)
    return _like(x, apply("div", total, counts))


def _average_pool_gradient(rank: int, gradient: Node, x: Node, *settings: Any) -> Node:
    windows, counts = _averaging(rank, x, *settings)
    shares = move_axis(apply("div", with_rank(widened(gradient), rank + 2), counts), 1, -1)
    lengths = [w.extent + w.taps - 1 for w in windows]
    data = _spread(shares, windows, [w.taps - 1 - w.before for w in windows], lengths)
    every = [Window(n, w.taps, 1, 1, 0, 0) for n, w in zip(lengths, windows, strict=True)]
    return _like(x, pooled("sum", data, every))


def _borders(old: int, new: int) -> tuple[Any, Any]:
    """Of the windows of adaptive pooling."""
    return np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)


def _reduce_runs(reducer: Reducer, x: Node, axis: int, starts: Any, ends: Any) -> Node:
    places = starts[:, None] + np.arange((ends - starts).max())
    taps = take(x, constant(np.minimum(places, ends[:, None] - 1), "int32"), axis)
    is_inside = (places < ends[:, None]).reshape(*places.shape, *[1] * (x.rank - 1 - axis))
    terms = apply("where", constant(is_inside), taps, identity(reducer, x.dtype))
    return reshape(reduce(reducer, terms, [axis + 1]), replaced(x.shape, axis, len(starts)))


def _counts(x: Node, axis: int, starts: Any, ends: Any) -> Node:
    return constant((ends - starts).reshape(-1, *[1] * (x.rank - 1 - axis)), x.dtype)


def _adaptive_average_pool(rank: int, x: Node, size: Sequence[Any]) -> Any:
    axes, result = range(x.rank - rank, x.rank), widened(x)
    if all(n == 1 for n in size):
        return average(result, axes)
    if not is_fixed((*x.shape[-rank:], *size)) or 0 in size:
        return NotImplemented
    pairs = list(zip(fixed(x.shape[-rank:]), for_each(size, rank), strict=True))
    if all(old % new == 0 for old, new in pairs):
        return _average_pool(rank, x, [old // new for old, new in pairs], (), (0,), False, True)
    for axis, pair in zip(axes, pairs, strict=True):
        total = _reduce_runs("sum", result, axis, *_borders(*pair))
        result = apply("div", total, _counts(total, axis, *_borders(*pair)))
    return result


def _adaptive_average_pool_gradient(rank: int, gradient: Node, x: Node) -> Node:
    """The windows that hold an element are a run too."""
    result = widened(gradient)
    for axis in range(x.rank - rank, x.rank):
        old, new = fixed((x.shape[axis], gradient.shape[axis]))
        shares = apply("div", result, _counts(result, axis, *_borders(old, new)))
        result = _reduce_runs("sum", shares, axis, *_borders(new, old))
    return result


def _adaptive_max_pool(rank: int, x: Node, size: Ints, *, label: str) -> tuple[Node, Any]:
    """A window that is smaller than the largest repeats its last element."""
    places = np.zeros((1, 1), "int32")
    for old, new in zip(fixed(x.shape[-rank:]), for_each(size, rank), strict=True):
        starts, ends = _borders(old, new)
        own = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
        places = (places[:, None, :, None] * old + own[:, None, :]).reshape(len(places) * new, -1)
    table, shape = constant(places, "int32"), (*x.shape[:-rank], *for_each(size, rank))
    taps = take(_planes(x, rank), table, 1, label)
    peaks = reduce("max", taps, [2])
    first = reduce("min", apply("where", apply("equal", taps, peaks), table, places.max()), [2])
    last_nan = reduce("max", apply("where", apply("isnan", taps), table, 0), [2])
    return reshape(peaks, shape), reshape(
        apply("where", apply("isnan", peaks), last_nan, first), shape
    )


def _adaptive_max_pool_gradient(
    rank: int, gradient: Node, x: Node, at: Node, *, label: str
) -> Node:
    zeros, (shares, at) = filled(x.shape, 0, x.dtype), (_planes(y, rank) for y in (gradient, at))
    return reshape(scatter(_planes(zeros, rank), 1, at, shares, reduce="add", label=label), x.shape)


def _planes(x: Node, rank: int) -> Node:
    return reshape(x, (math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])))


def _max_pool_alone(rank: int, x: Node, *sliding: Any) -> Node:
    return _max_pool(rank, x, *sliding)[0]


_BY_RANK: dict[str, Callable[..., Any]] = {
    "max_pool{}d": _max_pool_alone,
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_gradient,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_gradient,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_gradient,
    "adaptive_avg_pool{}d": _adaptive_average_pool,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_gradient,
}
for _rank, (_name, _converter) in itertools.product((1, 2, 3), _BY_RANK.items()):
    converts(_name.format(_rank))(partial(_converter, _rank))
