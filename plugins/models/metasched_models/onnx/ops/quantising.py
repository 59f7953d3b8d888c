"""Operators that go between floats and integers, and matmuls and convolutions of integers."""

from typing import Any

from ...graph.nodes import Node, Unsupported, constant
from ...graph.symbolic import iota
from ...graph.tensors import apply, by_channel, cast, reduce, reshape, take
from ...passes import quantised
from ...passes.quantised import INTEGERS, Quantised, quantise
from .blocks import dequantised
from .convolutions import conv_integer
from .table import converts, element_type


@converts("QuantizeLinear")
def quantize_linear(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Node:
    dtype = element_type(output_dtype).name if output_dtype else "uint8"
    zero = zero or constant(0, dtype)
    _require_supported(zero)
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale, zero))
    return quantise(x if x.is_float else cast(x, scale.dtype), scale, zero)


@converts("DequantizeLinear")
def dequantize_linear(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    dtype = element_type(output_dtype).name if output_dtype else scale.dtype
    if packed := dequantised(x, cast(scale, dtype), zero, axis, block_size):
        return packed
    _require_supported(x)
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale, _or_zero(zero, x)))
    return quantised.dequantise(Quantised(x, cast(scale, dtype), zero))


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Node) -> tuple[Node, Node, Node]:
    above, below = (
        reshape(apply("max", reduce("peak", side, range(x.rank)), 0), ())
        for side in (x, apply("mul", x, -1))
    )
    spread = apply("add", above, below)
    scale = apply("where", apply("equal", spread, 0), 1, apply("div", spread, 255))
    zero = quantise(below, scale, constant(0, "uint8"))
    return quantise(x, scale, zero), scale, zero


@converts("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return quantised.integer_matmul(a, b, _by_row(_or_zero(a_zero, a)), _or_zero(b_zero, b))


@converts("ConvInteger")
def conv_of_integers(
    x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None, **sliding: Any
) -> Node:
    return conv_integer(x, w, _or_zero(x_zero, x), _or_zero(w_zero, w), **sliding)


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    total = matmul_integer(a, b, a_zero, b_zero)
    return _requantised(total, _by_row(a_scale), b_scale, scale, zero)


@converts("QLinearConv")
def qlinear_conv(
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    **sliding: Any,
) -> Node:
    total = conv_integer(x, w, x_zero, w_zero, **sliding)
    total = total if bias is None else apply("add", total, by_channel(bias, w))
    return _requantised(total, x_scale, by_channel(w_scale, w), scale, zero)


def _requantised(total: Node, left: Node, right: Node, scale: Node, zero: Node) -> Node:
    left, right, scale = (cast(each, "float32") for each in (left, right, scale))
    steps = apply("mul", cast(total, "float32"), apply("div", apply("mul", left, right), scale))
    return quantise(steps, constant(1, "float32"), reshape(zero, ()))


def _or_zero(zero: Node | None, like: Node) -> Node:
    zero = zero or constant(0, like.dtype)
    return reshape(zero, ()) if zero.size == 1 else zero


def _by_row(values: Node) -> Node:
    return reshape(values, (-1, 1)) if values.rank == 1 and values.size != 1 else values


def _spread(values: Node, x: Node, axis: int, block_size: int) -> Node:
    """A scale or a zero point, so that it broadcasts to `x`."""
    if values.size == 1:
        return reshape(values, ())
    if block_size:
        return take(values, apply("div", iota((x.shape[axis],)), block_size), axis)
    return reshape(values, (-1, *[1] * (x.rank - 1 - axis % x.rank)))


def _require_supported(integers: Node) -> None:
    if integers.dtype not in INTEGERS:
        raise Unsupported(f"the type {integers.dtype} is not supported")
