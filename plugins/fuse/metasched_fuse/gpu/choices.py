"""The sizes of tile and of team that a kernel may have, and where to start looking."""

import functools
import itertools
import math
from collections.abc import Iterator

from metasched.rules import GpuTarget, MatrixUnit, OpenExtent

from ..cuts import Cut
from ..frames import frames
from ..sizes import Sizes, Tilings, round_sizes
from ..streaming import Stream
from .costs import fused_cycles
from .layout import Layout, rows_of
from .parts import can_be_parted
from .teams import UNIT_LANES, WARP, Team

_TEAM = ("down", "lanes", "depth", "parts")
_POWERS = [1 << n for n in range(10)]
_MOST_THREADS, _MOST_PARTS = 512, 64
_LONGEST, _LONGEST_ROW, _LONGEST_ASIDE = 1024, 16384, 4

# The rows, the columns and the chunk of a tile, and the threads down and across it.
_STARTS = [
    (1, 1, 1, 1, 1), (8, 2, 4, 1, 1), (128, 4, 16, 128, 1), (8, 16, 16, 8, 16),
    (16, 128, 32, 4, 32), (4, 2048, 128, 4, 32), (1, _LONGEST_ROW, 512, 1, 256),
    (64, 64, 16, 16, 16), (64, 64, 64, 16, 16), (128, 128, 64, 16, 16),
]  # fmt: skip
_UNIT_STARTS = [
    (16, 64, 32, 8, 4),
    (64, 16, 128, 32, 4),
    (64, 64, 64, 32, 4),
    (64, 256, 32, 32, 4),
    (128, 128, 64, 64, 4),
]


class GpuTilings(Tilings):
    """A size for each cut, one for any chunks, and then the fields of the `Team`."""

    _sharpness = 8
    _descents = 3

    def __init__(self, stream: Stream, target: GpuTarget, unit: MatrixUnit | None) -> None:
        self._stream, self._target, self._unit = stream, target, unit
        self._rows = rows_of(stream)
        self._columns = next((cut for cut in stream.cuts[::-1] if cut.extent > 1), None)
        options = list(map(self._sizes_of, stream.cuts))
        if stream.time is not None:
            options.append([1])
        elif stream.length:
            options.append(_sizes(stream.length, unit.SIDE if unit else 1, _LONGEST))
        depths = [1, 2, 3, 4] if stream.length and target.fetches_ahead else [1]
        if unit:
            down = [n * WARP // UNIT_LANES for n in (1, 2, 4, 8) if n % unit.warps == 0]
            options += [down, [UNIT_LANES], depths]
        else:
            options += [_POWERS, _POWERS, [0, *depths]]
        most = _MOST_PARTS if can_be_parted(stream) else 1
        super().__init__([*options, [parts for parts in _POWERS if parts <= most]])

    @property
    def names(self) -> list[str]:
        return [*super().names[: -len(_TEAM)], *_TEAM]

    def layout(self, sizes: Sizes) -> Layout:
        *tile, down, lanes, depth, parts = sizes
        team = Team(down, lanes, depth, parts, self._unit)
        return Layout(frames(self._stream, tuple(tile)), team)

    def _sizes_of(self, cut: Cut) -> list[int]:
        if cut is not self._rows and cut is not self._columns:
            return _sizes(cut.extent, 1, _LONGEST_ASIDE)
        longest = _LONGEST if cut is self._rows else _LONGEST_ROW
        return _sizes(cut.extent, self._unit.SIDE if self._unit else 1, longest)

    def _starts(self) -> Iterator[Sizes]:
        starts = itertools.product(_UNIT_STARTS if self._unit else _STARTS, (0, 3), (1, 16))
        for (rows, columns, chunk, *threads), depth, parts in starts:
            sides = {self._columns: columns, self._rows: rows}
            tile = [sides.get(cut, 1) for cut in self._stream.cuts]
            tile += [chunk] * bool(self._stream.length)
            yield self._nearest([*tile, *threads, depth, parts])

    def _estimate(self, sizes: Sizes) -> float:
        *_, down, lanes, _, _ = sizes
        if down * lanes != 1 and not WARP <= down * lanes <= _MOST_THREADS:
            return math.inf
        return fused_cycles(self.layout(sizes), self._target)


gpu_tilings = functools.lru_cache(maxsize=64)(GpuTilings)


def _sizes(extent: int, step: int, longest: int) -> list[int]:
    """Powers of two, which the threads divide, and the sizes that divide the axis."""
    is_open = isinstance(extent, OpenExtent)
    sizes = (n for n in round_sizes(extent, step) if n <= longest)
    return [n for n in sizes if n.bit_count() == 1 or not (is_open or extent % n)] or [step]
