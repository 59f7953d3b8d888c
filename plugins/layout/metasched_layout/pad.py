"""Padding a block's axes to its tiles."""

import functools
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from metasched.backends import barrier
from metasched.rules import (
    Access,
    Axis,
    Block,
    BlockInfo,
    OpenExtent,
    Plan,
    Rewriter,
    Rule,
    Schedule,
    evaluate,
    find,
    rounded_up,
    substitute,
)


class PadToTile(Rule):
    """Grow a planned block until its tiles divide it, so that its inner loops need no predicate.

    Extra rows repeat the last row, which costs no memory. Extra columns read a copy of the operand
    with zeros appended, which packing absorbs. What the extra elements compute is never read.
    """

    name = "pad-to-tile"

    def prepare(self, sch: Schedule, block: Block) -> None:
        plan, info = sch.plan_of(block), sch.info(block)
        if not plan or not plan.tiles or not info or not sch.axis_loops(block):
            return
        extents = {
            axis: rounded_up(info.axes[axis].extent, multiple)
            for axis in info.spatial_axes
            if (multiple := plan.multiple(axis)) > 1
            and (info.axes[axis].is_open or info.axes[axis].extent % multiple)
        }
        if extents and all(info.write.dim_of(axis) is not None for axis in extents):
            sch.rewrite(_padded(sch.func, info, extents, plan))


def _padded(
    func: tirx.PrimFunc, info: BlockInfo, extents: dict[int, int], plan: Plan
) -> tirx.PrimFunc:
    rewriter, vector_axis = Rewriter(func, info.node), plan.vector_axis
    clamped = {
        axis.var: _clamped(rewriter, axis, plan)
        for position, axis in enumerate(info.axes)
        if position in extents and position != vector_axis
    }
    widened = {}
    if vector_axis in extents:
        for buffer in dict.fromkeys(r.buffer for r in info.reads if vector_axis in r.axes):
            widened[buffer] = _grown(
                rewriter, info.reads_of(buffer), {vector_axis: extents[vector_axis]}
            )
            _copy_with_zeros(rewriter, buffer, widened[buffer])
    old, result = info.write.buffer, _grown(rewriter, [info.write], extents)

    def load(node: ir.TensorLoad) -> Any:
        if node.source.same_as(old):
            return tirx.BufferLoad(result, node.indices)
        indices = [substitute(index, clamped) for index in node.indices]
        return tirx.BufferLoad(widened.get(node.source, node.source), indices)

    def redirect(store: tirx.BufferStore) -> tirx.BufferStore:
        value = tvm_ffi.structural_map(store.value, (ir.TensorLoad, load))
        return tirx.BufferStore(result, value, store.indices)

    axes = [Axis(a.var, extents.get(n, a.extent), a.is_reduction) for n, a in enumerate(info.axes)]
    init = None if info.node.init is None else redirect(info.node.init)
    rewriter.block(str(info.node.name_hint), axes, redirect(info.node.body), init)
    if old not in set(func.params):
        return rewriter.finish({old: result})  # Its consumers read only the part they know of.
    rewriter.fill(old, lambda *index: result[index], f"{old.name}_cropped")
    return rewriter.finish()


def _clamped(rewriter: Rewriter, axis: Axis, plan: Plan) -> Any:
    """TVM overflows in bounding a minimum with an open size. Hidden, it stands for any row.

    An intrinsic has to see which row it reads.
    """
    row = tirx.Min(axis.var, rewriter.index(axis.extent) - 1)
    return barrier(row) if axis.is_open and not plan.intrinsic else row


def _grown(rewriter: Rewriter, accesses: list[Access], extents: dict[int, int]) -> ir.Var:
    """A buffer like that of `accesses`, large enough for their axes to run over `extents`."""
    first = accesses[0]
    reach = {axis.var: extents.get(n, axis.extent) for n, axis in enumerate(first.block_axes)}

    def size(dim: int) -> int:
        old, indices = first.shape[dim], [access.indices[dim] for access in accesses]
        if not any(extents.keys() & access.dim_axes[dim] for access in accesses):
            return old
        ends = (evaluate(index, {var: n - 1 for var, n in reach.items()}) + 1 for index in indices)
        typical = max(old, *map(int, ends))
        if not isinstance(old, OpenExtent) and not any(_is_open(reach, x) for x in indices):
            return typical
        last = {var: rewriter.index(extent) - 1 for var, extent in reach.items()}
        needed = functools.reduce(tirx.max, (substitute(index, last) + 1 for index in indices))
        return OpenExtent(sym.Analyzer().simplify(needed), typical)

    shape = list(map(size, range(len(first.shape))))
    return rewriter.buffer(f"{first.buffer.name}_padded", shape, first.dtype)


def _is_open(extents: dict[ir.Var, int], index: Any) -> bool:
    return any(isinstance(extents.get(var), OpenExtent) for var in find(index, ir.Var))


def _copy_with_zeros(rewriter: Rewriter, source: ir.Var, copy: ir.Var) -> None:
    def value(*index: Any) -> Any:
        dims = zip(index, source.shape, copy.shape, strict=True)
        inside = [i < size for i, size, grown in dims if not tvm_ffi.structural_equal(grown, size)]
        zero = tirx.const(0, source.dtype)
        return (
            tirx.if_then_else(tirx.all(*inside), source[index], zero) if inside else source[index]
        )

    rewriter.fill(copy, value)
