"""Multi-level tiling for GPUs."""

import math
from typing import Annotated, Literal

from pydantic import Field

from metasched.rules import Block, Choice, GpuTarget, Loop, Role, Rule, Schedule, divisors

from .gpu_tiles import GpuTiles, extents, over, times
from .levels import split_into_levels

STRUCTURE = "SSSRRSRS"
_WORTH_TILING = 2
_GOOD_BAND = 8
_VECTORS = (2, 4, 8, 16)


class GpuTiling(Rule):
    """Tile a reduction that reuses its operands for blocks, virtual threads, threads and registers.

    S  blockIdx.x   PARALLEL
    S  vthread.x    VIRTUAL_THREAD, left out where there is only one
    S  threadIdx    THREAD and OUTPUT
    R  stages       PANEL and the first REDUCTION: each reads one tile of the operands
    R  steps        the second REDUCTION
    S               ROW
    R, S            the innermost tile, which may be one instruction's: LANE

    An open axis has fixed tiles, and its outermost loop runs to its end.

    Another rule can draw the sizes itself, five for each spatial axis and three for each reduction
    axis, and call `tile` and `finish`.
    """

    name = "gpu-tiling"

    max_accumulators: Annotated[int, Field(ge=1, le=128)] = 64
    """The most results that one thread computes."""
    thread_axis: Literal["threadIdx.x", "threadIdx.y"] = "threadIdx.x"
    """With `threadIdx.y`, each iteration of the third level has a whole warp."""

    def plan(self, sch: Schedule, block: Block) -> None:
        info, target = sch.info(block), sch.target
        if not isinstance(target, GpuTarget) or not info or sch.axis_loops(block) is None:
            return
        summed = [read for read in info.reads if read.axes.intersection(info.reduction_axes)]
        if not info.spatial_axes or all(info.reuse(read) < _WORTH_TILING for read in summed):
            return
        axes = range(len(info.axes))
        whole = tuple(sch.sample(f"extent{axis}", extents(info, axis)) for axis in axes)
        options = GpuTiles(info, target, whole)
        registers = sch.sample("registers", options.registers(self.max_accumulators))
        threads = sch.sample("threads", options.threads(registers))
        virtual = sch.sample("virtual_threads", options.virtual_threads(registers))
        depth = sch.sample("depth", options.depth(times(registers, threads)))

        inner = times(over(registers, virtual), depth)
        outer = over(whole, times(times(registers, threads), depth))
        tiles = []
        for axis in axes:
            sizes = [size for size in divisors(inner[axis]) if size <= 8]
            is_reduction = info.axes[axis].is_reduction
            # Steps that are neighbours in an operand are read from shared memory as one vector.
            run = 4 if any(read.stride(axis) == 1 for read in summed) else 1
            default = math.gcd(inner[axis], run) if is_reduction else sizes[-1]
            last = sch.sample(f"innermost{axis}", Choice(sizes, default=default))
            bound = () if is_reduction else (virtual[axis], threads[axis])
            tiles.append((outer[axis], *bound, inner[axis] // last, last))
        sch.claim(block, tiles).open_levels = {a: 0 for a in axes if info.axes[a].is_open}

    def tile(self, sch: Schedule, block: Block) -> None:
        plan = sch.own_plan(block)
        if plan is None:
            return
        levels = split_into_levels(sch, block, plan, STRUCTURE)

        def as_one_loop(level: int) -> Loop:
            if levels[level]:
                return sch.fuse(*levels[level])
            inside = (loop for deeper in levels[level + 1 :] for loop in deeper)
            return sch.add_unit_loop(next(inside, block))

        levels[0] = _in_bands(sch, levels[0])
        blocks, threads, stages = as_one_loop(0), as_one_loop(2), as_one_loop(3)
        steps = levels[4] or [as_one_loop(4)]
        sch.bind(blocks, "blockIdx.x")
        if levels[1]:
            plan.roles[Role.VIRTUAL_THREAD] = [as_one_loop(1)]
            sch.bind(plan.roles[Role.VIRTUAL_THREAD][0], "vthread.x")
        sch.bind(threads, self.thread_axis)
        plan.roles[Role.PARALLEL] = [blocks]
        plan.roles[Role.THREAD] = [threads]
        plan.roles[Role.OUTPUT] = [threads]
        plan.roles[Role.PANEL] = [stages]
        plan.roles[Role.REDUCTION] = [stages, *steps]
        plan.roles[Role.ROW] = levels[5]
        plan.roles[Role.LANE] = levels[6] + levels[7]

    def finish(self, sch: Schedule, block: Block) -> None:
        if not (plan := sch.own_plan(block)):
            return
        for result in sch.consumers(block) if plan.has_accumulator else ():
            if (loops := sch.own_loops(result)) and loops[-1].extent in _VECTORS:
                sch.annotate(loops[-1], GpuTarget.VECTOR_ACCESSES, 1)
        sch.decompose_reduction(block, plan.roles[Role.REDUCTION][0])


def _in_bands(sch: Schedule, blocks: list[Loop]) -> list[Loop]:
    """Walk a few rows of tiles together, so that the blocks that run at once share the L2."""
    assert isinstance(sch.target, GpuTarget)
    moving = [loop for loop in blocks if loop.extent != 1]
    if len(moving) < 2 or not all(loop.extent for loop in moving[-2:]):
        return blocks
    rows, columns = moving[-2:]
    if sch.extent(rows) * sch.extent(columns) <= sch.target.multiprocessors:
        return blocks
    sizes = [size for size in divisors(sch.extent(rows)) if size <= 4 * _GOOD_BAND]
    weights = [min(size / _GOOD_BAND, _GOOD_BAND / size) for size in sizes]
    bands, band = sch.split(rows, [None, sch.sample("band", Choice(sizes, weights))])
    ordered = [*(loop for loop in blocks if loop not in (rows, columns)), bands, columns, band]
    sch.reorder(*ordered)
    return ordered
