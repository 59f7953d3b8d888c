"""Pooling."""

import math
from typing import Any

import numpy as np

from ...graph.nodes import Node, Unsupported, constant
from ...graph.symbolic import fixed, iota
from ...graph.tensors import apply, cast, mean, reduce, reshape, take, widened
from .elementwise import power
from .table import CONVERTERS, converts
from .windows import Window, padded, pooled, windows_over

CONVERTERS |= {
    "GlobalAveragePool": lambda x: mean(x, range(2, x.rank)),
    "GlobalMaxPool": lambda x: reduce("max", x, range(2, x.rank)),
}


@converts("MaxPool")
def max_pool(
    x: Node, *, storage_order: int = 0, outputs: int = 1, label: str = "", **sliding: Any
) -> Node | tuple[Node, Node]:
    least = -np.inf if x.is_float else np.iinfo(x.dtype).min
    windows = windows_over(x.shape[2:], **sliding)
    peaks = pooled("max", padded(x, windows, least), windows)
    if outputs == 1:
        return peaks
    found, area = _first_places(x, peaks, windows), math.prod(fixed(x.shape[2:]))
    if storage_order:
        found = take(
            constant(np.arange(area).reshape(fixed(x.shape[:1:-1])).T.ravel()), found, 0, label
        )
    planes = iota((found.shape[0], 1, 1), step=area)
    return peaks, reshape(apply("add", cast(found, "int64"), planes), peaks.shape)


def _first_places(x: Node, peaks: Node, windows: list[Window]) -> Node:
    """Where in its plane each window first has its peak, as (planes, windows, 1)."""
    places = np.zeros((1, 1), "int32")
    for window in windows:
        places = places[:, None, :, None] * int(window.extent) + window.places()[:, None, :]
        places = places.reshape(-1, math.prod(places.shape[2:]))
    table, area = constant(places, "int32"), math.prod(x.shape[2:])
    taps, peaks = take(reshape(x, (-1, area)), table, 1), reshape(peaks, (-1, len(places), 1))
    is_peak = apply("equal", taps, peaks)
    if x.is_float:
        is_peak = apply("or", is_peak, apply("and", apply("isnan", taps), apply("isnan", peaks)))
    return reduce("min", apply("where", is_peak, table, area - 1), [2])


@converts("LpPool")
def lp_pool(x: Node, *, p: int = 2, **sliding: Any) -> Node:
    windows = windows_over(x.shape[2:], **sliding)
    return _root(pooled("sum", padded(_raised(x, p), windows, 0), windows), p, x.dtype)


@converts("GlobalLpPool")
def global_lp_pool(x: Node, *, p: int = 2) -> Node:
    return _root(reduce("sum", _raised(x, p), range(2, x.rank)), p, x.dtype)


def _raised(x: Node, p: int) -> Node:
    return power(apply("abs", widened(x)), constant(p))


def _root(total: Node, p: int, dtype: str) -> Node:
    return cast(power(total, constant(1 / p)), dtype)


@converts("AveragePool")
def average_pool(x: Node, *, count_include_pad: int = 0, **sliding: Any) -> Node:
    windows = windows_over(x.shape[2:], **sliding)
    if count_include_pad and any(w.dilation > 1 and w.overhang > w.after for w in windows):
        raise Unsupported(
            "with dilations, ceil_mode and count_include_pad together, ONNX's own tests and ONNX "
            "Runtime divide the last window by different counts. Give pads in place of ceil_mode"
        )
    counts = constant(1)
    for window in windows:
        terms = window.terms(bool(count_include_pad))
        counts = apply("mul", reshape(counts, (*counts.shape, 1)), terms)
    total = widened(pooled("sum", padded(x, windows, 0), windows))
    return cast(apply("div", total, cast(counts, total.dtype)), x.dtype)
