"""Reducing across a GPU's threads."""

import math

from metasched.rules import (
    Access,
    Block,
    BlockInfo,
    Choice,
    GpuTarget,
    Loop,
    OpenExtent,
    Reject,
    Role,
    Rule,
    Schedule,
)

# TVM's code races in other types, and unless the threads divide a warp or make whole warps.
_THREADS = (4, 8, 16, 32, 64, 128, 256, 512)
_TYPES = ("float16", "float32", "float64", "int32", "int64")
_GOOD_SHARE = 4
_MAX_ROW_BYTES = 16 << 10


class CrossThreadReduction(Rule):
    """Give each result of a reduction a block of threads, which add their shares together.

    What uses the result row by row joins the same kernel, so a softmax or a layer norm is one
    launch, with its intermediate values in shared memory. Whole rows of an open length stay in
    global memory, which takes one more launch.
    """

    name = "cross-thread-reduction"

    def plan(self, sch: Schedule, block: Block) -> None:
        info, target = sch.info(block), sch.target
        if not isinstance(target, GpuTarget) or not info or not sch.axis_loops(block):
            return
        length = _size(info, info.reduction_axes)
        if length < _THREADS[0] or not info.reads or info.write.dtype not in _TYPES:
            return
        if math.isinf(getattr(info.node.init.value, "value", 0)):
            sch.decline("TVM knows no reducer that starts from an infinity")
            return
        largest = max(info.reads, key=lambda read: math.prod(read.shape))
        if _typical_reuse(info, largest) >= 2:
            return  # Tiling gains more.
        along_memory = any(largest.stride(axis) == 1 for axis in info.reduction_axes)
        is_scarce = _size(info, info.spatial_axes) < target.multiprocessors * target.warp_size
        pays = length >= target.warp_size and (along_memory or is_scarce)
        if sch.sample("use", Choice([pays, not pays], [12, 1])):
            sch.claim(block)

    def place(self, sch: Schedule, block: Block) -> None:
        info, is_claimed = sch.info(block), sch.own_plan(block) is not None
        if not info or not (loops := sch.axis_loops(block)):
            return
        if not is_claimed and (sch.plan_of(block) or info.is_reduction):
            return
        if joined := _join_consumers(sch, block, info):
            row, threads = joined
            inner = sch.loops(block)[1:] or [sch.add_unit_loop(block)]
        elif rows := (len(info.spatial_axes) if is_claimed else _leading_rows(sch, block, info)):
            ordered = [loops[axis] for axis in (*info.spatial_axes, *info.reduction_axes)]
            sch.reorder(*ordered)
            row, inner = sch.fuse(*ordered[:rows]), ordered[rows:]
            threads = sch.sample("threads", _thread_counts(sch, inner))
        elif is_claimed:
            row, inner = sch.add_unit_loop(sch.loops(block)[0]), sch.loops(block)[1:]
            threads = sch.sample("threads", _thread_counts(sch, inner))
        else:
            return
        if info.is_reduction:
            moves = sch.loop_axes(block)
            inner = [loop for loop in inner if moves[loop].intersection(info.reduction_axes)]
        _, thread = sch.split(sch.fuse(*inner), [None, threads])
        sch.bind(thread, "threadIdx.x")
        if not joined:
            sch.bind(row, "blockIdx.x")
        plan = sch.claim(block)
        plan.roles[Role.PARALLEL], plan.roles[Role.THREAD] = [row], [thread]


def _typical_reuse(info: BlockInfo, read: Access) -> float:
    """In `info` an open axis counts as 2 at least, which would hide a product of one row."""
    others = (axis.extent for n, axis in enumerate(info.axes) if n not in read.axes)
    return info.reuse(read) * math.prod(x.typical / x for x in others if isinstance(x, OpenExtent))


def _join_consumers(sch: Schedule, block: Block, info: BlockInfo) -> tuple[Loop, int] | None:
    """Move `block` into its consumers' kernel, if each row there reads a part of its own."""
    homes = set()
    for consumer in sch.consumers(block):
        plan, reader = sch.own_plan(consumer), sch.info(consumer)
        if not plan or not reader or not plan.roles[Role.THREAD]:
            return None
        (row,), (thread,) = plan.roles[Role.PARALLEL], plan.roles[Role.THREAD]
        axes = [a for a in sorted(sch.loop_axes(consumer)[row]) if reader.axes[a].extent > 1]
        for read in reader.reads_of(info.write.buffer):
            homes.add((row, thread.extent or 1, tuple(map(read.dim_of, axes))))
    if len(homes) != 1 or sch.is_output(block) or sch.is_constant(info.write.buffer):
        return None
    ((row, threads, dims),) = homes
    part = [n for dim, n in enumerate(info.write.shape) if dim not in dims]
    limit = 1 if info.is_reduction else _MAX_ROW_BYTES // info.write.itemsize
    if None in dims or math.prod(part) > limit:
        return None
    if any(isinstance(extent, OpenExtent) for extent in part):
        sch.decline("a row of open length may not fit in shared memory, so it gets its own kernel")
        return None
    try:
        sch.compute_at(block, row)
    except Reject:  # TVM refuses some shapes of dataflow. A kernel of its own is always right.
        return None
    sch.set_scope(block, 0, "shared")
    return row, threads


def _leading_rows(sch: Schedule, block: Block, info: BlockInfo) -> int:
    """How many of an elementwise block's first axes run over the reduction that feeds it."""
    extents = [axis.extent for axis in info.axes]
    for producer in sch.producers(block):
        source = sch.info(producer)
        if source and sch.own_plan(producer):
            rows = len(source.write.shape)
            if rows < len(extents) and list(source.write.shape) == extents[:rows]:
                return rows
        elif not source or source.is_reduction or not sch.axis_loops(producer):
            continue
        elif rows := _leading_rows(sch, producer, info):
            return rows
    return 0


def _thread_counts(sch: Schedule, loops: list[Loop]) -> Choice[int]:
    """Whole warps, with a few elements for each thread."""
    length = math.prod(map(sch.extent, loops))
    ideal = min(max(length / _GOOD_SHARE, 32), _THREADS[-1])
    counts = [count for count in _THREADS if count < 2 * length] or [_THREADS[0]]
    return Choice(counts, [math.exp(-abs(math.log2(count / ideal))) for count in counts])


def _size(info: BlockInfo, axes: tuple[int, ...]) -> int:
    return math.prod(info.axes[axis].extent for axis in axes)
