"""Where a mask that follows from the indices leaves a reduction nothing to add."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import tvm_ffi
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
                forms = _conditions(opened(value.condition), holds)
                return [*(x for x in forms if x is not None), *_unless(idle, kept, opened)]
    if isinstance(value, tirx.Cast) and "float" in str(value.value.ty):
        return _unless(idle, value.value, opened)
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


@functools.lru_cache(maxsize=256)
def without_masks(stage: Stage) -> tuple[Any, list[Affine]]:
    """A simpler formula, which is the stage's wherever all these forms are at least 0."""
    needed: list[Affine] = []

    def kept(choice: tirx.Select) -> Any:
        sides = choice.true_value, choice.false_value
        holds = not isinstance(sides[0], tirx.FloatImm) or is_minus_infinity(sides[1])
        forms = list(_conditions(choice.condition, holds))
        known = [form for form in forms if form is not None]
        if len(known) < len(forms):
            return choice
        needed.extend(known)
        return sides[not holds]

    return tvm_ffi.structural_map(stage.value, (tirx.Select, kept)), needed


def _conditions(test: Any, holds: bool) -> Iterator[Affine | None]:
    """Forms that are all at least 0 just where the test has the value `holds`. None is unknown."""
    if isinstance(test, tirx.Not):
        yield from _conditions(test.a, not holds)
    elif isinstance(test, tirx.And if holds else tirx.Or):
        yield from (*_conditions(test.a, holds), *_conditions(test.b, holds))
    elif isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
        low, high = affine(test.a), affine(test.b)
        if isinstance(test, tirx.GT | tirx.GE) == holds:
            low, high = high, low
        is_strict = isinstance(test, tirx.LT | tirx.GT) == holds
        yield (
            None if low is None or high is None else added(added(high, low, -1), {None: -is_strict})
        )
    else:
        yield None


def is_minus_infinity(value: Any) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value == -math.inf
