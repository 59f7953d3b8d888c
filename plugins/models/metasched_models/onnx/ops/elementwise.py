"""Operators on each element. The standard defines further activations in terms of these."""

import functools
import math
from typing import Any

import numpy as np

from ...graph.nodes import Node, Unsupported, constant
from ...graph.tensors import apply, broadcast, cast, widened
from ...passes import halves
from .table import CONVERTERS, converts, element_type, known

_SAME_NAME = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Equal Erf Exp Floor IsNaN "
    "Less Log Log1p Mul Not Or Sigmoid Sin Sinh Sqrt Sub Tan Tanh Where"
)
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME.split()} | {
    "LessOrEqual": "less_equal",
    "Round": "nearbyint",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}
_LARGEST_UNROLLED_POWER = 4


def _fold(function: str, *operands: Node) -> Node:
    return functools.reduce(functools.partial(apply, function), operands)


CONVERTERS |= {name: functools.partial(apply, function) for name, function in _FUNCTIONS.items()}
CONVERTERS |= {
    "Identity": lambda x: x,
    "Greater": lambda a, b: apply("less", b, a),
    "GreaterOrEqual": lambda a, b: apply("less_equal", b, a),
    "Xor": lambda a, b: apply("not", apply("equal", a, b)),
    "BitwiseNot": lambda x: apply("bitwise_xor", x, constant(~np.zeros((), x.dtype))),
    "Neg": lambda x: apply("mul", x, -1),
    "Reciprocal": lambda x: apply("div", 1, x),
    "Relu": lambda x: apply("max", 0, x),
    "Sum": functools.partial(_fold, "add"),
    "Max": functools.partial(_fold, "max"),
    "Min": functools.partial(_fold, "min"),
    "Mean": lambda *x: apply("div", _fold("add", *x), len(x)),
}


@converts("Cast")
def cast_to(x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    return halves.as_asked(x, _supported(to))


def _supported(code: int) -> str:
    dtype = element_type(code)
    if (dtype.kind not in "biuf" and dtype.name != "bfloat16") or "float8" in dtype.name:
        raise Unsupported(f"the type {dtype.name} is not supported")
    return dtype.name


@converts("BitCast")
def bit_cast(x: Node, *, to: int) -> Node:
    dtype = _supported(to)
    if np.dtype(dtype).itemsize != np.dtype(x.dtype).itemsize:
        raise Unsupported(f"{x.dtype} and {dtype} differ in width")
    is_plain = "bool" in (x.dtype, dtype) or x.dtype == dtype
    return cast(x, dtype) if is_plain else apply("bitcast", x, dtype=dtype)


@converts("CastLike")
def cast_like(x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return halves.as_asked(x, like.dtype)


@converts("Dropout")
def dropout(
    x: Node, ratio: Any = None, training: Any = None, *, seed: int = 0, is_test: int = 1
) -> tuple[Node, Node]:
    if training is not None and known(training).any():
        raise Unsupported("training mode is not supported. Export the model after .eval()")
    return x, broadcast(constant(True), x.shape)


@converts("Clip")
def clip(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    x = x if min is None else apply("max", min, x)
    return x if max is None else apply("min", max, x)


@converts("Pow")
def power(x: Node, exponent: Node) -> Node:
    fixed = exponent.value.item() if exponent.value is not None and exponent.size == 1 else None
    if fixed in range(1, _LARGEST_UNROLLED_POWER + 1):
        result = _fold("mul", *[widened(x)] * int(fixed or 1))
    elif fixed == 0.5 and x.is_float:
        result = apply("where", apply("isinf", x), np.inf, apply("abs", apply("sqrt", x)))
    else:
        base = widened(x) if x.is_float else cast(x, "float64")
        result = apply("pow", base, cast(exponent, base.dtype))
    return broadcast(cast(result, x.dtype), exponent.shape)


@converts("Mod")
def mod(a: Node, b: Node, *, fmod: int = 0) -> Node:
    return apply("remainder" if fmod else "mod", a, b)


@converts("BitShift")
def bit_shift(x: Node, amount: Node, *, direction: str) -> Node:
    return apply(f"shift_{direction.lower()}", x, amount)


@converts("Sign")
def sign(x: Node) -> Node:
    rest = x if x.dtype.startswith("uint") else apply("where", apply("less", x, 0), -1, x)
    return apply("where", apply("less", 0, x), 1, rest)


@converts("IsInf")
def is_inf(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    x = halves.rounded(x)
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    return apply("or", apply("equal", x, low), apply("equal", x, high))


@converts("PRelu")
def parametric_relu(x: Node, slope: Node | float) -> Node:
    slopes = slope.value if isinstance(slope, Node) else slope
    if slopes is None or not np.isfinite(slopes).all():  # Zero times such a slope is not zero.
        return apply("where", apply("less", x, 0), apply("mul", x, slope), x)
    return apply("add", apply("max", 0, x), apply("mul", apply("min", 0, x), slope))


@converts("LeakyRelu")
def leaky_relu(x: Node, *, alpha: float = 0.01) -> Node:
    return parametric_relu(x, alpha)


@converts("HardSigmoid")
def hard_sigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return clip(apply("add", apply("mul", x, alpha), beta), 0, 1)


@converts("Expm1")
def exp_less_one(x: Node) -> Node:
    wide = widened(x)
    far = apply("sub", apply("exp", wide), 1)
    return cast(apply("where", apply("less", wide, 1), _small_exp_less_one(wide), far), x.dtype)


def _small_exp_less_one(x: Node) -> Node:
    """For any x below 1. Near zero, exp(x) - 1 would cancel."""
    half = apply("tanh", apply("mul", x, 0.5))
    return apply("div", apply("mul", half, 2), apply("sub", 1, half))


@converts("Elu")
def elu(x: Node, *, alpha: float = 1.0) -> Node:
    below = apply("mul", _small_exp_less_one(apply("min", 0, widened(x))), alpha)
    return apply("where", apply("less", x, 0), cast(below, x.dtype), x)


@converts("Selu")
def selu(x: Node, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Node:
    return cast(apply("mul", elu(widened(x), alpha=alpha), gamma), x.dtype)


@converts("Celu")
def celu(x: Node, *, alpha: float = 1.0) -> Node:
    wide = widened(x)
    below = apply("mul", exp_less_one(apply("div", apply("min", 0, wide), alpha)), alpha)
    return cast(apply("add", apply("max", 0, wide), below), x.dtype)


@converts("Softplus")
def softplus(x: Node) -> Node:
    rest = apply("log1p", apply("exp", apply("mul", apply("abs", x), -1)))  # It cannot overflow.
    return apply("add", apply("max", 0, x), rest)


@converts("Gelu")
def gelu(x: Node, *, approximate: str = "none") -> Node:
    wide = widened(x)
    if approximate == "tanh":
        cubic = apply("add", apply("mul", apply("mul", wide, wide), 0.044715), 1)
        step = apply("tanh", apply("mul", apply("mul", wide, math.sqrt(2 / math.pi)), cubic))
    else:
        step = apply("erf", apply("mul", wide, math.sqrt(0.5)))
    return cast(apply("mul", wide, apply("add", apply("mul", step, 0.5), 0.5)), x.dtype)
