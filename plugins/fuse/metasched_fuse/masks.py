"""Where a mask that follows from the indices leaves a reduction nothing to add."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from metasched.rules import is_call

from .groups import is_float_sum
from .stages import Affine, Stage, added, affine

Opening = Callable[[Any], Any]
"""From a load of an elementwise stage to its formula. It leaves all else as it is."""


def unmasked(fold: Stage, opened: Opening) -> tuple[Affine, ...]:
    """Forms of its axes. Where one is negative, a sum's term is 0, and a maximum's is -inf."""
    if not is_float_sum(fold) and fold.combine is not tirx.Max:
        return ()
    return tuple(_unless(0 if is_float_sum(fold) else -math.inf, fold.value, opened))


def _unless(idle: float, value: Any, opened: Opening) -> list[Affine]:
    """Forms that are all at least 0, unless `value` is `idle`. Other operands count as finite."""
    while (formula := opened(value)) is not value:
        value = formula
    if isinstance(value, tirx.Select):
        for holds, kept, other in (
            (True, value.true_value, value.false_value),
            (False, value.false_value, value.true_value),
        ):
            if isinstance(other, tirx.FloatImm) and other.value == idle:
                return [*_conditions(opened(value.condition), holds), *_unless(idle, kept, opened)]
    if is_call(value, "exp") and idle == 0:
        return _unless(-math.inf, value.args[0], opened)
    if isinstance(value, tirx.Mul if idle == 0 else tirx.Add):
        return [*_unless(idle, value.a, opened), *_unless(idle, value.b, opened)]
    if isinstance(value, tirx.Div if idle == 0 else tirx.Sub):
        return _unless(idle, value.a, opened)
    if isinstance(value, tirx.Add | tirx.Sub) and idle == 0:
        others = _unless(idle, value.b, opened)
        return [form for form in _unless(idle, value.a, opened) if form in others]
    return []


def _conditions(test: Any, holds: bool) -> Iterator[Affine]:
    """Forms that are all at least 0 wherever the test has the value `holds`."""
    if isinstance(test, tirx.Not):
        yield from _conditions(test.a, not holds)
    elif isinstance(test, tirx.And if holds else tirx.Or):
        yield from (*_conditions(test.a, holds), *_conditions(test.b, holds))
    elif isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
        low, high = affine(test.a), affine(test.b)
        if isinstance(test, tirx.GT | tirx.GE) == holds:
            low, high = high, low
        if low is not None and high is not None:
            is_strict = isinstance(test, tirx.LT | tirx.GT) == holds
            yield added(added(high, low, -1), {None: -is_strict})


def is_minus_infinity(value: Any) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value == -math.inf
