"""The threads that share a tile, and how the indices of an axis are dealt to them."""

import math
from dataclasses import dataclass
from typing import Any

from metasched.rules import MatrixUnit

WARP = 32
UNIT_LANES = 4
"""Those that share a row of a matrix unit's sums."""

_TEAMS_OF_ONE = 128
_HELD = 0


@dataclass(frozen=True)
class Deal:
    """An index as digits, the most significant first, after one that counts the rounds.

    Each has a radix, and either the distance between the threads that differ in it, or `_HELD`
    if one thread holds all its values.
    """

    digits: tuple[tuple[int, int], ...]

    @property
    def period(self) -> int:
        return math.prod(radix for radix, _ in self.digits)

    @property
    def run(self) -> int:
        """How many consecutive indices a thread holds."""
        radix, distance = self.digits[-1]
        return radix if distance == _HELD else 1

    def held(self, extent: int) -> int:
        """By each thread. Some may lie past the end."""
        each = math.prod(radix for radix, distance in self.digits if distance == _HELD)
        return -(-extent // self.period) * each

    def index(self, thread: Any, register: Any) -> Any:
        index, weight = 0, 1
        for radix, distance in reversed(self.digits):
            if distance == _HELD:
                index, register = register % radix * weight + index, register // radix
            else:
                index = thread // distance % radix * weight + index
            weight *= radix
        return register * weight + index


@dataclass(frozen=True)
class Team:
    """A tile's rows are dealt `down` it, and `lanes` neighbouring threads share each row."""

    down: int
    lanes: int
    depth: int
    """How many chunks of the inputs are in shared memory at once. With 0, none is copied there."""
    parts: int
    """How many teams share the chunks of one tile."""
    unit: MatrixUnit | None

    @property
    def threads(self) -> int:
        return self.down * self.lanes

    @property
    def block_threads(self) -> int:
        """A block has one team, or many threads that each work alone."""
        return _TEAMS_OF_ONE if self.threads == 1 else self.threads

    @property
    def rows(self) -> Deal:
        if self.unit is None:
            return Deal(((self.down, self.lanes),))
        return Deal(((self.threads // WARP, WARP), (2, _HELD), (WARP // UNIT_LANES, UNIT_LANES)))

    def columns(self, run: int) -> Deal:
        if self.unit is None:
            return Deal(((self.lanes, 1), (run, _HELD)))
        return Deal(((2, _HELD), (UNIT_LANES, 1), (2, _HELD)))
