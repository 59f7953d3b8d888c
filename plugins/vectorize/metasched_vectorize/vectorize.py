"""Vectorising innermost loops."""

import contextlib

from metasched.rules import (
    Block,
    BlockInfo,
    CpuTarget,
    Loop,
    OpenExtent,
    Reject,
    Role,
    Rule,
    Schedule,
)


class Vectorize(Rule):
    """Vectorise a register tile's lanes, and the innermost spatial loop of any other block."""

    name = "vectorize"

    def finish(self, sch: Schedule, block: Block) -> None:
        info, target = sch.info(block), sch.target
        if not info or not isinstance(target, CpuTarget):
            return
        lanes = target.lanes(_working_type(info))
        plan = sch.plan_of(block)
        if plan and (loop := plan.innermost(Role.LANE)):
            vectors, plan.roles[Role.LANE][-1] = _vectorize(sch, loop, lanes)
            plan.roles[Role.ROW] += vectors
        elif plan and plan.tiles:
            return
        elif loop := _innermost(sch, block, info, lanes):
            with contextlib.suppress(Reject):
                _vectorize(sch, loop, lanes)


def _working_type(info: BlockInfo) -> str:
    """A block that narrows its result, as a quantisation does, computes in the type it reads."""
    sources = [read for read in info.reads if read.itemsize <= 4]
    return max([info.write, *sources], key=lambda access: access.itemsize).dtype


def _vectorize(sch: Schedule, loop: Loop, lanes: int) -> tuple[list[Loop], Loop]:
    """Returns the loop over whole vectors, if there is one, and the vectorised loop."""
    outer = []
    if isinstance(sch.extent(loop), OpenExtent) or sch.extent(loop) > lanes:
        *outer, loop = sch.split(loop, [None, lanes])
    sch.vectorize(loop)
    return outer, loop


def _innermost(sch: Schedule, block: Block, info: BlockInfo, lanes: int) -> Loop | None:
    """The block's innermost loop, fused with those outside it where they carry straight on."""
    moves = sch.loop_axes(block)
    chain: list[Loop] = []
    extent, steps = 1, None
    for loop in reversed(sch.own_loops(block)):
        axes = moves[loop]
        if not loop.is_serial or axes.intersection(info.reduction_axes):
            break
        if loop.extent is None:
            if extent == 1 and isinstance(sch.extent(loop), OpenExtent):
                return loop
            break
        if loop.extent > 1:
            strides = [a.stride(min(axes)) for a in (info.write, *info.reads)] if axes else []
            if steps and (len(axes) != 1 or strides != [step * extent for step in steps]):
                break
            steps, extent = steps or strides, extent * loop.extent
        chain.insert(0, loop)
        if extent % lanes == 0 or extent > 8 * lanes:
            break
    return sch.fuse(*chain) if extent > 1 else None
