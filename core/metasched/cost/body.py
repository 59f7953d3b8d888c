"""The straight-line code inside a nest's innermost real loop, counted in vector instructions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from metasched.cost.nests import Nest
from metasched.cost.streams import Stream

_STRAIGHT = ("vectorized", "unrolled")


@dataclass
class Accesses:
    """The distinct loads of one pass through a body, by how a register is filled."""

    whole: float = 0.0
    broadcast: float = 0.0
    gathered: float = 0.0
    """Counted in elements, since each is a load of its own."""
    unaligned: float = 0.0
    """Those of `whole` that may straddle two cache lines."""
    hoisted: float = 0.0
    """Registers that are filled once, before the loop."""


class Body:
    def __init__(self, nest: Nest, streams: Sequence[Stream], vector_bytes: int) -> None:
        self._levels, self._streams, self._vector_bytes = nest.levels, streams, vector_bytes
        real = [n for n, level in enumerate(nest.levels) if level.extent > 1]
        self.loops = [n for n in real if nest.levels[n].kind not in _STRAIGHT]
        """The positions of the levels that remain loops."""
        inside = [n for n in real if n > max(self.loops, default=-1)]
        self._unrolled = [n for n in inside if nest.levels[n].kind == "unrolled"]
        self.vectorized = [n for n in inside if nest.levels[n].kind == "vectorized"]
        self.lanes, self.copies = self.extent(self.vectorized), self.extent(self._unrolled)
        self.itemsize = streams[0].itemsize if streams else 4
        self.registers = math.ceil(self.lanes * self.itemsize / vector_bytes)
        """How many one vector takes."""
        self.passes = nest.iterations / (self.lanes * self.copies)

    def extent(self, positions: Sequence[int]) -> int:
        return math.prod(self._levels[n].extent for n in positions)

    @cached_property
    def results(self) -> int:
        """The registers that one pass writes. A sum has as many chains."""
        moving = [n for n in self._unrolled if self._streams and self._streams[0].strides[n]]
        return self.extent(moving) * self.registers

    @cached_property
    def summing(self) -> list[int]:
        """The innermost loops that leave the results where they are, in registers."""
        moving = [n for n in self.loops if not self._streams or self._streams[0].changes_in(n)]
        return [n for n in self.loops if n > max(moving, default=-1)]

    def stride(self, stream: Stream) -> int:
        """From lane to lane."""
        return abs(stream.strides[self.vectorized[-1]]) if self.vectorized else 0

    def is_aligned(self, stream: Stream) -> bool:
        steps = [stream.strides[n] for n in (*self.loops, *self._unrolled)]
        unit = min(self.lanes, self._vector_bytes // stream.itemsize)
        return bool(stream.private_from) or not (np.append(stream.offsets, steps) % unit).any()

    @cached_property
    def loads(self) -> Accesses:
        loads = Accesses()
        for stream in self._streams[1:]:
            places = np.unique(stream.offsets)
            for n in self._unrolled:  # The compiler loads once what several copies read.
                steps = stream.strides[n] * np.arange(stream.extents[n])
                places = np.unique(np.add.outer(places, steps))
            stride = self.stride(stream)
            registers = len(places) * (self.registers if stride else 1)
            if self.loops and not stream.changes_in(self.loops[-1]):
                loads.hoisted += registers
            elif stride == 0:
                loads.broadcast += registers
            elif stride == 1:
                loads.whole += registers
                loads.unaligned += registers * (not self.is_aligned(stream))
            else:
                loads.gathered += len(places) * self.lanes
        return loads
