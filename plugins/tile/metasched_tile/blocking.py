"""Default cache blocks: how many register tiles go inside a thread's innermost block."""

import math
from dataclasses import dataclass
from typing import Literal

from metasched.rules import Access, BlockInfo, CpuTarget, divisors

Sharing = Literal["columns", "rows"]
"""Which the threads divide among themselves first."""

PANEL_SHARE = 0.45  # Of the L2 cache, for the operand that runs along the vectors.
_STRIP_SHARE = 0.25  # For the others.
_BALANCED = 0.95


@dataclass(frozen=True)
class Blocking:
    info: BlockInfo
    target: CpuTarget
    vector_axis: int
    register_tile: tuple[int, ...]
    has_constant_panels: bool

    @property
    def counts(self) -> list[int]:
        """The number of register tiles along each axis. An open one may always have more."""
        pairs = zip(self.info.axes, self.register_tile, strict=True)
        return [max(1 + axis.is_open, math.ceil(axis.extent / size)) for axis, size in pairs]

    def preferred_sharing(self) -> Sharing:
        """Divide the larger operand, since each thread reads the whole of the other."""
        counts = self.counts
        is_wide = self._bytes(self._panels, counts) * 1.5 > self._bytes(self._strips, counts)
        is_wide = is_wide and bool(self._strips or self._is_one_row)
        return "columns" if is_wide and counts[self.vector_axis] > 1 else "rows"

    def inner_counts(self, sharing: Sharing) -> list[int]:
        """For each axis, the share of `counts` that stays inside. The rest goes outermost."""
        info, counts, columns = self.info, self.counts, self.vector_axis
        others = [axis for axis in info.spatial_axes if axis != columns]
        rows = [axis for axis in others if any(axis not in read.axes for read in info.reads)]
        # Nothing is shared along a batch axis, so those that lead go outermost as they are.
        first_row = min((axis for axis in rows if info.axes[axis].extent > 1), default=len(counts))
        inner = [1 if axis in others and axis < first_row else n for axis, n in enumerate(counts)]

        def fixed(*axes: int) -> list[int]:
            return [axis for axis in axes if not info.axes[axis].is_open]

        if math.prod(counts[axis] for axis in rows) > 1:  # Else nothing is used twice.
            one_row, axes = dict.fromkeys(others, 1), fixed(columns, *self._summed)
            self._shrink(inner, axes, self._panels, one_row, PANEL_SHARE)
            # Narrow panels that are packed as they are needed can be fetched one ahead.
            is_near = self._bytes(self._strips, inner) <= PANEL_SHARE * self.target.l2_bytes
            if sharing == "columns" and is_near and fixed(columns) and not self.has_constant_panels:
                inner[columns] = 1
        if sharing == "rows":
            self._shrink(inner, fixed(*rows), self._strips or self._panels, {}, _STRIP_SHARE)
        shared = [columns, *rows] if sharing == "columns" else [*rows, columns]
        open_axes = [axis for axis in shared if info.axes[axis].is_open]
        # Open axes cannot be cut in parts. They go outermost if the others leave threads idle.
        is_by_open_rows = sharing == "rows" and fixed(*rows) != rows
        self._feed_threads(inner, fixed(*(rows if is_by_open_rows else shared)))
        if open_axes and self._balance(inner) < _BALANCED:
            inner = [1 if axis in open_axes else n for axis, n in enumerate(inner)]
        return inner

    @property
    def _summed(self) -> list[int]:
        """As they lie in the panels' operand, so that a block of it is a few long runs."""
        reads = self._panels[:1]
        return sorted(self.info.reduction_axes, key=lambda a: [-x.stride(a) for x in reads])

    @property
    def _is_one_row(self) -> bool:
        return all(self.counts[a] == 1 for a in self.info.spatial_axes if a != self.vector_axis)

    @property
    def _panels(self) -> list[Access]:
        return [read for read in self.info.reads if read.stride(self.vector_axis)]

    @property
    def _strips(self) -> list[Access]:
        return [read for read in self.info.reads if not read.stride(self.vector_axis)]

    def _bytes(self, reads: list[Access], counts: list[int]) -> int:
        tile = {axis: n * self.register_tile[axis] for axis, n in enumerate(counts)}
        return sum(read.footprint(tile) for read in reads)

    def _shrink(
        self,
        inner: list[int],
        axes: list[int],
        reads: list[Access],
        fixed: dict[int, int],
        share: float,
    ) -> None:
        """Cut `axes` down, each in turn, until `reads` fit their share of the L2 cache."""
        for axis in axes:
            for size in reversed(divisors(inner[axis])):
                inner[axis] = size
                counts = [fixed.get(other, n) for other, n in enumerate(inner)]
                if self._bytes(reads, counts) <= share * self.target.l2_bytes:
                    return

    def _feed_threads(self, inner: list[int], axes: list[int]) -> None:
        """Move tiles outwards until they divide as evenly as they can among the threads."""

        def cuts(sizes: list[int], axis: int) -> list[list[int]]:
            return [[*sizes[:axis], n, *sizes[axis + 1 :]] for n in divisors(sizes[axis])[::-1]]

        # Of equals the first is taken: one axis alone, or else each on top of those before it.
        options = [cut for axis in axes for cut in cuts(inner, axis)]
        stacked = inner
        for axis in axes:
            options += cuts(stacked, axis)
            stacked = options[-1]
        inner[:] = max(options, key=self._balance, default=inner)

    def _balance(self, inner: list[int]) -> float:
        """The share of the threads' time that goes into work, if each open axis has one tile."""
        counts, threads, axes = self.counts, self.target.threads, self.info.axes
        tasks = math.prod(
            counts[a] // inner[a] for a in self.info.spatial_axes if not axes[a].is_open
        )
        return min(_BALANCED, tasks / (math.ceil(tasks / threads) * threads))
