"""The functions that `Map` applies, as TVM expressions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import tirx

_LIBRARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isinf isnan log log1p "
    "nearbyint sigmoid sin sinh sqrt tan tanh"
)


def _divide(a: Any, b: Any) -> Any:
    return a / b if "float" in str(a.ty) else tirx.truncdiv(a, _nonzero(b))


def _remainder(a: Any, b: Any) -> Any:
    if "float" not in str(a.ty):
        return tirx.truncmod(a, _nonzero(b))
    return tirx.call_pure_extern(a.ty, "fmodf" if str(a.ty) == "float32" else "fmod", a, b)


def _equal(a: Any, b: Any) -> Any:
    if str(a.ty) == "bool":  # TVM would compare them as floats.
        return tirx.Select(a, b, tirx.Not(b))
    return tirx.EQ(a, b)


def _nonzero(divisor: Any) -> Any:
    """Dividing an integer by zero would end the process."""
    if isinstance(divisor, tirx.IntImm) and divisor.value:
        return divisor
    zero, one = (tirx.const(n, divisor.ty) for n in (0, 1))
    return tirx.Select(tirx.EQ(divisor, zero), one, divisor)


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
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "remainder": _remainder,
    "mod": lambda a, b: tirx.floormod(a, _nonzero(b)),
    "pow": tirx.power,
    "max": tirx.Max,
    "min": tirx.Min,
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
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


def evaluate(function: str, operands: Sequence[Any], dtype: str) -> Any:
    return converted(FUNCTIONS[function](*map(widened, operands)), dtype)
