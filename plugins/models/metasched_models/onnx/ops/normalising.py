"""Softmax and normalisations. They are spelt out here, and fusion makes each one kernel again."""

import functools
import math
from collections.abc import Sequence

from ...graph.nodes import Node, Unsupported, constant
from ...graph.tensors import apply, by_channel, cast, mean, move_axis, reduce, reshape, widened
from .table import CONVERTERS, converts, known


def _softmax(is_log: bool, x: Node, *, axis: int | None = None, opset: int) -> Node:
    rows = widened(x)
    if opset < 13:  # It took all the dimensions from `axis` on.
        rows, axis = reshape(rows, (*x.shape[: 1 if axis is None else axis], -1)), None
    axes = [-1 if axis is None else axis]
    shifted = apply("sub", rows, reduce("peak", rows, axes))
    raised = apply("exp", shifted)
    total = reduce("sum", raised, axes)
    result = apply("sub", shifted, apply("log", total)) if is_log else apply("div", raised, total)
    return reshape(cast(result, x.dtype), x.shape)


CONVERTERS |= {
    "Softmax": functools.partial(_softmax, False),
    "LogSoftmax": functools.partial(_softmax, True),
}


@converts("LayerNormalization")
def layer_norm(
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Node, Node, Node]:
    standard, average, gain = _standardised(x, range(axis % x.rank, x.rank), epsilon)
    return cast(_affine(standard, scale, bias), x.dtype), average, gain


@converts("InstanceNormalization")
def instance_norm(x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    standard, _, _ = _standardised(x, range(2, x.rank), epsilon)
    return cast(_affine(standard, by_channel(scale, x), by_channel(bias, x)), x.dtype)


@converts("GroupNormalization")
def group_norm(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    standard, _, _ = _standardised(reshape(x, (x.shape[0], num_groups, -1)), [2], epsilon)
    # Before opset 21 there was a scale for each group, and not for each channel.
    standard = reshape(standard, (x.shape[0], scale.size, -1))
    result = _affine(standard, by_channel(scale, standard), by_channel(bias, standard))
    return reshape(cast(result, x.dtype), x.shape)


@converts("BatchNormalization")
def batch_norm(
    x: Node,
    scale: Node,
    bias: Node,
    average: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 1,
    training_mode: int = 0,
) -> Node:
    if training_mode:
        raise Unsupported("training mode is not supported. Export the model after .eval()")
    gain = known(scale) / (known(variance).astype("float64") + epsilon) ** 0.5
    shift, wide = known(bias) - known(average) * gain, widened(x)
    # With spatial=0 there are statistics for each element of a sample, and not for each channel.
    shape = (-1, *[1] * (x.rank - 2)) if spatial else x.shape[1:]
    factors = (constant(value.reshape(shape), wide.dtype) for value in (gain, shift))
    return cast(_affine(wide, *factors), x.dtype)


@converts("LpNormalization")
def lp_norm(x: Node, *, axis: int = -1, p: int = 2) -> Node:
    wide = widened(x)
    total = reduce("sum", apply("mul", wide, wide) if p == 2 else apply("abs", wide), [axis])
    norm = apply("sqrt", total) if p == 2 else total
    return cast(apply("div", wide, apply("where", apply("equal", norm, 0), 1, norm)), x.dtype)


@converts("LRN")
def local_response_norm(
    x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    rows = move_axis(widened(x), 1, -1)
    squares = reshape(apply("mul", rows, rows), (-1, 1, x.shape[1]))
    pads = [math.floor((size - 1) / 2), math.ceil((size - 1) / 2)]
    local = CONVERTERS["AveragePool"](squares, kernel_shape=[size], pads=pads, count_include_pad=1)
    damping = apply("pow", apply("add", apply("mul", local, alpha), bias), beta)
    return move_axis(cast(apply("div", rows, reshape(damping, rows.shape)), x.dtype), -1, 1)


def _standardised(x: Node, axes: Sequence[int], epsilon: float) -> tuple[Node, Node, Node]:
    average = mean(widened(x), axes)
    centred = apply("sub", widened(x), average)
    variance = mean(apply("mul", centred, centred), axes)
    gain = apply("div", 1, apply("sqrt", apply("add", variance, epsilon)))
    return apply("mul", centred, gain), average, gain


def _affine(x: Node, scale: Node, bias: Node | None = None) -> Node:
    scaled = apply("mul", x, cast(scale, x.dtype))
    return scaled if bias is None else apply("add", scaled, cast(bias, x.dtype))
