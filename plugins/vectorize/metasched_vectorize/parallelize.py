"""Sharing each top-level loop nest among the threads."""

import contextlib
import math

from tvm import tirx

from metasched.rules import (
    Block,
    Choice,
    CpuTarget,
    Loop,
    OpenExtent,
    Plan,
    Reject,
    Role,
    Rule,
    Schedule,
)

_LAUNCH_WORK = 3000  # Vector operations that one core does in the time of a parallel launch.
_CALL_COST = 10
_BYTES_AN_OPERATION = 8  # What one core gets from memory in that time.
_TASKS_PER_THREAD = 4
_CHUNK = 256
_OPEN_WORK = 2  # In launches. An open nest may have far more work than it typically has.


class Parallelize(Rule):
    """Run the outer loops on all threads. For little work, staying serial is a sampled choice."""

    name = "parallelize"

    def finish(self, sch: Schedule, block: Block) -> None:
        target, loops = sch.target, sch.loops(block)
        if not isinstance(target, CpuTarget) or target.most_threads == 1 or not loops:
            return
        members = sch.children(loops[0])
        if block is not members[-1] or not loops[0].is_serial:  # One visit for each nest.
            return
        outer = _outer_loops(sch, members, target.most_threads)
        inner = _next_tiles(sch, members, outer, target.most_threads) if outer else []
        if math.prod(map(sch.extent, outer + inner)) == 1:
            return
        work = _work(sch, members, target) / _LAUNCH_WORK
        is_open = any(loop.extent is None for loop in outer + inner)
        work = max(work, _OPEN_WORK) if is_open else work
        if work < 0.25 or (work < 16 and not _is_parallel(sch, block, work)):
            return
        with contextlib.suppress(Reject):  # Iterations that depend on each other stay in order.
            # TVM loses track of a fused loop whose parts are open. The back end joins those.
            *shared, last = outer if is_open else [sch.fuse(*outer)]
            if outer[-1] is loops[-1] and (last.extent is None or last.extent > _CHUNK):
                last, _ = sch.split(last, [None, _CHUNK])  # Leave some to vectorise.
            for loop in (*shared, last, *inner):
                sch.parallel(loop)


def _is_parallel(sch: Schedule, block: Block, work: float) -> bool:
    if sch.is_constant(block.node.writes[0].source):
        return False  # It runs ahead of time, so there is nothing to search for.
    return sch.sample("use", Choice([True, False], [work, 1]))


def _plan(sch: Schedule, members: list[Block]) -> Plan | None:
    return next((x for x in map(sch.plan_of, members) if x and x.roles[Role.PARALLEL]), None)


def _next_tiles(sch: Schedule, members: list[Block], outer: list[Loop], threads: int) -> list[Loop]:
    """The loops over tiles inside `outer`, as far as many threads need them.

    Few threads lose nothing: each takes a run of these tiles, in the order that it had. Threads
    that share an iteration of `outer` each stage its operands for themselves.
    """
    plan, loops = _plan(sch, members), sch.loops(members[-1])
    if not plan or plan.innermost(Role.OUTPUT) not in loops:
        return []
    tiles = loops[: loops.index(plan.roles[Role.OUTPUT][-1]) + 1]
    first = count = loops.index(outer[-1]) + 1
    while count < len(tiles) and tiles[count].is_serial:
        if _tasks(tiles[:count]) >= _TASKS_PER_THREAD * threads:
            break
        count += 1
    return tiles[first:count]


def _tasks(loops: list[Loop]) -> int:
    return math.prod(loop.extent or 1 for loop in loops)  # An open loop may have one step.


def _outer_loops(sch: Schedule, members: list[Block], threads: int) -> list[Loop]:
    if plan := _plan(sch, members):
        return plan.roles[Role.PARALLEL]
    reducing: set[Loop] = set()
    for block in members:
        info = sch.info(block)
        if info is None:
            return []
        moves = sch.loop_axes(block).items()
        reducing.update(loop for loop, axes in moves if axes.intersection(info.reduction_axes))
    loops = sch.loops(members[-1])
    outer: list[Loop] = []
    for loop in loops:
        tasks = _tasks(outer)
        is_last = loop is loops[-1] and math.prod(map(sch.extent, outer)) > 1
        is_irregular = loop.extent is None and not isinstance(sch.extent(loop), OpenExtent)
        if tasks >= _TASKS_PER_THREAD * threads or is_last or loop in reducing or is_irregular:
            break
        outer.append(loop)
        if not isinstance(loop.node.body, tirx.For):
            break
    return outer


def _work(sch: Schedule, members: list[Block], target: CpuTarget) -> float:
    infos = list(filter(None, map(sch.info, members)))
    cold = (read for info in infos for read in info.reads if sch.whole.is_cold)
    weights = {read.buffer: read for read in cold if sch.is_constant(read.buffer)}
    from_memory = sum(math.prod(read.shape) * read.itemsize for read in weights.values())
    return from_memory / _BYTES_AN_OPERATION + sum(
        info.iterations
        * (max(1, info.operations / 2) + _CALL_COST * info.calls_library)
        / target.lanes(info.write.dtype)
        for info in infos
    )
