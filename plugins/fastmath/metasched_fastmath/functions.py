"""float32 functions made of arithmetic alone, so that they vectorise.

The longer coefficients are minimax fits of the relative error. Every comparison is false for NaN
and selects the computed value, which is how NaN gets through.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

RELATIVE_ERROR = 5e-7
"""The bound for every function here, wherever the exact result is a normal number."""

_EXP = (1.0, 0.999999705, 0.499991461, 0.166676401, 0.0418983908, 0.0082902295)
_EXP_RANGE = (-104.0, 89.0)  # Beyond these the result is 0 or infinite.
_LN2_HIGH = 0.693359375  # It has few bits, so that its multiples are exact.
# Adding this leaves a number's nearest integer, plus twice the exponent bias, in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 254
_ROOT_OF_A_HALF = 0x3F3504F3  # As bits.
_ATANH = (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)  # Its series, twice.

_ERF = (
    (1.12837915, 0.190407037, 0.0527488038, 0.00376564286, 0.000284883552, 2.05008606e-06),
    (1.0, 0.502076584, 0.114109352, 0.0149692682, 0.00116254225, 3.80917457e-05),
)
# Of log2(erfc(x)) / x, fitted for the absolute error. The last is negative, so it needs no limit.
_LOG_ERFC = (
    *(-1.62790859, -0.918416396, -0.148481598, 0.0282536365),
    *(-0.00077456874, -0.0014894856, 0.000445523506, -4.53608377e-05),
)
_TANH = (
    (1.0, 0.133797192, 0.00349403599, 2.05835034e-05, 1.33190998e-08),
    (1.0, 0.467130344, 0.0258710787, 0.000328309511, 7.76203144e-07),
)


class _Steps:
    """Names intermediate values, so that one used twice is written and computed once."""

    def __init__(self) -> None:
        self._bound: list[tuple[ir.Var, Any]] = []

    def __call__(self, name: str, value: Any) -> ir.Var:
        self._bound.append((ir.Var(name, value.ty), value))
        return self._bound[-1][0]

    def giving(self, result: Any) -> Any:
        for var, value in reversed(self._bound):
            result = tirx.Let(var, value, result)
        return result


def exp(argument: Any) -> Any:
    """2**n * exp(r), where x = n ln 2 + r."""
    let, (low, high) = _Steps(), map(_number, _EXP_RANGE)
    given = let("given", argument)
    # Results that underflow are slow to compute, so those lanes compute something else.
    x = let("x", tirx.Select(given < low, _number(0), tirx.Select(high < given, high, given)))
    rounded = let("rounded", x * _number(1 / math.log(2)) + _number(_ROUNDER))
    n = let("n", rounded - _number(_ROUNDER))
    coarse = let("coarse", n * _number(-_LN2_HIGH) + x)
    r = let("r", n * _number(_LN2_HIGH - math.log(2)) + coarse)
    # In two halves, the power of two reaches both overflow and the subnormal numbers.
    bits = tirx.reinterpret("uint32", rounded)
    half = bits >> tirx.const(1, "uint32")
    first, second = (
        tirx.reinterpret("float32", part << tirx.const(23, "uint32"))
        for part in (half, bits - half)
    )
    scaled = let("scaled", _polynomial(_EXP, r) * first)
    return let.giving(tirx.Select(given < low, _number(0), scaled * second))


def log(argument: Any) -> Any:
    let = _Steps()
    x = let("x", argument)
    return let.giving(_at_the_ends(x, _ordinary_log(x, let)))


def log1p(argument: Any) -> Any:
    """What the sum with 1 rounds away is added again, times the logarithm's slope."""
    let, one = _Steps(), _number(1)
    x = let("x", argument)
    total = let("total", x + one)
    value = _ordinary_log(total, let) + (x - let("kept", total - one)) / total
    return let.giving(tirx.Select(tirx.EQ(total, one), x, _at_the_ends(total, value)))


def _ordinary_log(x: Any, let: _Steps) -> Any:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2**n * m, and m is near 1."""
    is_subnormal = x < _number(2.0**-126)
    normal = tirx.Select(is_subnormal, x * _number(2.0**23), x)
    bits = let("bits", tirx.reinterpret("int32", normal))
    power = let("power", (bits - _ROOT_OF_A_HALF) >> 23)
    m = let("m", tirx.reinterpret("float32", bits - (power << 23)))
    n = let("n", power.astype("float32") - tirx.Select(is_subnormal, _number(23), _number(0)))
    ratio = let("ratio", let("less", m - _number(1)) / let("more", m + _number(1)))
    square = let("square", ratio * ratio)
    fine = let("fine", ratio * _polynomial(_ATANH, square) + n * _number(math.log(2) - _LN2_HIGH))
    return n * _number(_LN2_HIGH) + fine


def _at_the_ends(x: Any, logarithm: Any) -> Any:
    """Its value for a positive number. At infinity and NaN it is that very `x`."""
    below = tirx.Select(x < _number(0), _number(math.nan), x)
    other = tirx.Select(tirx.EQ(x, _number(0)), _number(-math.inf), below)
    return tirx.Select(tirx.And(_number(0) < x, x < _number(math.inf)), logarithm, other)


def erf(argument: Any) -> Any:
    return _saturating(argument, *_ERF, limit=3.92)


def one_plus_erf(argument: Any) -> Any:
    """Within the bound as an absolute error, as the sum is. It needs a quick exp2, as a GPU has."""
    let = _Steps()
    size = let("size", tirx.abs(x := let("x", argument)))
    tail = let("tail", tirx.exp2(size * _polynomial(_LOG_ERFC, size)))
    return let.giving(tirx.Select(x < _number(0), tail, _number(2) - tail))


def tanh(argument: Any) -> Any:
    return _saturating(argument, *_TANH, limit=9.02)


def sigmoid(argument: Any) -> Any:
    return _number(1) / (_number(1) + exp(-argument))


def divide(dividend: Any, divisor: Any) -> Any:
    """By way of the reciprocal, for a divisor that a whole loop shares."""
    let = _Steps()
    d = let("divisor", divisor)
    # The reciprocal of a very small or very large number would leave the normal range.
    large = tirx.Select(_number(2.0**100) < tirx.abs(d), _number(2.0**-32), _number(1))
    scale = let("scale", tirx.Select(tirx.abs(d) < _number(2.0**-100), _number(2.0**32), large))
    reciprocal = let("reciprocal", _number(1) / (d * scale))
    return let.giving(let("quotient", dividend * reciprocal) * scale)


def _saturating(
    argument: Any, numerator: Sequence[float], denominator: Sequence[float], limit: float
) -> Any:
    """An odd function, x P(x²) / Q(x²), that is exactly 1 from `limit` on and never more."""
    let, one = _Steps(), _number(1)
    x = let("x", argument)
    square = let("square", x * x)
    ratio = let("ratio", x * _polynomial(numerator, square) / _polynomial(denominator, square))
    capped = let("capped", tirx.Select(tirx.Or(_number(limit) < x, one < ratio), one, ratio))
    is_low = tirx.Or(x < _number(-limit), ratio < _number(-1))
    return let.giving(tirx.Select(is_low, _number(-1), capped))


def _polynomial(coefficients: Sequence[float], x: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + c, map(_number, reversed(coefficients)))


def _number(value: float) -> Any:
    return tirx.const(float(value), "float32")
