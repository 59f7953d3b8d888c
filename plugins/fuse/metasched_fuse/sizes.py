"""Tile sizes: which there are, and a prior over them from an estimate of their time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from tvm import ir

from metasched.rules import Choice, OpenExtent, Reject, Schedule, divisors

from .spans import Region, Unbounded

Sizes = tuple[int, ...]

NO_TILE = "a tile would need all of an open axis, or more memory than it may have"

_ROUND_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048)
_HOPELESS = 3.0  # Times the best estimate.


class Tilings(ABC):
    """A group's tile sizes on one target. Each is drawn given those before it."""

    _sharpness = 24
    """The prior falls with this power of the estimate."""
    _descents = 1

    def __init__(self, options: Sequence[Sequence[int]]) -> None:
        self._options = options
        self._costs: dict[Sizes, float] = {}
        starts = sorted(dict.fromkeys(self._starts()), key=self.cost)[: self._descents]
        self.default = min(map(self._descend, starts), key=self.cost)

    @property
    def names(self) -> list[str]:
        """Of their sites."""
        return [f"size{position}" for position in range(len(self._options))]

    @property
    def least(self) -> float:
        return self.cost(self.default)

    @property
    def is_possible(self) -> bool:
        return self.least < math.inf

    def drawn(self, sch: Schedule, label: str) -> Sizes:
        sizes: Sizes = ()
        for name in self.names:
            sizes += (sch.sample(f"{label}.{name}", self._choice(sizes)),)
        if self.cost(sizes) == math.inf:
            raise Reject(NO_TILE)
        return sizes

    def _choice(self, drawn: Sizes) -> Choice[int]:
        """For the next axis."""
        position = len(drawn)
        rest = self.default[position + 1 :]
        costs = {n: self.cost((*drawn, n, *rest)) for n in self._options[position]}
        least = min(costs.values())
        weights = {
            size: (least / cost) ** self._sharpness if cost < math.inf else 1.0
            for size, cost in costs.items()
            if cost <= _HOPELESS * least
        }
        return Choice(weights, weights.values())

    def cost(self, sizes: Sizes) -> float:
        if sizes not in self._costs:
            try:
                self._costs[sizes] = self._estimate(sizes)
            except Unbounded:
                self._costs[sizes] = math.inf
        return self._costs[sizes]

    @abstractmethod
    def _estimate(self, sizes: Sizes) -> float: ...

    @abstractmethod
    def _starts(self) -> Iterable[Sizes]: ...

    def _nearest(self, wanted: Sequence[int]) -> Sizes:
        pairs = zip(self._options, wanted, strict=True)
        return tuple(min(options, key=lambda n: abs(n - size)) for options, size in pairs)

    def _descend(self, best: Sizes) -> Sizes:
        """One axis at a time."""
        for _ in range(2):
            for position, options in reversed(list(enumerate(self._options))):
                moves = ((*best[:position], n, *best[position + 1 :]) for n in options)
                best = min(moves, key=self.cost)
        return best


def round_sizes(extent: int, step: int) -> list[int]:
    """Multiples of `step` to cut it into, and all of it."""
    if isinstance(extent, OpenExtent):
        return [n for n in _ROUND_SIZES if n % step == 0 and n < 2 * extent + step]
    even = (max(d for d in divisors(extent) if d <= n) for n in _ROUND_SIZES)
    parts = (-(-extent // (n * step)) * step for n in (2, 3, 4))
    sizes = {n for n in (*_ROUND_SIZES, *even, *parts) if n < extent and n % step == 0}
    return sorted({*sizes, extent})


def points_in(region: Region) -> int:
    return math.prod(span.extent for span in region)


def bytes_in(buffer: ir.Var, region: Region) -> int:
    return points_in(region) * itemsize(buffer)


@functools.lru_cache(maxsize=1024)
def itemsize(buffer: ir.Var) -> int:
    return max(1, int(buffer.dtype.bits) // 8)
