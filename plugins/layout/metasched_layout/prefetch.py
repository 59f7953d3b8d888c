"""Fetching packed weights ahead of their use."""

from metasched.rules import Access, Block, Choice, CpuTarget, Loop, Plan, Role, Rule, Schedule

from .prefetch_lowering import AHEAD

_WORTH_FETCHING = 32 << 10  # Bytes. Less is a few misses, which the processor overlaps by itself.
_DISTANCES = (0, 512, 1024, 2048, 4096, 8192)


class PrefetchWeights(Rule):
    """While the rows go over one block of packed weights, fetch the next block from memory.

    Otherwise the first row waits for every cache line, and then memory idles for all the others.
    With a single row, each load of weights may fetch those a sampled distance further on.
    It serves a workload whose constants are cold, as those of a large model are.
    """

    name = "prefetch-weights"

    def place(self, sch: Schedule, block: Block) -> None:
        plan, info = sch.plan_of(block), sch.info(block)
        if not isinstance(sch.target, CpuTarget) or not sch.workload.is_cold:
            return
        if not plan or not info or not plan.roles[Role.OUTPUT]:
            return
        weights = [read for read in info.reads if sch.is_constant(read.buffer)]
        if len(weights) == 1 and (loop := _repeating_loop(sch, block, plan, weights[0])):
            if sch.sample("use", Choice([True, False], [4, 1])):
                sch.annotate(loop, CpuTarget.PREFETCH, 1)
        elif weights and info.reuse(weights[0]) < 2:
            output = plan.roles[Role.OUTPUT][-1]
            is_own = output not in plan.roles[Role.PARALLEL]
            if is_own and (distance := sch.sample("distance", Choice(_DISTANCES))):
                sch.annotate(output, AHEAD, distance)


def _repeating_loop(sch: Schedule, block: Block, plan: Plan, read: Access) -> Loop | None:
    """The outermost that goes over a large block of weights again and again."""
    moves = sch.loop_axes(block)
    outside = list(moves)[: list(moves).index(plan.roles[Role.OUTPUT][-1]) + 1]
    for loop in outside:
        if loop not in plan.roles[Role.PARALLEL] and moves[loop] and not moves[loop] & read.axes:
            return loop if read.footprint(sch.tile_under(block, loop)) >= _WORTH_FETCHING else None
    return None
