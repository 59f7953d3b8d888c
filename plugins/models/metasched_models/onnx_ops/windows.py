"""Convolutions and pooling. They are made channels-last, between transposes that later cancel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import quantised, tensors
from ..graph import Conv, Node, Pool, Reducer, Shape, Unsupported, constant, node
from ..tensors import apply, cast, matmul, mean, move_axis, pad, reduce, reshape, transpose, widened
from .table import CONVERTERS, converts

CONVERTERS |= {
    "GlobalAveragePool": lambda x: mean(x, range(2, x.rank)),
    "GlobalMaxPool": lambda x: reduce("max", x, range(2, x.rank)),
}


@dataclass(frozen=True)
class _Window:
    """How a window slides along one dimension."""

    extent: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    rounds_up: bool = False

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        room = self.before + self.extent + self.after - self.reach
        if room < 0 and not self.rounds_up:
            raise Unsupported(f"its window of {self.reach} is larger than its padded input")
        if not self.rounds_up:
            return room // self.stride + 1
        # A last window that would start in the padding is dropped.
        return min(-(-room // self.stride), (self.before + self.extent - 1) // self.stride) + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the data."""
        return max(0, (self.count - 1) * self.stride + self.reach - self.before - self.extent)

    def terms(self, with_padding: bool) -> Any:
        """How many of each window's taps fall on the data, or on that and its padding."""
        starts = np.arange(self.count)[:, None] * self.stride - self.before
        taps = starts + np.arange(self.taps) * self.dilation
        low, high = (-self.before, self.after) if with_padding else (0, 0)
        return ((low <= taps) & (taps < self.extent + high)).sum(1)


