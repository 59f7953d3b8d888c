"""Functions that no kernel has, in terms of those that they do."""

import functools
import math

import torch

from .table import Tensor, defines

_FAR_TAIL = 3
_FRACTION_TERMS = 12


def _floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _logarithm(base: int, x: Tensor) -> Tensor:
    """A power of the base gives a whole number."""
    result = x.double().log() / math.log(base)
    if x.dtype != torch.float64:
        return result.to(_floating(x).dtype)
    return torch.where(base ** result.round() == x, result.round(), result)


defines("log2 prims.log2")(functools.partial(_logarithm, 2))
defines("log10 prims.log10")(functools.partial(_logarithm, 10))


@defines("erfc prims.erfc")
def erfc(x: Tensor) -> Tensor:
    at = x.double()
    far = _scaled_tail(at) * (-at * at).exp()
    return torch.where(at > _FAR_TAIL, far, 1 - at.erf()).to(_floating(x).dtype)


@defines("special_erfcx prims.erfcx")
def scaled_erfc(x: Tensor) -> Tensor:
    at = x.double()
    near = (1 - at.erf()) * (at * at).exp()
    return torch.where(at > _FAR_TAIL, _scaled_tail(at), near).to(_floating(x).dtype)


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x^2) erfc(x) for a large x, by the even part of Laplace's continued fraction."""
    small, fraction = 0.5 / (x * x), 1
    for n in range(_FRACTION_TERMS, 0, -1):
        fraction = 1 + (4 * n - 3) * small - (2 * n - 1) * 2 * n * small * small / fraction
    return 1 / (math.sqrt(math.pi) * x * fraction)


@defines("angle")
def angle(x: Tensor) -> Tensor:
    x = _floating(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@defines("atan2 prims.atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    dtype = torch.result_type(_floating(y), _floating(x))
    y, x = (_wide(each.to(dtype)) for each in (y, x))
    up = torch.where(y.signbit(), -1, 1).to(y.dtype)
    is_left = x.signbit()
    # 0/0 and inf/inf have an angle too.
    diagonal = torch.where(y == 0, 0, torch.where(is_left, -up, up))
    turn = torch.where(y.abs() == x.abs(), diagonal, y / x).atan()
    return torch.where(is_left, turn + up * math.pi, turn).to(dtype)


@defines("round.decimals")
def round_to(x: Tensor, *, decimals: int) -> Tensor:
    at, power = _wide(x), 10.0 ** abs(decimals)
    rounded = (at / power).round() * power if decimals < 0 else (at * power).round() / power
    return rounded.to(x.dtype)


@defines("hypot prims.hypot")
def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Scaled by the larger, so that no square overflows."""
    dtype, a, b = torch.result_type(a, b), _wide(a).abs(), _wide(b).abs()
    high, low = torch.maximum(a, b), torch.minimum(a, b)
    length = torch.where(high == 0, 0, high * (1 + (low / high) ** 2).sqrt())
    return torch.where(a.isinf() | b.isinf(), math.inf, length).to(dtype)


@defines("fmax prims.fmax")
def greater_number(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a >= b), a, b)


@defines("fmin prims.fmin")
def lesser_number(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a <= b), a, b)
