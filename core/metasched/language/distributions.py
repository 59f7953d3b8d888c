"""The distributions that sample sites draw from.

The search knows a site only through this interface, so any rule is searchable as it stands.
"""

import functools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

Value = bool | int | float | str | tuple[int, ...]
"""What a sample site can draw."""
V = TypeVar("V", bound=Value)


class Distribution(ABC, Generic[V]):
    """A finite set of values with a prior, a default, and a notion of nearness."""

    support: Sequence[V]
    default: V
    fallbacks: Sequence[V] = ()
    """What an export tries, in order, if the default's program fails its check."""

    @abstractmethod
    def weight(self, value: V) -> float:
        """The prior for `value`, in any unit."""

    def neighbours(self, value: V) -> list[V]:
        """The values one step from `value`."""
        return [other for other in self.support if other != value]

    def draw(self, rng: random.Random, among: Sequence[V], *, uniform: bool = False) -> V:
        """One of `among`, by the prior."""
        weights = [] if uniform else [self.weight(value) for value in among]
        return rng.choices(among, weights if any(weights) else None)[0]

    def distance(self, value: Value, other: Value) -> float:
        """Between sizes, roughly the doublings from one to the other. Either may be illegal."""
        if isinstance(value, tuple) and isinstance(other, tuple) and len(value) == len(other):
            return sum(map(_doublings, value, other))
        if isinstance(value, int | float) and isinstance(other, int | float):
            return _doublings(value, other)
        return float(value != other)

    def nearest(self, value: Value) -> list[V]:
        """The legal values that are most like `value`."""
        distances = [self.distance(value, other) for other in self.support]
        least = min(distances) + 1e-9
        return [other for other, far in zip(self.support, distances, strict=True) if far <= least]

    def moves(self, value: V, *, uniform: bool = False) -> dict[V, float]:
        """The neighbours of `value`, weighted by the prior or, with `uniform`, by nearness."""
        return {
            other: 4 ** -self.distance(value, other) if uniform else self.weight(other)
            for other in self.neighbours(value)
        }


class Choice(Distribution[V]):
    """One of a list of values. The default is the likeliest, and of equals the first."""

    def __init__(
        self,
        values: Iterable[V],
        weights: Iterable[float] | None = None,
        *,
        default: V | None = None,
        fallbacks: Sequence[V] = (),
    ) -> None:
        self.support, self.fallbacks = list(values), fallbacks
        if not self.support:
            raise ValueError("a choice needs at least one value")
        prior = [1.0] * len(self.support) if weights is None else weights
        self._weights = dict(zip(self.support, prior, strict=True))
        self.default = max(self.support, key=self.weight) if default is None else default
        if self.default not in self._weights:
            raise ValueError(f"the default {default!r} is not among {self.support}")

    def weight(self, value: V) -> float:
        return self._weights[value]


class Tiling(Distribution[tuple[int, ...]]):
    """A way to write `extent` as a product of `len(default)` factors, outermost first.

    The prior falls off with distance from the default: by a factor of e for every `spread`
    doublings moved from one level to another.
    """

    def __init__(self, extent: int, default: Sequence[int], *, spread: float = 1.0) -> None:
        if math.prod(default) != extent:
            raise ValueError(f"the default {default} does not multiply to {extent}")
        self.support = factorisations(extent, len(default))
        self.default = tuple(default)
        self._spread = spread

    def weight(self, value: tuple[int, ...]) -> float:
        moved = sum(abs(math.log2(a / b)) for a, b in zip(value, self.default, strict=True)) / 2
        return math.exp(-moved / self._spread)

    def distance(self, value: Value, other: Value) -> float:
        """The outermost factor counts half: it is the inner ones that fit a cache."""
        outermost = [side[:1] if isinstance(side, tuple) else side for side in (value, other)]
        return super().distance(value, other) - super().distance(*outermost) / 2

    def neighbours(self, value: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Those reached by moving a factor from one level to another."""
        found = []
        for source, size in enumerate(value):
            for factor in divisors(size)[1:]:
                for destination in set(range(len(value))) - {source}:
                    moved = list(value)
                    moved[source] //= factor
                    moved[destination] *= factor
                    found.append(tuple(moved))
        return found


def _doublings(size: float, other: float) -> float:
    return abs(math.asinh(size) - math.asinh(other)) / math.log(2)  # A logarithm that takes zero.


@functools.cache
def divisors(n: int) -> tuple[int, ...]:
    """The divisors of `n`, smallest first."""
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return tuple(sorted({*small, *(n // d for d in small)}))


@functools.lru_cache(maxsize=1024)
def factorisations(n: int, parts: int) -> tuple[tuple[int, ...], ...]:
    """Every ordered way to write `n` as a product of `parts` factors."""
    if parts == 1:
        return ((n,),)
    return tuple((d, *rest) for d in divisors(n) for rest in factorisations(n // d, parts - 1))
