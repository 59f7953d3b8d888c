"""Staging operands in a GPU's shared memory."""

import contextlib
import math
from typing import Annotated, Literal

from pydantic import Field
from tvm import ir, tirx

from metasched.rules import (
    DIVISIONS,
    Access,
    Block,
    BlockInfo,
    Choice,
    GpuTarget,
    Loop,
    Plan,
    Reject,
    Role,
    Rule,
    Schedule,
    evaluate,
    find,
)

from .gpu_tiles import stageable

_VECTOR_BYTES = 16
_UNEVEN = (*DIVISIONS, tirx.Min, tirx.Max)


class StageShared(Rule):
    """Have a block's threads fetch each stage's operands into shared memory, together, in vectors.

    A cheap producer, such as padding, is computed during the fetch and never stored.
    """

    name = "stage-shared"

    scope: Literal["shared", "shared.dyn"] = "shared"
    """Only `shared.dyn` can go beyond 48 KiB."""
    row_padding: Annotated[int, Field(ge=0, multiple_of=_VECTOR_BYTES)] = 0
    """Pad rows to an odd multiple of this many bytes, so that a column spans the banks."""

    def place(self, sch: Schedule, block: Block) -> None:
        plan, info = sch.plan_of(block), sch.info(block)
        if not plan or not info or not plan.roles[Role.THREAD] or not plan.roles[Role.PANEL]:
            return
        for position, read in enumerate(stageable(info)):
            if read.buffer.scope() != "global":
                continue
            operand = (sch.info(block) or info).read_index(read.buffer)
            copy = sch.cache_read(block, operand, self.scope)
            sch.compute_at(copy, plan.roles[Role.PANEL][-1], preserve_unit_loops=True)
            _require_inside(sch.info(copy), read)
            _absorb_producers(sch, copy)
            loops = sch.loops(copy)[-len(read.shape) :]
            if self.row_padding and len(loops) > 1:
                padding = self.row_padding // read.itemsize
                sch.storage_align(copy, 0, len(loops) - 2, 2 * padding, padding)
            widths = _widths(sch.info(copy), read, loops[-1])
            lanes = sch.sample(f"lanes{position}", Choice(widths, widths))
            _share_among_threads(sch, loops, plan, lanes)


def _share_among_threads(sch: Schedule, loops: list[Loop], plan: Plan, lanes: int) -> None:
    """Deal the iterations of `loops` out to a block's threads, `lanes` at a time."""
    if not all(loop.extent for loop in loops):
        raise Reject("the part of an operand that a block reads has no fixed shape")
    assert isinstance(sch.target, GpuTarget)
    threads = plan.roles[Role.THREAD][0]
    extents = {str(threads.node.thread_binding.thread_tag): threads.extent}
    extents.setdefault("threadIdx.x", plan.intrinsic_threads or sch.target.warp_size)
    whole = sch.fuse(*loops)
    if lanes > 1:  # First, so that a test for the end of the tile covers whole vectors.
        whole, vector = sch.split(whole, [None, lanes])
        sch.vectorize(vector)
    for axis, loop in zip(extents, sch.split(whole, [None, *extents.values()])[1:], strict=True):
        sch.bind(loop, axis)


def _require_inside(copy: BlockInfo | None, operand: Access) -> None:
    """Where it cannot follow the test that ends a ragged tile, TVM copies the whole tile."""
    pairs = zip(copy.axes if copy else (), operand.shape, strict=False)
    if any(not axis.is_open and axis.extent > size for axis, size in pairs):
        raise Reject("a fetch would read past the end of its operand")


def _absorb_producers(sch: Schedule, copy: Block) -> None:
    with contextlib.suppress(Reject):  # TVM refuses an output, for one.
        while cheap := [x for x in sch.producers(copy) if _is_absorbable(sch, x, copy)]:
            sch.compute_inline(cheap[0])


def _is_absorbable(sch: Schedule, producer: Block, copy: Block) -> bool:
    info = sch.info(producer)
    if not info or info.is_reduction or info.calls_library or sch.is_constant(info.write.buffer):
        return False
    is_epilogue = not sch.axis_loops(producer) or any(map(sch.plan_of, sch.producers(producer)))
    return not is_epilogue and sch.consumers(producer) == [copy]


def _starts_anywhere(read: Access) -> bool:
    """Whether the alignment of its rows depends on an open size."""
    used = find([read.buffer.shape[-1], read.indices[-1]], ir.Var)
    return any(size in set(used) for size, _ in read.typical)


def _alignment(operand: Access) -> int:
    """What divides the start of each tile's row, beside its length. A window starts anywhere."""
    axes = operand.dim_axes[-1]
    first, *others = sorted(operand.stride(axis) for axis in axes) or [0]
    if first != 1 or _starts_anywhere(operand) or find(operand.indices[-1], _UNEVEN):
        return 1
    return math.gcd(evaluate(operand.indices[-1], {}), *others)


def _widths(copy: BlockInfo | None, operand: Access, row: Loop) -> list[int]:
    """The vector widths at which every access of `copy` is contiguous and aligned."""
    if copy is None or operand.dtype == "bool":
        return [1]
    widest = _VECTOR_BYTES // max(access.itemsize for access in (copy.write, *copy.reads))
    if operand.itemsize == 1 and (copy.is_conditional or copy.operations):
        widest = 4  # TVM's CUDA for wider constants of 8 bits is invalid.
    widest = math.gcd(widest, _alignment(operand))
    last = len(copy.axes) - 1
    if copy.axes[last].is_open:
        return [1]
    common = math.gcd(widest, row.extent or 1, copy.axes[last].extent)
    for read in copy.reads:
        if read.stride(last) != 1 or read.is_gather or _starts_anywhere(read):
            return [1]
        if find(read.indices, tirx.Select):  # TVM's CUDA for a vector of such indices is invalid.
            return [1]
        others = (read.stride(axis) for axis in read.axes - {last})
        start = evaluate(read.indices[-1], {})
        common = math.gcd(common, read.shape[-1], read.period(last) or 0, start, *others)
    return [width for width in (1, 2, 4, 8, 16) if common % width == 0]
