"""The functions that `Map` applies, as TVM expressions."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

_LIBRARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isinf isnan log log1p "
    "nearbyint sigmoid sin sinh sqrt tan tanh"
)


def _remainder(a: Any, b: Any) -> Any:
    """With the sign of the dividend."""
    if "float" not in str(a.ty):
        return tirx.Mod(a, b)
    return tirx.call_pure_extern(a.ty, "fmodf" if str(a.ty) == "float32" else "fmod", a, b)


def _modulo(a: Any, b: Any) -> Any:
    """With the sign of the divisor."""
    if "float" not in str(a.ty):
        return tirx.FloorMod(a, b)
    rest, zero = _remainder(a, b), tirx.const(0, a.ty)
    is_opposed = tirx.Select(tirx.LT(b, zero), tirx.LT(zero, rest), tirx.LT(rest, zero))
    return tirx.copysign(tirx.Select(is_opposed, tirx.Add(rest, b), rest), b)


def _shift(direction: str, x: Any, amount: Any) -> Any:
    """An amount that is negative, or the type's width or more, shifts every bit out."""
    last, zero = (tirx.const(n, x.ty) for n in (x.ty.dtype.bits - 1, 0))
    is_in_range = tirx.EQ(amount & last, amount)
    shifted = x << (amount & last) if direction == "left" else x >> (amount & last)
    keeps_sign = direction == "right" and str(x.ty).startswith("int")
    return tirx.Select(is_in_range, shifted, x >> last if keeps_sign else zero)


def _equal(a: Any, b: Any) -> Any:
    if str(a.ty) == "bool":  # TVM would compare them as floats.
        return tirx.Select(a, b, tirx.Not(b))
    return tirx.EQ(a, b)


def _quantise(x: Any, scale: Any, zero: Any) -> Any:
    """To the nearest step, ties to even, within the type of `zero`. NaN gives the lowest."""
    limits = np.iinfo(str(zero.ty))
    low, high = (tirx.const(float(limit), x.ty) for limit in (limits.min, limits.max))
    steps = tirx.nearbyint(x / scale) + tirx.Cast(x.ty, zero)
    return tirx.Cast("int32", tirx.Min(tirx.Max(steps, low), high))


def _flip(x: Any) -> Any:
    return tirx.Cast("int32", x) + (128 if str(x.ty) == "int8" else -128)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(tirx, name) for name in _LIBRARY.split()},
    "equal": _equal,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "remainder": _remainder,
    "mod": _modulo,
    "pow": tirx.power,
    "max": tirx.Max,
    "min": tirx.Min,
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_left": partial(_shift, "left"),
    "shift_right": partial(_shift, "right"),
    "where": tirx.Select,
    "cast": lambda x: x,
    "narrow": lambda x: x,  # A cast that the model did not ask for.
    "quantise": _quantise,
    "flip": _flip,
}
PREDICATES = frozenset({"equal", "less", "less_equal", "isinf", "isnan"})


def arithmetic_type(dtype: str) -> str:
    """16-bit floats are only stored as such."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def widened(value: Any) -> Any:
    return converted(value, arithmetic_type(str(value.ty)))


def converted(value: Any, dtype: str) -> Any:
    if str(value.ty) == dtype:
        return value
    return tirx.NE(value, tirx.const(0, value.ty)) if dtype == "bool" else tirx.Cast(dtype, value)


def truncation_type(dtype: str) -> str:
    """The integer that a float becomes first, on its way to `dtype`, as on x86."""
    return "int64" if dtype in ("uint32", "int64", "uint64") else "int32"


def evaluate(function: str, operands: Sequence[Any], dtype: str) -> Any:
    if function == "bitcast":
        return tirx.reinterpret(dtype, operands[0])
    value = FUNCTIONS[function](*map(widened, operands))
    is_truncated = "float" in str(value.ty) and "int" in dtype
    return converted(_truncated(value, dtype) if is_truncated else value, dtype)


def _truncated(x: Any, dtype: str) -> Any:
    """NaN and what is out of range give the least integer. To LLVM they would mean anything."""
    wide = truncation_type(dtype)
    limit = tirx.const(-float(np.iinfo(wide).min), x.ty)
    whole = tirx.Select(tirx.LT(tirx.abs(x), limit), tirx.Cast(wide, x), tirx.min_value(wide))
    if dtype != "uint64":
        return whole
    is_high = tirx.And(tirx.LE(limit, x), tirx.LT(x, limit + limit))
    return tirx.Select(is_high, tirx.Cast(dtype, x), tirx.Cast(dtype, whole))
