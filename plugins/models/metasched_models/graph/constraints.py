"""What a model demands of its open dimensions, as its operators make their demands.

A demand may pin a dimension to the others, or bound it. That makes shapes simpler, so the model is
then imported again. Any other demand becomes a requirement, which each call has to meet.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from metasched.sizes import (
    Extent,
    Requirement,
    Size,
    Undecided,
    as_tree,
    bounds,
    from_tree,
    names_in,
    value_of,
)

from .nodes import Unsupported

_LARGEST_LEARNT_BOUND = 1 << 17
_LARGEST_STEP = 1 << 14
_ON_ARRAYS: Mapping[str, Any] = {
    "+": np.add,
    "*": np.multiply,
    "//": lambda a, b: np.floor(a / np.where(b == 0, np.inf, b)),
    "min": np.minimum,
    "max": np.maximum,
}


class Constraints:
    """What is known of a model's open dimensions. Of two that are equal, the earlier name stays."""

    def __init__(self, names: Sequence[str]) -> None:
        self._limits: dict[str, tuple[int, float]] = dict.fromkeys(names, (0, math.inf))
        self._pinned: dict[str, Extent] = {}
        self._bounding: dict[tuple[str, str], Requirement] = {}
        self._others: dict[Size, str] = {}
        self.has_learnt = False
        """Whether shapes would come out simpler, if the model were imported again."""

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """For one import of the model."""
        self.has_learnt, self._others = False, {}
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        """The bounds come first, since the forms of the others rely on them."""
        limits = (x for (name, _), x in self._bounding.items() if name not in self._pinned)
        return (*limits, *(Requirement(*pair) for pair in self._others.items()))

    def opened(self, name: str) -> Extent:
        """A dimension that is not an input's, and may be new."""
        self._limits.setdefault(name, (0, math.inf))
        return self.dimension(name)

    def dimension(self, name: str) -> Extent:
        if name in self._pinned:
            return self.resolved(self._pinned[name])
        return Size.named(name, *self._limits[name])

    def resolved(self, extent: Extent) -> Extent:
        """In the dimensions that are still open."""
        simplest: Extent = from_tree(as_tree(extent), self.dimension)
        return simplest

    def require(self, size: Size, reason: str) -> None:
        margin = self.resolved(size)
        low, high = bounds(margin)
        if low >= 0:
            return
        if high < 0 or not isinstance(margin, Size):
            raise Undecided(size)
        if margin not in self._others:
            self._others[margin] = f"{_user.get()} needs {reason}"
            if len(margin.names) == 1:
                self._tighten(margin)

    def require_equal(self, gap: Size, reason: str) -> None:
        """That `gap` is 0."""
        known = self.resolved(gap)
        if isinstance(known, Size) and len(known.names) > 1:
            solutions = {name: self._solved(known, name) for name in reversed(self._limits)}
            found = [(name, x) for name, x in solutions.items() if x is not None]
            if found:  # A mask's length is the past's plus the input's, and not the reverse.
                return self._pin(*min(found, key=lambda pair: bounds(pair[1])[0] < 0))
        for side in (gap, -gap):
            assert isinstance(side, Size)
            self.require(side, reason)
        return None

    def _solved(self, gap: Size, name: str) -> "Extent | None":
        if name not in gap.names:
            return None
        rest = from_tree(as_tree(gap), lambda x: 0 if x == name else self.dimension(x))
        scale = (gap - rest) // self.dimension(name)
        if isinstance(scale, Size) or not scale or rest % scale != 0:
            return None
        return -rest // scale if gap == rest + scale * self.dimension(name) else None

    def _tighten(self, margin: Size) -> None:
        (name,) = margin.names
        (low, high), user = self._limits[name], _user.get()
        least, most = _valid_range(margin, low, high)
        if most < max(least, 1):
            raise Undecided(margin)
        plain = Size.named(name)
        for side, is_new, limit, size in (
            ("least", least > low, least, plain - least),
            ("most", most < high, most, int(min(most, 2**62)) - plain),
        ):
            if is_new and isinstance(size, Size):
                reason = f"{user} needs {plain} to be at {side} {limit}"
                self._bounding[name, side], self.has_learnt = Requirement(size, reason), True
        self._limits[name] = least, most
        if least == most:
            self._pin(name, least)

    def _pin(self, name: str, extent: Extent) -> None:
        self._pinned[name], self.has_learnt = extent, True


_collector: ContextVar[Constraints] = ContextVar("collector")
_user = ContextVar("user", default="the model")


@contextlib.contextmanager
def demanded_by(user: str) -> Iterator[None]:
    """Names the node, in the reasons for the requirements."""
    token = _user.set(user)
    try:
        yield
    finally:
        _user.reset(token)


def require_at_most(small: Extent, large: Extent) -> None:
    margin = large - small
    if not isinstance(margin, Size):
        if margin < 0:
            raise Unsupported(f"it needs {small} to be at most {large}")
    elif bounds(margin)[0] < 0:
        at_most, at_least = f"{small} to be at most {large}", f"{large} to be at least {small}"
        _collector.get().require(margin, at_most if isinstance(small, Size) else at_least)


def can_equal(a: Extent, b: Extent) -> bool:
    """If so, that is required from now on."""
    gap = a - b
    if isinstance(gap, Size):
        _collector.get().require_equal(gap, f"{a} to equal {b}")
    elif gap and isinstance(a, Size):  # They may still broadcast, at a size of 1.
        raise Undecided(a)
    return isinstance(gap, Size) or not gap


def require_equal(a: Extent, b: Extent) -> None:
    if not can_equal(a, b):
        raise Unsupported(f"it needs {a} to equal {b}")


def is_at_most_one(extent: Extent) -> bool:
    """For an open extent, such as that of `x[:1]`. A fixed one has to be 1."""
    if not isinstance(extent, Size):
        return extent == 1
    return bounds(_collector.get().resolved(extent))[1] <= 1


def nearest_valid(wanted: Mapping[str, int], margins: Sequence[Extent]) -> dict[str, int] | None:
    """Sizes at which no margin is negative. Each step moves the one dimension that helps most."""
    sizes = dict(wanted)
    while failing := [x for x in margins if value_of(x, sizes) < 0]:
        moves = []
        for name in names_in(*failing):
            most = wanted[name] + _LARGEST_STEP
            values = np.arange(min(wanted[name], 1), most + 1)
            failures: Any = sum(_evaluated(x, sizes | {name: values}) < 0 for x in margins)
            best = np.lexsort((np.abs(values - wanted[name]), failures))[0]
            moves.append(
                (failures[best], abs(values[best] - wanted[name]), name, int(values[best]))
            )
        if not moves or min(moves)[0] >= len(failing):
            return None
        *_, name, value = min(moves)
        sizes[name] = value
    return sizes


def _evaluated(size: Extent, values: Mapping[str, Any]) -> Any:
    """For whole arrays of values at once."""
    return from_tree(as_tree(size), lambda name: np.asarray(values[name], "f8"), _ON_ARRAYS)


@functools.lru_cache(maxsize=256)
def _valid_range(margin: Size, low: int, high: float) -> tuple[int, float]:
    """The first and the last value of its one dimension at which it is not negative."""
    values = np.arange(low, min(high, low + 2 * _LARGEST_LEARNT_BOUND) + 1).astype("int64")
    valid = values[_evaluated(margin, {margin.names[0]: values}) >= 0]
    if not valid.size:
        return low, -1
    is_bounded = valid[-1] <= _LARGEST_LEARNT_BOUND or values[-1] == high
    return int(valid[0]), int(valid[-1]) if is_bounded else high
