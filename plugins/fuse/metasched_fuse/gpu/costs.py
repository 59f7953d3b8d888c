"""A rough count of the cycles that a group would take on a GPU.

The rates are an H100's, from its data sheet and from timings of matmuls. None is fitted to
timings of fused kernels.
"""

import functools
import math
from dataclasses import dataclass

from metasched.rules import Axis, GpuTarget, evaluate

from ..frames import Window
from ..groups import Group
from ..sizes import bytes_in, itemsize, points_in
from ..spans import shape_of
from ..stages import Read, Stage
from .layout import VECTOR_BYTES, Layout, alignment, narrow_factors
from .products import tile_shape
from .resources import resident_blocks
from .teams import WARP

# For each multiprocessor, in a cycle. One alone gets more from the L2 than its share.
_ISSUED, _MEMORY_BYTES, _L2_BYTES, _LINK_BYTES, _LINE_BYTES = 4, 13, 40, 56, 128
# In cycles.
_LAUNCH, _MEMORY_LATENCY, _BARRIER, _SHUFFLE, _DEPENDENCY = 6000, 700, 40, 25, 2
_SECTOR_ELEMENTS = 8
_OVERLAP = 0.35  # The share of the lesser costs that does not hide behind the greatest.
_LIBRARY_SHARE = 0.65  # Of the peak, what a kernel for a product alone reaches.


def fused_cycles(layout: Layout, target: GpuTarget) -> float:
    team, tile, stream = layout.team, layout.frame.tile, layout.stream
    if not (resident := resident_blocks(layout, target)):
        return math.inf
    step, rest = _Work(layout, waits=2 * _BARRIER), _Work(layout, 20, waits=_MEMORY_LATENCY)
    for stage in layout.stages:
        (step if stage in layout.varying else rest).add_stage(stage)
    for window in layout.frame.inputs:
        is_kept = window in layout.staged or team.unit or not tile.chunks
        is_kept = is_kept or bytes_in(window.source, window.region) < target.max_static_shared_bytes
        (rest if is_kept and layout.chunk not in window.variables else step).add_input(window)
    if team.depth < 2 or not (team.unit or layout.staged):
        step.waits += _MEMORY_LATENCY if team.depth else _MEMORY_LATENCY / 3
    results = stream.start if team.parts > 1 else stream.results
    stored = sum(bytes_in(x.buffer, tile.regions[x.buffer]) for x in results)
    rest.nbytes += stored

    tiles = math.prod(loop.steps for loop in tile.loops) * team.parts
    blocks = math.ceil(tiles * team.threads / team.block_threads)
    share = math.ceil(blocks / target.multiprocessors)
    steps = most = math.ceil(tile.chunks.steps / team.parts) if tile.chunks else 0
    if stream.is_masked and tile.chunks:  # As for a triangle.
        rows = max(span.extent for span in tile.regions[stream.running[0].state])
        steps = math.ceil(most * (1 + min(1, rows / tile.chunks.extent)) / 2)
    each = list(zip(step.cycles(), rest.cycles(), strict=True))
    *busy, link, alone = (steps * x + y for x, y in each)
    memory = link * max(share, blocks / target.multiprocessors * _LINK_BYTES / _L2_BYTES)
    costs = [*(share * x for x in busy), memory, math.ceil(share / resident) * alone]
    longest = max(most * x + y for x, y in each)
    merging = _LAUNCH + 2 * tiles * stored / (_L2_BYTES * target.multiprocessors)
    overlapped = max(*costs, longest) + _OVERLAP * (sum(costs) - max(costs))
    return overlapped + _LAUNCH + merging * (team.parts > 1)


def unfused_cycles(group: Group, target: GpuTarget, unit_rate: int) -> float:
    """With a kernel for each reduction, each stencil, and each result that is no epilogue."""
    sums, total = {stage.buffer: stage.size for stage in group if stage.over}, 0.0
    for stage in group:
        is_epilogue = any(sums.get(source) == stage.size for source in stage.sources)
        uses = sum(read.buffer.same_as(stage.buffer) for x in group for read in x.distinct_reads)
        plain_rate = _ISSUED * WARP / max(1, stage.operations)
        rate = unit_rate if unit_rate and narrow_factors(stage) else plain_rate
        cycles = stage.size * stage.terms / (rate * _LIBRARY_SHARE)
        if stage.over or (stage.is_result and not is_epilogue) or uses > 2:
            reads = {x.buffer: stage.size * stage.terms / stage.reuse(x) for x in stage.reads}
            moved = sum(n * itemsize(x) for x, n in (*reads.items(), (stage.buffer, stage.size)))
            cycles = max(cycles, moved / _MEMORY_BYTES) + _LAUNCH * target.multiprocessors
        total += cycles / target.multiprocessors
    return total


