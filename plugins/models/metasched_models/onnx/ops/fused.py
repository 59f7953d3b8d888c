"""The operators that ONNX Runtime's optimisers and quantisers write, in terms of the standard's."""

import functools
from collections.abc import Sequence
from typing import Any

from ...graph.nodes import Node, Unsupported, constant
from ...graph.symbolic import iota
from ...graph.tensors import apply, cast, concat, mean, move_axis, reduce, take, widened
from ...passes import quantised
from .convolutions import conv
from .elementwise import gelu, leaky_relu
from .normalising import layer_norm
from .products import gemm
from .quantising import dequantize_linear, matmul_integer, quantize_linear
from .table import CONVERTERS, converts

CONVERTERS |= {
    "com.microsoft.Gelu": gelu,
    "com.microsoft.BiasGelu": lambda x, bias: gelu(_plus(x, bias)),
    "com.microsoft.FastGelu": lambda x, bias=None: gelu(_plus(x, bias), approximate="tanh"),
    "com.microsoft.QuantizeLinear": quantize_linear,
    "com.microsoft.DequantizeLinear": dequantize_linear,
}


def _plus(x: Node, *others: Node | None) -> Node:
    return functools.reduce(functools.partial(apply, "add"), filter(None, others), x)


@converts("com.microsoft.QuickGelu")
def quick_gelu(x: Node, *, alpha: float = 1.702) -> Node:
    return apply("mul", x, apply("sigmoid", apply("mul", x, alpha)))


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Node, ...]:
    total = _plus(x, bias, skip)
    return *layer_norm(total, scale, shift, epsilon=epsilon), total


@converts("SimplifiedLayerNormalization")
def rms_norm(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Node, Node]:
    wide = widened(x)
    power = mean(apply("mul", wide, wide), range(axis % x.rank, x.rank))
    gain = apply("div", 1, apply("sqrt", apply("add", power, epsilon)))
    return cast(apply("mul", apply("mul", wide, gain), widened(scale)), x.dtype), gain


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> tuple[Node | None, ...]:
    total = _plus(x, bias, skip)
    normalised, gain = rms_norm(total, scale, epsilon=epsilon)
    return normalised, None, gain, total


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Node,
    segments: Node | None,
    words: Node,
    positions: Node,
    segment_table: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    label: str,
) -> tuple[Node, ...]:
    """The second output is each row's number of real tokens."""
    places = position_ids or iota((1, ids.shape[1]))
    total = _plus(
        take(words, ids, 0, label),
        take(positions, places, 0, label),
        segments and segment_table and take(segment_table, segments, 0, label),
    )
    is_real = cast(apply("equal", mask, 1), "int32") if mask else apply("mul", ids, 0)
    lengths = CONVERTERS["Squeeze"](reduce("sum", is_real, [1]), [1])
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total


@converts("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, is_turned: int, has_rows_first: int) -> Node:
        x = move_axis(x, 0, -2) if has_rows_first else x
        return move_axis(x, -1, -2) if is_turned and x.rank > 1 else x

    product = quantised.matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return product if alpha == 1 else apply("mul", product, alpha)


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    *operands: Node,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Node:
    parameters = [x for x in (activation_alpha, activation_beta) if x is not None]
    return _activated(gemm(*operands, **attributes), activation, parameters)


@converts("com.microsoft.FusedConv")
def fused_conv(
    x: Node,
    w: Node,
    bias: Node | None = None,
    addend: Node | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **sliding: Any,
) -> Node:
    return _activated(_plus(conv(x, w, bias, **sliding), addend), activation, activation_params)


def _activated(x: Node, name: str, parameters: Sequence[float]) -> Node:
    keys = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}
    if name not in (*keys, "Identity", "Relu", "Sigmoid", "Tanh"):
        raise Unsupported(f"the activation {name} is not supported")
    activated: Node = CONVERTERS[name](x, **dict(zip(keys.get(name, ()), parameters, strict=False)))
    return activated


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    total = cast(matmul_integer(a, b, a_zero, b_zero), a_scale.dtype)
    return _plus(apply("mul", total, apply("mul", a_scale, b_scale)), bias)


def _requantising(function: Any, arity: int, *inputs: Node | None, **attributes: Any) -> Node:
    """Each operand comes with its scale and its zero point, and then come the result's."""
    given: list[Any] = [*inputs, None]
    operands = (dequantize_linear(*given[3 * n : 3 * n + 3]) for n in range(arity))
    scale, zero = given[3 * arity : 3 * arity + 2]
    zero = zero or constant(0, given[0].dtype)
    return quantize_linear(function(*operands, **attributes), scale, zero)


def _global_average(x: Node, *, channels_last: int = 0) -> Node:
    return mean(x, range(2 - channels_last, x.rank - channels_last))


CONVERTERS |= {
    f"com.microsoft.QLinear{name}": functools.partial(_requantising, function, arity)
    for name, function, arity in (
        ("Add", CONVERTERS["Add"], 2),
        ("Mul", CONVERTERS["Mul"], 2),
        ("Sigmoid", CONVERTERS["Sigmoid"], 1),
        ("LeakyRelu", leaky_relu, 1),
        ("GlobalAveragePool", _global_average, 1),
    )
}


@converts("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Node, zero: Node, *parts: Node, axis: int) -> Node:
    values = [dequantize_linear(*parts[n : n + 3]) for n in range(0, len(parts), 3)]
    return quantize_linear(concat(values, axis), scale, zero)


@converts("com.microsoft.QGemm")
def quantised_gemm(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a, b = (move_axis(x, 0, 1) if flip else x for x, flip in ((a, transA), (b, transB)))
    total = cast(_plus(matmul_integer(a, b, a_zero, b_zero), bias), "float32")
    result = apply("mul", total, apply("mul", apply("mul", a_scale, b_scale), alpha))
    return quantize_linear(result, scale, zero) if scale else result
