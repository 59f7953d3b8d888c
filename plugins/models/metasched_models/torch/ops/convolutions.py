"""Convolutions, forward and backward."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...graph.nodes import Node
from ...graph.tensors import (
    apply,
    by_channel,
    concat,
    matmul,
    move_axis,
    reduce,
    reshape,
    transpose,
    widened,
    window,
    with_rank,
)
from ...onnx.ops.convolutions import conv, conv_transpose
from ...onnx.ops.windows import Window, padded, windows_over
from .table import converts, for_each, unrounded

Ints = Sequence[int]


def _sliding(w: Node, strides: Ints, padding: Ints | str, dilations: Ints) -> dict[str, Any]:
    rank = w.rank - 2
    sliding = {"strides": for_each(strides, rank), "dilations": for_each(dilations, rank)}
    if isinstance(padding, str):
        return sliding | {"auto_pad": "SAME_UPPER" if padding == "same" else "VALID"}
    return sliding | {"pads": for_each(padding, rank) * 2}


@converts("convolution")
def convolution(
    x: Node,
    w: Node,
    bias: Node | None,
    strides: Ints,
    padding: Ints | str,
    dilations: Ints,
    is_transposed: bool,
    extra: Ints,
    groups: int,
) -> Node:
    batch, sliding = (
        reshape(x, (1,) * (w.rank - x.rank) + x.shape),
        _sliding(w, strides, padding, dilations),
    )
    if is_transposed:
        extra = for_each(extra, w.rank - 2)
        result = conv_transpose(batch, w, group=groups, output_padding=extra, **sliding)
    else:
        result = conv(batch, w, group=groups, **sliding)
    if bias is not None:
        result = apply("add", unrounded(result), by_channel(widened(bias), result))
    return reshape(result, result.shape[-x.rank :])


@converts("conv1d conv2d conv3d")
def plain(
    x: Node, w: Node, bias: Any, strides: Ints, padding: Any, gaps: Ints, groups: int
) -> Node:
    return convolution(x, w, bias, strides, padding, gaps, False, (0,), groups)


@converts("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed(
    x: Node, w: Node, bias: Any, strides: Ints, padding: Ints, extra: Ints, groups: int, gaps: Ints
) -> Node:
    return convolution(x, w, bias, strides, padding, gaps, True, extra, groups)


@converts("convolution_backward")
def gradients(
    gradient: Node,
    x: Node,
    w: Node,
    bias_shape: Any,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    is_transposed: bool,
    extra: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    sliding = _sliding(w, strides, padding, dilations)
    large, small = (gradient, x) if is_transposed else (x, gradient)
    windows = windows_over(large.shape[2:], kernel_shape=w.fixed_shape[2:], **sliding)

    def of_input() -> Node:
        if is_transposed:
            found = conv(gradient, w, group=groups, **sliding)
        else:  # The last few elements, which no window may have reached, are cut off below.
            most = [step - 1 for step in sliding["strides"]]
            found = conv_transpose(gradient, w, group=groups, output_padding=most, **sliding)
        return window(found, (0,) * x.rank, (1,) * x.rank, x.shape)

    def of_bias() -> Node:
        axes = [0, *range(2, gradient.rank)]
        return reshape(reduce("sum", widened(gradient), axes), gradient.shape[1:2])

    return of_input, partial(_of_weights, large, small, w, windows, groups), of_bias


def taps_of(data: Node, windows: Sequence[Window], counts: Sequence[Any]) -> list[Node]:
    """For each place in a window: what is there in every window, of data that is `padded`."""
    steps, shape = (1, *(w.stride for w in windows), 1), (data.shape[0], *counts, data.shape[-1])
    places = itertools.product(*(range(0, w.reach, w.dilation) for w in windows))
    return [window(data, (0, *place, 0), steps, shape) for place in places]


def _of_weights(large: Node, small: Node, w: Node, windows: list[Window], groups: int) -> Node:
    """One matmul for each group: of all the windows, with what each of them gave."""
    (filters, depth), rows = w.shape[:2], small.shape[0] * math.prod(small.shape[2:])
    if filters == groups and depth == 1:
        return _of_depthwise_weights(large, small, w, windows)
    taps = taps_of(padded(large, windows, 0), windows, small.shape[2:])
    patches = reshape(concat(taps, -1), (rows, len(taps), groups, depth))
    right = reshape(transpose(patches, (2, 0, 1, 3)), (groups, rows, len(taps) * depth))
    left = transpose(reshape(move_axis(small, 1, -1), (rows, groups, filters // groups)), (1, 2, 0))
    if groups == 1:
        left, right = (reshape(each, each.shape[1:]) for each in (left, right))
    return move_axis(reshape(matmul(left, right), (filters, *w.shape[2:], depth)), -1, 1)


def _of_depthwise_weights(large: Node, small: Node, w: Node, windows: list[Window]) -> Node:
    """Each is a plain sum over its channel, so no window is copied."""
    data = padded(large, windows, 0)
    steps, counts = (1, 1, *(x.stride for x in windows), 1), small.shape[2:]
    shape = (1, data.shape[0], *counts, data.shape[-1])
    places = itertools.product(*(range(0, x.reach, x.dilation) for x in windows))
    taps = [window(with_rank(data, len(shape)), (0, 0, *at, 0), steps, shape) for at in places]
    terms = apply("mul", widened(concat(taps, 0)), widened(move_axis(small, 1, -1)))
    sums = reshape(reduce("sum", terms, range(1, len(shape) - 1)), (len(taps), -1))
    return reshape(transpose(sums, (1, 0)), w.shape)