@dataclass
class _Work:
    """For one chunk, or for all the rest."""

    layout: Layout
    instructions: float = 0
    """A thread's."""
    passes: float = 0
    """A warp's, over the L1 cache or shared memory."""
    products: float = 0
    """A team's, on its matrix unit."""
    nbytes: float = 0
    """A team's, to and from the L2."""
    waits: float = 0
    """In cycles."""

    def cycles(self) -> list[float]:
        """A block's: to issue, for the L1, for the unit, for the L2, and with nothing beside it."""
        team = self.layout.team
        warps, teams = team.block_threads / WARP, team.block_threads // team.threads
        products = self.products / team.unit.rate if team.unit else 0
        alone = self.instructions * _DEPENDENCY + self.waits + products * max(1, _ISSUED / warps)
        busy = self.instructions * warps / _ISSUED, self.passes * warps, products
        return [*busy, self.nbytes * teams / _LINK_BYTES, alone]

    def add_input(self, window: Window) -> None:
        team, nbytes = self.layout.team, bytes_in(window.source, window.region)
        # Threads that work alone share their neighbours' margins in the L1.
        own = max(map(abs, self._steps(window)), default=0) / window.region[-1].extent
        self.nbytes += nbytes * min(1, own or 1 / WARP) if team.threads == 1 else nbytes
        if window in self.layout.staged or team.unit:
            is_run = window.region[-1].extent * itemsize(window.source) >= VECTOR_BYTES
            copies = (nbytes / VECTOR_BYTES if is_run else points_in(window.region)) / team.threads
            self.instructions += 4 * math.ceil(copies)
            self.passes += 4 * copies

    def add_stage(self, stage: Stage) -> None:
        layout, share = self.layout, self.layout.shares.get(stage)
        each = max(1.0, stage.operations / 1.5)  # Some are fused, and functions are quick.
        if share is None:
            extents = ([layout.extent(stage, x) for x in axes] for axes in (stage.axes, stage.over))
            results, terms = map(math.prod, extents)
            turns, loads = math.ceil(results / layout.team.threads), len(stage.distinct_reads)
            self.instructions += turns * (terms * (each + loads) + 4)
            self.passes += turns * (terms * loads + 1)
            self.waits += _BARRIER
            return
        held, lanes = layout.count(stage, stage.axes), layout.team.lanes
        if stage in layout.products:
            self._add_product(stage)
        else:
            self.instructions += held * layout.count(stage, stage.over) * each
            self._add_loads(stage)
        if layout.is_combined(stage):
            self.instructions += 2 * held * math.log2(lanes)
            self.passes += held * math.log2(lanes)
            self.waits += _SHUFFLE * math.log2(lanes) + 2 * _BARRIER * (lanes > WARP)
        if stage.is_result or stage.buffer in layout.published:
            self.instructions += held
            self.passes += held
            self.waits += _BARRIER * (not stage.is_result)
        if stage.is_result and layout.team.threads == 1:  # Each store fills part of a sector.
            window = layout.frame.own[stage.buffer]
            stores = min(window.region[-1].extent // alignment(window), _SECTOR_ELEMENTS)
            self.nbytes += held * itemsize(stage.buffer) * (stores - 1)

    def _add_product(self, stage: Stage) -> None:
        layout, team, operands = self.layout, self.layout.team, self.layout.products[stage]
        left, right = (tile_shape(layout, stage, operand) for operand in operands)
        products = left[operands[0].has_depth_first] * math.prod(right)
        assert team.unit
        self.products += products
        # Each warp, or group of warps, reads all of the right operand.
        self.passes += 2 * math.prod(right) / _LINE_BYTES / team.unit.warps
        self.passes += (
            2 * math.prod(left) / _LINE_BYTES * WARP / team.threads * (not operands[0].share)
        )
        self.instructions += products / team.threads / (48 * team.unit.warps**2)
        self.waits += 2 * _BARRIER * (not layout.sums_only)

    def _add_loads(self, stage: Stage) -> None:
        layout, loads = self.layout, dict[Window, tuple[int, float]]()
        for read in stage.distinct_reads:
            axes = [axis for axis in (*stage.axes, *stage.over) if axis.var in read.variables]
            count, window = layout.count(stage, axes), layout.frame.window_of(read)
            if not layout.is_own(stage, read):
                before, _ = loads.get(window, (0, 0))
                loads[window] = before + count, self._passes(stage, read, window)
            elif None in read.forms:  # Registers that are picked at run time lie in memory.
                self.passes += 4 * count
        for window, (count, passes) in loads.items():
            distinct = min(count, points_in(window.region))  # nvcc loads each element once.
            self.instructions += distinct * min(1, passes / 2)
            self.passes += distinct * passes

    def _steps(self, window: Window) -> list[int]:
        """How far it moves from one tile to the next."""
        last = next((loop.counter for loop in self.layout.frame.tile.loops[::-1]), None)
        return [dict(span.origin).get(last, 0) for span in window.region]

    def _passes(self, stage: Stage, read: Read, window: Window) -> float:
        """For one load by each thread of a warp."""
        layout, share, lanes = self.layout, self.layout.shares[stage], WARP
        if window in layout.staged or read.buffer in layout.published:
            return 0.5 if stage.over else 1
        if layout.team.threads == 1:
            slopes = self._steps(window)
        else:
            lanes = min(layout.team.lanes, WARP) if share.across else WARP
            slopes = _slopes(read, share.across or share.down)
        shape = [n or _LINE_BYTES for n in shape_of(read.buffer)]
        stride = sum(abs(n) * math.prod(shape[dim + 1 :]) for dim, n in enumerate(slopes))
        lines = min(lanes, max(1, lanes * stride * itemsize(read.buffer) / _LINE_BYTES))
        is_by_rows = share.across and share.down and share.down.var in read.variables
        return 0.5 + lines * (WARP / lanes if is_by_rows else 1)


@functools.lru_cache(maxsize=1024)
def _slopes(read: Read, axis: Axis | None) -> list[int]:
    step = {axis.var: 1} if axis else {}
    return [int(evaluate(index, step) - evaluate(index, {})) for index in read.load.indices]
