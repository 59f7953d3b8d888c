"""Cutting the range of open sizes into a few sub-ranges, each of which gets its own kernels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from metasched.ir.open_sizes import Sizes
from metasched_runtime.sizes import Extent, Size, value_of

Ranges = Mapping[str, tuple[int, int]]
"""For open dimensions, by name: the least and the greatest size to be fast on."""

DEFAULT_RANGE = (1, 512)
"""For an open dimension that has no range, and of which nothing more is known."""

_MOST_ROWS = (1, 16, 128, math.inf)
"""One row only streams its weights. A few fill one or two register tiles. Many fill the caches."""
_STEPS = 256


@dataclass(frozen=True)
class SubRange:
    """The calls that one set of kernels serves."""

    serves: Size | None
    """A call takes the first sub-range for which this is 0 or more. The last takes the rest."""
    path: tuple[Sizes, ...]
    """Sizes within it, from the least work to the most, in steps of equal ratio."""

    def at(self, share: float) -> Sizes:
        """The sizes that far along `path`, but not round ones, which flatter some tiles."""
        position = round(share * (len(self.path) - 1))
        nearby = self.path[position:] + self.path[position::-1]
        return next((s for s in nearby if _is_awkward(max(s.values()))), self.path[position])


def sub_ranges(rows: Extent, ranges: Ranges) -> list[SubRange]:
    """`rows` measures a call's work: it is the number of rows in its heaviest matrix product."""
    widest = max(high - low for low, high in ranges.values())

    def grown(low: int, high: int, share: float) -> int:
        # The widest dimension leads, as a request's length does before its batch.
        low, share = max(low, min(1, high)), share if high - low == widest else share**2
        return round(low * (high / low) ** share) if high else 0

    groups: dict[float, list[Sizes]] = {}
    for step in range(_STEPS + 1):
        sizes = {name: grown(*ends, step / _STEPS) for name, ends in ranges.items()}
        limit = next(most for most in _MOST_ROWS if value_of(rows, sizes) <= most)
        groups.setdefault(limit, []).append(sizes)
    found = []
    for limit, path in sorted(groups.items()):
        serves = None if limit == max(groups) else int(limit) - rows
        assert not isinstance(serves, int)
        found.append(SubRange(serves, tuple(path)))
    return found


def _is_awkward(size: int) -> bool:
    return size < 8 or all(size % factor for factor in (2, 3, 5, 7))
