"""Operators on each element. Each computes in float32 at least, and rounds its result once."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from metasched.sizes import Size

from ...graph.dimensions import broadcast_shapes
from ...graph.nodes import Node, constant
from ...graph.tensors import apply, broadcast, cast, compact
from ...onnx.ops import elementwise as shared
from .checking import after, refusing
from .table import Operand, arithmetic_type, converts, operand, typed

_SAME_NAME = "acos acosh asin asinh atan atanh cos cosh erf exp log log1p sin sinh sqrt tan tanh"
_MOST_HALF_POWER = 4
_UNROLLED_POWERS = range(-4, 13)
"""Beyond these, the products round too much, or overflow before they are inverted."""

add, sub, mul, div, where = (partial(apply, name) for name in ("add", "sub", "mul", "div", "where"))


def on_compact(function: Callable[..., Node], *operands: Node) -> Node:
    """So that arithmetic on a tensor of zeros, say, makes no large constant."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    return broadcast(function(*map(compact, operands)), shape)


def _pointwise(names: str, function: Callable[..., Node]) -> None:
    def converter(*operands: Operand, dtype: str) -> Node:
        return on_compact(function, *(operand(x, dtype) for x in operands))

    converts(names)(converter)


def _of_floats(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: function(x) if x.is_float else x


def _negated(x: Node) -> Node:
    return mul(x, -1) if x.is_float else sub(0, x)


def _truncated(x: Node) -> Node:
    return where(apply("less", x, 0), apply("ceil", x), apply("floor", x))


def _sign(x: Node) -> Node:
    """That of NaN is 0."""
    return sub(cast(apply("less", 0, x), x.dtype), cast(apply("less", x, 0), x.dtype))


for _name in _SAME_NAME.split():
    _pointwise(f"{_name} prims.{_name}", partial(apply, _name))
for _name, _function in {"ceil": "ceil", "floor": "floor", "round": "nearbyint"}.items():
    _pointwise(f"{_name}.default prims.{_name}", _of_floats(partial(apply, _function)))
_pointwise("trunc prims.trunc", _of_floats(_truncated))
_pointwise("abs prims.abs", lambda x: x if x.dtype.startswith("u") else apply("abs", x))
_pointwise("neg prims.neg", _negated)
_pointwise("sign sgn prims.sign", _sign)
_pointwise("reciprocal prims.reciprocal", lambda x: div(1, x))
_pointwise("rsqrt prims.rsqrt", lambda x: div(1, apply("sqrt", x)))
_pointwise("exp2 prims.exp2", lambda x: apply("pow", 2, x))
_pointwise("expm1 prims.expm1", shared.exp_less_one)
_pointwise("sigmoid", partial(apply, "sigmoid"))
_pointwise("silu", lambda x: mul(x, apply("sigmoid", x)))
_pointwise("relu", lambda x: apply("max", 0, x))
_pointwise("relu6", lambda x: shared.clip(x, 0, 6))
_pointwise("hardsigmoid", lambda x: shared.hard_sigmoid(x, alpha=1 / 6))
_pointwise("hardswish", lambda x: mul(x, shared.hard_sigmoid(x, alpha=1 / 6)))
_pointwise("leaky_relu", shared.parametric_relu)
_pointwise("mul prims.mul", mul)
_pointwise("div.Tensor div.Scalar true_divide", div)
_pointwise("maximum max.other prims.maximum clamp_min", partial(apply, "max"))
_pointwise("minimum min.other prims.minimum clamp_max", partial(apply, "min"))
_pointwise("bitwise_left_shift __lshift__ prims.shift_left", partial(apply, "shift_left"))
_pointwise(
    "bitwise_right_shift __rshift__ prims.shift_right_arithmetic", partial(apply, "shift_right")
)


def _bitwise(name: str, a: Operand, b: Operand, *, dtype: str) -> Node:
    function = partial(apply, f"bitwise_{name}") if dtype != "bool" else _LOGICAL[name]
    return on_compact(function, typed(a, dtype), typed(b, dtype))


for _name in ("and", "or", "xor"):
    converts(f"bitwise_{_name} __{_name}__ prims.bitwise_{_name}")(partial(_bitwise, _name))


@converts("bitwise_not prims.bitwise_not")
def invert(x: Node) -> Node:
    if x.dtype == "bool":
        return apply("not", x)
    return apply("bitwise_xor", x, constant(~np.zeros((), x.dtype)))


def _sum(
    function: str, a: Operand, b: Operand, factor: Any = 1, *, alpha: Any = 1, dtype: str
) -> Node:
    a, b, scale = operand(a, dtype), operand(b, dtype), alpha if factor == 1 else factor
    b = b if scale == 1 else on_compact(mul, b, operand(scale, dtype))
    return on_compact(partial(apply, function), a, b)


converts("add prims.add")(partial(_sum, "add"))
converts("sub prims.sub")(partial(_sum, "sub"))


@converts("rsub")
def subtract_from(a: Node, b: Operand, factor: Any = 1, *, alpha: Any = 1, dtype: str) -> Node:
    return _sum("sub", b, a, factor, alpha=alpha, dtype=dtype)


def _divisor(b: Node, label: str) -> Node:
    return b if b.is_float else after(refusing(apply("equal", b, 0), label), b)


def _floored(a: Node, b: Node) -> Node:
    """As Python does, so that it agrees with the remainder."""
    rest = apply("remainder", a, b)
    is_opposed = apply("not", apply("equal", apply("less", rest, 0), apply("less", b, 0)))
    excess = cast(apply("and", apply("not", apply("equal", rest, 0)), is_opposed), a.dtype)
    if not a.is_float:
        return sub(div(a, b), excess)
    nearly_whole = sub(div(sub(a, rest), b), excess)
    below = apply("floor", nearly_whole)
    quotient = where(apply("less", 0.5, sub(nearly_whole, below)), add(below, 1), below)
    return where(apply("equal", b, 0), div(a, b), quotient)


def _dividing(names: str, function: Callable[[Node, Node], Node]) -> None:
    def converter(a: Operand, b: Operand, *, dtype: str, label: str) -> Node:
        return on_compact(function, operand(a, dtype), _divisor(operand(b, dtype), label))

    converts(names)(converter)


_dividing("prims.div", div)
_dividing("floor_divide", _floored)
_dividing("fmod prims.fmod", partial(apply, "remainder"))
_dividing("remainder prims.remainder", partial(apply, "mod"))


@converts("div.Tensor_mode div.Scalar_mode")
def divide(a: Operand, b: Operand, *, rounding_mode: str | None, dtype: str, label: str) -> Node:
    a, b = operand(a, dtype), _divisor(operand(b, dtype), label)
    if rounding_mode == "floor":
        return on_compact(_floored, a, b)
    quotient = on_compact(div, a, b)
    return (
        _of_floats(_truncated)(operand(typed(quotient, dtype), dtype))
        if rounding_mode
        else quotient
    )


@converts("pow prims.pow")
def power(x: Operand, exponent: Operand, *, dtype: str) -> Any:
    """With a number for an exponent, PyTorch takes roots, so that -inf gives NaN."""
    base = operand(x, dtype)
    if not isinstance(exponent, Node | Size):
        if exponent in (0.5, -0.5):
            return apply("sqrt", base) if exponent > 0 else div(1, apply("sqrt", base))
        if exponent >= 1 and not base.is_float:
            return _raised(base, int(exponent))
        if exponent and exponent in _UNROLLED_POWERS and base.is_float:
            product = _raised(base, int(abs(exponent)))
            return product if exponent > 0 else div(1, product)
        if abs(exponent) - 0.5 in range(1, _MOST_HALF_POWER) and base.dtype == "float32":
            size = where(apply("equal", base, -math.inf), math.inf, base)
            root = apply("abs", apply("sqrt", size))  # As in the inverse cube of a distance.
            return _raised(root if exponent > 0 else div(1, root), int(2 * abs(exponent)))
    raising = partial(apply, "pow") if base.is_float else _integer_power
    return on_compact(raising, base, operand(exponent, dtype))


def _raised(x: Node, exponent: int) -> Node:
    if exponent == 1:
        return x
    root = _raised(x, exponent // 2)
    return mul(mul(root, root), x) if exponent % 2 else mul(root, root)


def _integer_power(x: Node, exponent: Node) -> Node:
    """Six bits of an exponent give every power that an integer can hold."""

    def has(value: Node, bit: int) -> Node:
        return cast(apply("bitwise_and", value, 1 << bit), "bool")

    result, square = constant(1, x.dtype), x
    for bit in range(6):
        result, square = mul(result, where(has(exponent, bit), square, 1)), mul(square, square)
    is_large = apply("not", apply("equal", mul(x, _sign(x)), 1))
    overflows = apply("and", apply("less", 63, exponent), apply("not", has(x, 0)))
    return where(where(apply("less", exponent, 0), is_large, overflows), 0, result)


@converts("clamp clip hardtanh")
def clamp(x: Node, low: Operand | None, high: Operand | None, *, dtype: str) -> Node:
    limits = (None if each is None else operand(each, dtype) for each in (low, high))
    return shared.clip(operand(x, dtype), *limits)


@converts("gelu")
def gelu(x: Node, *, approximate: str, dtype: str) -> Node:
    return shared.gelu(operand(x, dtype), approximate=approximate)


@converts("where.self where.ScalarSelf where.ScalarOther where.Scalar prims.where")
def choose(condition: Node, a: Operand, b: Operand, *, dtype: str) -> Node:
    return on_compact(where, typed(condition, "bool"), typed(a, dtype), typed(b, dtype))


@converts("masked_fill")
def masked_fill(x: Node, mask: Node, value: Operand, *, dtype: str) -> Node:
    return choose(mask, value, x, dtype=dtype)


def compare(name: str, a: Operand, b: Operand) -> Node:
    def like(x: Operand) -> Any:
        if isinstance(x, Node):
            return torch.empty([1] * min(x.rank, 1), dtype=getattr(torch, x.dtype), device="meta")
        return 0 if isinstance(x, Size) else x

    dtype = str(torch.result_type(like(a), like(b))).removeprefix("torch.")
    operands = (typed(typed(x, dtype), arithmetic_type(dtype)) for x in (a, b))
    return on_compact(_COMPARISONS[name], *operands)


_COMPARISONS: dict[str, Callable[[Node, Node], Node]] = {
    "eq": partial(apply, "equal"),
    "ne": lambda a, b: apply("not", apply("equal", a, b)),
    "lt": partial(apply, "less"),
    "le": partial(apply, "less_equal"),
    "gt": lambda a, b: apply("less", b, a),
    "ge": lambda a, b: apply("less_equal", b, a),
}
for _name in _COMPARISONS:
    converts(f"{_name} prims.{_name}")(partial(compare, _name))


def _logical(function: Callable[..., Node], *operands: Node) -> Node:
    return on_compact(function, *(typed(x, "bool") for x in operands))


_LOGICAL = {name: partial(apply, name) for name in ("and", "or", "not")} | {
    "xor": _COMPARISONS["ne"]
}
for _name, _logic in _LOGICAL.items():
    converts(f"logical_{_name}")(partial(_logical, _logic))


def _test(function: Callable[[Node], Node], otherwise: bool, x: Node) -> Node:
    return on_compact(function if x.is_float else lambda _: constant(otherwise), x)


converts("isnan")(partial(_test, partial(apply, "isnan"), False))
converts("isinf")(partial(_test, partial(apply, "isinf"), False))
converts("isfinite prims.isfinite")(
    partial(_test, lambda x: apply("less", apply("abs", x), math.inf), True)
)


@converts("signbit prims.signbit")
def signbit(x: Node) -> Node:
    """Of -0.0 and of a NaN too."""
    if x.is_float:
        x = apply("bitcast", x, dtype=f"int{8 * np.dtype(x.dtype).itemsize}")
    return apply("less", typed(x, arithmetic_type(x.dtype)), 0)


_SAME_VALUES = (
    "_to_copy to type_as clone contiguous alias alias_copy detach detach_copy lift_fresh "
    "lift_fresh_copy positive resolve_conj resolve_neg prims.convert_element_type prims.clone "
    "prims.view_of prims.copy_strided"
)


@converts(_SAME_VALUES)
def same(x: Node, *how: Any, copy: bool = False) -> Node:
    return x


@converts("copy")
def copy_into(x: Node, source: Node, non_blocking: bool = False) -> Node:
    return broadcast(source, x.shape)


@converts("view.dtype view_copy.dtype")
def reinterpret(x: Node, _: Any, *, dtype: str) -> Any:
    if x.dtype == dtype:
        return x
    if "bool" in (x.dtype, dtype) or np.dtype(x.dtype).itemsize != np.dtype(dtype).itemsize:
        return NotImplemented
    return apply("bitcast", x, dtype=dtype)


@converts("dropout feature_dropout alpha_dropout")
def dropout(x: Node, share: float, is_training: bool) -> Any:
    return NotImplemented if is_training and share else x
