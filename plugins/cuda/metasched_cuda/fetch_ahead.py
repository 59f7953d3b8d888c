"""Overlapping a tiled kernel's fetches with its arithmetic."""

import math

from metasched.rules import Block, Choice, GpuTarget, Loop, Role, Rule, Schedule

_WEIGHTS = {1: 1, 2: 3, 3: 4, 4: 1}


class FetchAhead(Rule):
    """Fill shared memory with `cp.async`, some stages ahead of the one that is being summed."""

    name = "fetch-ahead"

    def place(self, sch: Schedule, block: Block) -> None:
        plan, info, target = sch.plan_of(block), sch.info(block), sch.target
        if not isinstance(target, GpuTarget) or not target.fetches_ahead:
            return
        if not plan or not info or plan.intrinsic or not (loop := plan.innermost(Role.PANEL)):
            return
        if not any(read.buffer.scope() == "shared" for read in info.reads):
            return
        fetches = [x for x in sch.children(loop) if x != block]
        stage_bytes = sum(_bytes(sch, fetch, loop) for fetch in fetches)
        most = min(target.max_static_shared_bytes // stage_bytes, loop.extent or max(_WEIGHTS))
        weights = {count: weight for count, weight in _WEIGHTS.items() if count <= max(most, 1)}
        if (stages := sch.sample("stages", Choice(weights, weights.values()))) > 1:
            sch.annotate(loop, GpuTarget.FETCH_AHEAD, stages)


def _bytes(sch: Schedule, fetch: Block, loop: Loop) -> int:
    loops = sch.loops(fetch)
    elements = math.prod(map(sch.extent, loops[loops.index(loop) + 1 :]))
    return elements * fetch.node.writes[0].source.dtype.bits // 8