def _windows(
    extents: Shape,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **others: Any,
) -> list[_Window]:
    if others:
        raise Unsupported(f"the attribute '{min(others)}' is not supported")
    windows, rank = [], len(extents)
    for dim, (extent, taps) in enumerate(zip(extents, kernel_shape, strict=True)):
        stride, dilation = (values[dim] if values else 1 for values in (strides, dilations))
        before, after = pads[dim::rank] if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max(0, (extent - 1) // stride * stride + (taps - 1) * dilation + 1 - extent)
            before, after = _halves(total, auto_pad == "SAME_UPPER")
        windows.append(_Window(extent, taps, stride, dilation, before, after, bool(ceil_mode)))
    return windows


def _halves(total: int, is_larger_last: bool) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if is_larger_last else (more, less)


def _padded(x: Node, windows: list[_Window], value: float) -> Node:
    before, after = [w.before for w in windows], [w.overhang for w in windows]
    return pad(move_axis(x, 1, -1), [0, *before, 0], [0, *after, 0], value)


def _padded_with(x: Node, windows: list[_Window], value: Node) -> Node:
    if value.value is not None:
        return _padded(x, windows, value.value.item())
    data = _padded(x, windows, 0)
    if data.size == x.size:
        return data
    is_data = _padded(constant(np.ones((1, 1, *x.shape[2:]), "uint8")), windows, 0)
    return apply("where", cast(is_data, "bool"), data, value)


def _steps(windows: list[_Window]) -> tuple[Shape, Shape]:
    return tuple(w.stride for w in windows), tuple(w.dilation for w in windows)


@converts("Conv")
def conv(x: Node, w: Node, bias: Node | None = None, **sliding: Any) -> Node:
    left, right = quantised.origin(x), quantised.origin(w)
    if left and right and left.is_uniform and right.is_constant_along(*range(1, w.rank)):
        total = conv_integer(left.integers, right.integers, left.zero, right.zero, **sliding)
        result = cast(quantised.rescaled(total, left.scale, by_filter(right.scale, w)), x.dtype)
    else:
        result = _conv(x, w, constant(0, x.dtype), **sliding)
    return result if bias is None else apply("add", result, by_filter(bias, w))


def conv_integer(
    x: Node, w: Node, x_zero: Node, w_zero: Node, *, group: int = 1, **sliding: Any
) -> Node:
    """`x` has one zero point, which it is padded with. `w` may have one for each filter."""
    x, x_zero = quantised.as_left(x, reshape(x_zero, ()))
    w, w_zero = quantised.as_right(w, reshape(w_zero, (-1, *[1] * (w.rank - 1))))
    ones, filters = constant(np.ones((group, *w.shape[1:]), "int8")), w.shape[0]
    total, window_sums = (_conv(x, each, x_zero, group=group, **sliding) for each in (w, ones))
    if group > 1:
        window_sums = tensors.take(window_sums, constant(np.arange(filters) * group // filters), 1)
    filter_sums = reduce("sum", quantised.centred(w, w_zero), range(1, w.rank))
    terms = (x_zero, by_filter(filter_sums, w)), (by_filter(w_zero, w), window_sums)
    return quantised.less_zero_points(total, *terms)


def by_filter(values: Node, weights: Node) -> Node:
    """So that they broadcast to the result of a convolution."""
    return reshape(values, (-1, *[1] * (weights.rank - 2)))


def _conv(x: Node, w: Node, filler: Node, *, group: int = 1, **sliding: Any) -> Node:
    windows = _windows(x.shape[2:], **{**sliding, "kernel_shape": w.shape[2:]})
    weights = transpose(w, (*range(2, w.rank), 1, 0))
    return _convolved(_padded_with(x, windows, filler), weights, windows, group)


def _convolved(data: Node, weights: Node, windows: list[_Window], groups: int) -> Node:
    if data.shape[-1] != groups * weights.shape[-2] or weights.shape[-1] % groups:
        raise Unsupported(f"its weights do not fit {data.shape[-1]} channels in {groups} groups")
    if groups == 1 and all(w.taps == 1 for w in windows):
        pixels = tensors.sliced(data, [slice(None, None, n) for n in (1, *_steps(windows)[0], 1)])
        result = matmul(pixels, reshape(weights, weights.shape[-2:]))
    else:
        shape = (data.shape[0], *(w.count for w in windows), weights.shape[-1])
        dtype = tensors.product_type(data, weights)
        result = node(Conv(*_steps(windows), groups), [data, weights], shape, dtype)
    return move_axis(result, -1, 1)


@converts("ConvTranspose")
def conv_transpose(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **sliding: Any,
) -> Node:
    """A convolution of the input spread apart, with the weights flipped."""
    given = _windows(x.shape[2:], **{**sliding, "kernel_shape": w.shape[2:]})
    windows = []
    for dim, old in enumerate(given):
        extra, spread = output_padding[dim] if output_padding else 0, (old.extent - 1) * old.stride
        cuts = old.before, old.after
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[dim - len(given)] if output_shape else old.extent * old.stride
            total = spread + extra + old.reach - wanted
            cuts = _halves(total, auto_pad == "SAME_UPPER") if total > 0 else (0, total)
        before, after = old.reach - 1 - cuts[0], old.reach - 1 - cuts[1] + extra
        windows.append(_Window(spread + 1, old.taps, 1, old.dilation, before, after))
    before_all, after_all = (
        [0, *(w.before for w in windows), 0],
        [0, *(w.after for w in windows), 0],
    )
    data = pad(move_axis(x, 1, -1), before_all, after_all, 0, [1, *_steps(given)[0], 1])
    flipped = tensors.sliced(w, [slice(None)] * 2 + [slice(None, None, -1)] * len(given))
    grouped = reshape(flipped, (group, -1, *w.shape[1:]))
    weights = transpose(grouped, (*range(3, grouped.rank), 1, 0, 2))
    result = _convolved(data, reshape(weights, (*weights.shape[:-2], -1)), windows, group)
    return result if bias is None else apply("add", result, by_filter(bias, w))


@converts("MaxPool")
def max_pool(x: Node, *, storage_order: int = 0, **sliding: Any) -> Node:
    least = -np.inf if x.is_float else np.iinfo(x.dtype).min
    return _pooled("max", x, _windows(x.shape[2:], **sliding), least)


@converts("AveragePool")
def average_pool(x: Node, *, count_include_pad: int = 0, **sliding: Any) -> Node:
    windows = _windows(x.shape[2:], **sliding)
    counts = np.ones(())
    for window in windows:
        terms = window.terms(bool(count_include_pad))
        counts = np.multiply.outer(counts, terms[:1] if len(set(terms)) == 1 else terms)
    total = widened(_pooled("sum", x, windows, 0))
    return cast(apply("mul", total, constant(1 / counts, total.dtype)), x.dtype)


def _pooled(reducer: Reducer, x: Node, windows: list[_Window], filler: float) -> Node:
    op = Pool(reducer, tuple(w.taps for w in windows), *_steps(windows))
    shape = (x.shape[0], *(w.count for w in windows), x.shape[1])
    return move_axis(node(op, [_padded(x, windows, filler)], shape), -1, 1)
