"""Sampling where a producer is computed."""

import contextlib
import math
from dataclasses import dataclass

from tvm import ir

from metasched.backends import is_barrier
from metasched.rules import (
    Block,
    BlockInfo,
    Choice,
    Loop,
    OpenExtent,
    Reject,
    Role,
    Rule,
    Schedule,
    find,
    is_call,
)

_ROOT, _INLINE = -1, -2
_MAX_REPEATS = 8.0
_CHEAP_REPEATS = 1.5  # What overlapping windows may repeat of a cheap producer, by default.
_MIN_WORK = 256  # Iterations that make a visit to the producer worth its loops.
_FEW_USES = 12  # Uses of each element, below which a pass of its own rivals the consumer.


@dataclass(frozen=True)
class _Site:
    loop: Loop
    repeats: float
    """How many times each element would be computed."""
    work: float
    """The producer's iterations for each of the loop's."""


class ComputeLocation(Rule):
    """Compute a producer piece by piece under a loop of its consumers, where it stays in cache.

    The other choices are the root, and for a cheap producer such as padding, the consumer itself.
    """

    name = "compute-location"

    def place(self, sch: Schedule, block: Block) -> None:
        info = sch.info(block)
        if not info or _is_tiled(sch, block) or sch.is_output(block) or not sch.axis_loops(block):
            return
        consumers = sch.consumers(block)
        if not consumers or sch.is_constant(info.write.buffer) or _is_pinned(sch, block, consumers):
            return
        sites = [] if _feeds_open_intrinsic(sch, consumers) else _sites(sch, info, consumers)
        is_tiled = any(_is_tiled(sch, consumer) for consumer in consumers)
        depth = _default(sites, info, is_tiled=is_tiled)
        if not sch.plan_of(block):  # Partial results always belong next to what folds them.
            weights = {n: site.repeats**-2 for n, site in enumerate(sites)} | {_ROOT: 0.5}
            if is_tiled and not info.is_costly and not _feeds_intrinsic(sch, consumers):
                weights[_INLINE] = 0.5
                depth = _INLINE if _is_better_inlined(sch, info, consumers) else depth
            weights[depth] *= 4
            depth = sch.sample("depth", Choice(weights, weights.values(), default=depth))
        with contextlib.suppress(Reject):  # TVM refuses some dataflow. The root is always right.
            if depth == _INLINE:
                sch.compute_inline(block)
            elif depth != _ROOT:
                sch.compute_at(block, sites[depth].loop)
                sch.set_scope(block, 0, "local")


def _is_better_inlined(sch: Schedule, producer: BlockInfo, consumers: list[Block]) -> bool:
    """Whether a pass of its own would cost as much as the consumers' work, and no lane branches."""
    work = sum(info.iterations for info in map(sch.info, consumers) if info)
    tests = [
        call.args[0] for call in find(producer.node.body, ir.Call) if is_call(call, "if_then_else")
    ]
    is_uniform = not producer.axes or producer.axes[-1].var not in set(find(tests, ir.Var))
    return is_uniform and work < _FEW_USES * producer.iterations


def _is_tiled(sch: Schedule, block: Block) -> bool:
    plan = sch.plan_of(block)
    return plan is not None and bool(plan.tiles)


def _feeds_intrinsic(sch: Schedule, consumers: list[Block]) -> bool:
    return any(plan.intrinsic for plan in filter(None, map(sch.plan_of, consumers)))


def _feeds_open_intrinsic(sch: Schedule, consumers: list[Block]) -> bool:
    """TVM cannot bound the rows that such a consumer reads."""
    plans = filter(None, map(sch.plan_of, consumers))
    return any(plan.intrinsic and plan.open_levels for plan in plans)


def _is_pinned(sch: Schedule, block: Block, consumers: list[Block]) -> bool:
    return any(block in plan.staged for plan in filter(None, map(sch.plan_of, consumers)))


def _default(sites: list[_Site], info: BlockInfo, *, is_tiled: bool) -> int:
    """The deepest site that wastes little, and leaves the producer loops worth entering."""
    allowed = 1.0 if info.is_costly else _CHEAP_REPEATS
    good = [
        depth
        for depth, site in enumerate(sites)
        if site.repeats <= allowed and (depth == 0 or not is_tiled or site.work >= _MIN_WORK)
    ]
    return max(good, default=_ROOT)


def _sites(sch: Schedule, producer: BlockInfo, consumers: list[Block]) -> list[_Site]:
    infos = [sch.info(consumer) for consumer in consumers]
    nests = [sch.loops(consumer) for consumer in consumers]
    to_vectorise = [loop for consumer in consumers for loop in sch.own_loops(consumer)[-1:]]
    size = math.prod(producer.write.shape) * producer.write.itemsize
    if producer.is_reduction and any(_is_irregular(sch, loop) for nest in nests for loop in nest):
        return []  # There TVM would no longer see a reduction in it, and so not vectorise it.
    sites: list[_Site] = []
    for depth, loop in enumerate(nests[0]):
        if not all(infos) or loop in to_vectorise or not all(loop in nest for nest in nests):
            break
        if any(sch.loop_axes(c)[loop] & _hidden_axes(sch, c, producer) for c in consumers):
            break
        is_no_deeper = loop.extent == 1 and bool(sites)
        if is_no_deeper or not loop.is_serial or not _is_open(sch, loop):
            continue
        touched = max(
            reads[0].footprint(sch.tile_under(consumer, loop), *reads[1:])
            for consumer, info in zip(consumers, infos, strict=True)
            if info and (reads := info.reads_of(producer.write.buffer))
        )
        visits = math.prod(map(sch.extent, nests[0][: depth + 1]))
        repeats = max(1.0, visits * touched / size)
        if repeats <= _MAX_REPEATS and visits > 1:
            sites.append(_Site(loop, repeats, producer.iterations * touched / size))
    return sites


def _is_irregular(sch: Schedule, loop: Loop) -> bool:
    return loop.extent is None and not isinstance(sch.extent(loop), OpenExtent)


def _hidden_axes(sch: Schedule, consumer: Block, producer: BlockInfo) -> set[int]:
    """Along these TVM cannot follow the reads, so each visit would compute all that there is."""
    info = sch.info(consumer)
    assert info is not None
    return {
        axis
        for read in info.reads_of(producer.write.buffer)
        for index, axes in zip(read.indices, read.dim_axes, strict=True)
        if any(map(is_barrier, find(index, ir.Call)))
        for axis in axes
    }


def _is_open(sch: Schedule, loop: Loop) -> bool:
    """Whether a block can go under `loop` without breaking up threads or a register tile."""
    for block in sch.children(loop):
        plan = sch.plan_of(block)
        if plan and plan.tiles:
            loops = sch.loops(block)
            first, last = plan.innermost(Role.PARALLEL), plan.innermost(Role.OUTPUT)
            between = loops[loops.index(first) : loops.index(last) + 1] if first and last else []
            return loop in between or loop in plan.roles[Role.PANEL]
    for block in sch.children(loop):
        info, plan, axes = sch.info(block), sch.plan_of(block), sch.loop_axes(block)[loop]
        is_lanes = plan is not None and plan.vector_axis in axes
        if info is None or is_lanes or axes.intersection(info.reduction_axes):
            return False
    return True
