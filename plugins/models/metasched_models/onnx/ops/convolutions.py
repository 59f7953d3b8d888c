"""Convolutions, of floats and of bytes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...graph import tensors
from ...graph.constraints import can_equal, require_at_most
from ...graph.nodes import Conv, Node, Unsupported, constant, is_fixed, node
from ...graph.tensors import (
    apply,
    by_channel,
    cast,
    matmul,
    move_axis,
    pad,
    reduce,
    reshape,
    transpose,
)
from ...passes import quantised
from .table import converts
from .windows import Window, halves, padded, pooled, steps, windows_over


@converts("Conv")
def conv(x: Node, w: Node, bias: Node | None = None, *, group: int = 1, **sliding: Any) -> Node:
    left, right = quantised.origin(x), quantised.origin(w)
    if left and right and left.is_uniform and right.is_constant_along(*range(1, w.rank)):
        operands = left.integers, right.integers, left.zero, right.zero
        total = conv_integer(*operands, group=group, **sliding)
        result = cast(quantised.rescaled(total, left.scale, by_channel(right.scale, w)), x.dtype)
    else:
        windows = _windows_of(x, w, sliding)
        result = _convolved(padded(x, windows, 0), _filters_last(w), windows, group)
    return _biased(result, bias)


def conv_integer(
    x: Node, w: Node, x_zero: Node, w_zero: Node, *, group: int = 1, **sliding: Any
) -> Node:
    """`x` has one zero point, which it is padded with. `w` may have one for each filter."""
    x, x_zero = quantised.as_left(x, reshape(x_zero, ()))
    w, w_zero = quantised.as_right(w, reshape(w_zero, (-1, *[1] * (w.rank - 1))))
    windows = _windows_of(x, w, sliding)
    data = _padded_with(x, windows, x_zero)
    filter_sums = quantised.centred_sums(w, w_zero, range(1, w.rank))
    return quantised.less_zero_points(
        _convolved(data, _filters_last(w), windows, group),
        (x_zero, by_channel(filter_sums, w)),
        (by_channel(w_zero, w), _window_sums(data, windows, group, w.fixed_shape[0])),
    )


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
    given = _windows_of(x, w, sliding)
    windows = []
    for dim, old in enumerate(given):
        extra, spread = output_padding[dim] if output_padding else 0, (old.extent - 1) * old.stride
        require_at_most(1, old.extent)
        cuts = old.before, old.after
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[dim - len(given)] if output_shape else old.extent * old.stride
            total = spread + extra + old.reach - wanted
            cuts = halves(total, auto_pad == "SAME_UPPER") if total > 0 else (0, total)
        before, after = old.reach - 1 - cuts[0], old.reach - 1 - cuts[1] + extra
        windows.append(Window(spread + 1, old.taps, 1, old.dilation, before, after))
    if group == 1 and not is_fixed(x.shape) and all(map(_has_phases, given, windows)):
        return _by_phase(x, w, bias, given, windows)
    before_all, after_all = (
        [0, *(w.before for w in windows), 0],
        [0, *(w.after for w in windows), 0],
    )
    data = pad(move_axis(x, 1, -1), before_all, after_all, 0, [1, *steps(given)[0], 1])
    flipped = tensors.sliced(w, [slice(None)] * 2 + [slice(None, None, -1)] * len(given))
    grouped = reshape(flipped, (group, -1, *w.shape[1:]))
    weights = transpose(grouped, (*range(3, grouped.rank), 1, 0, 2))
    weights = reshape(weights, (*weights.shape[:-2], -1))
    return _biased(_convolved(data, weights, windows, group), bias)


def _has_phases(given: Window, spread: Window) -> bool:
    margins = spread.before, spread.after
    is_within = is_fixed(margins) and all(margin < given.taps for margin in margins)
    return is_within and given.dilation == 1 and given.taps % given.stride == 0


def _by_phase(
    x: Node, w: Node, bias: Node | None, given: list[Window], spread: list[Window]
) -> Node:
    """The results between two inputs are further filters, so no zeros are multiplied.

    For fixed shapes the rule skip-zeros does that, in ways that the search can vary.
    """
    rank, strides, (channels, filters) = len(given), steps(given)[0], w.shape[:2]
    taps = [each.taps // each.stride for each in given]
    split = reshape(w, (channels, filters, *itertools.chain(*zip(taps, strides, strict=True))))
    split = tensors.sliced(split, [slice(None)] * 2 + [slice(None, None, -1), slice(None)] * rank)
    weights = transpose(split, (*range(2, split.rank, 2), 0, *range(3, split.rank, 2), 1))
    windows = [Window(g.extent, n, 1, 1, n - 1, n - 1) for g, n in zip(given, taps, strict=True)]
    phases = _convolved(padded(x, windows, 0), reshape(weights, (*taps, channels, -1)), windows, 1)
    phases = _biased(phases, bias and tensors.concat([bias] * math.prod(strides), 0))

    batch, counts = x.shape[0], phases.shape[2:]
    apart = reshape(move_axis(phases, 1, -1), (batch, *counts, *strides, filters))
    order = (dim + side for dim in range(1, rank + 1) for side in (0, rank))
    lengths = (count * stride for count, stride in zip(counts, strides, strict=True))
    whole = reshape(transpose(apart, (0, *order, apart.rank - 1)), (batch, *lengths, filters))
    starts = (0, *(each.taps - 1 - each.before for each in spread), 0)
    shape = (batch, *(each.count for each in spread), filters)
    for extent in shape:
        require_at_most(0, extent)
    return move_axis(tensors.window(whole, starts, (1,) * whole.rank, shape), -1, 1)


def _biased(x: Node, bias: Node | None) -> Node:
    return x if bias is None else apply("add", x, by_channel(bias, x))


def _windows_of(x: Node, w: Node, sliding: dict[str, Any]) -> list[Window]:
    return windows_over(x.shape[2:], **{**sliding, "kernel_shape": w.fixed_shape[2:]})


def _filters_last(w: Node) -> Node:
    return transpose(w, (*range(2, w.rank), 1, 0))


def _padded_with(x: Node, windows: list[Window], value: Node) -> Node:
    if value.value is not None:
        return padded(x, windows, value.value.item())
    data = padded(x, windows, 0)
    if data.size == x.size:
        return data
    is_data = padded(tensors.broadcast(constant(1, "uint8"), (1, 1, *x.shape[2:])), windows, 0)
    return apply("where", cast(is_data, "bool"), data, value)


def _convolved(data: Node, weights: Node, windows: list[Window], groups: int) -> Node:
    channels = groups * weights.shape[-2]
    if not can_equal(data.shape[-1], channels) or weights.shape[-1] % groups:
        raise Unsupported(f"its weights do not fit {data.shape[-1]} channels in {groups} groups")
    data = tensors.conformed(data, (*data.shape[:-1], channels))
    counts = [w.count for w in windows]
    if groups == 1 and all(w.taps == 1 for w in windows):
        pixels = tensors.sliced(data, [slice(None, None, n) for n in (1, *steps(windows)[0], 1)])
        result = matmul(pixels, reshape(weights, weights.shape[-2:]))
    else:
        shape = (data.shape[0], *counts, weights.shape[-1])
        dtype = tensors.product_type(data, weights)
        convolved = node(Conv(*steps(windows), groups), [data, weights], shape, dtype)
        result = convolved if data.size != 0 else tensors.broadcast(constant(0, dtype), shape)
    return move_axis(result, -1, 1)


def _window_sums(data: Node, windows: list[Window], groups: int, filters: int) -> Node:
    """Of the bytes that each filter sees."""
    if groups == 1:
        return pooled("sum", reduce("sum", data, [-1], "int32"), windows)
    by_group = reduce("sum", reshape(data, (*data.shape[:-1], groups, -1)), [-1], "int32")
    sums = pooled("sum", reshape(by_group, by_group.shape[:-1]), windows)
    return tensors.take(sums, constant([n * groups // filters for n in range(filters)]), 1)
