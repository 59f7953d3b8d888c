"""Reductions along contiguous memory, on a processor."""

import contextlib
import math
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.backends import barrier
from metasched.rules import (
    Axis,
    Block,
    BlockInfo,
    Choice,
    CpuTarget,
    Loop,
    Reject,
    Rewriter,
    Role,
    Rule,
    Schedule,
    divisors,
    rounded_up,
)

_MIN_LENGTH = 8
_FOLD = 4
_SHARE_FOR_A_THREAD = 1 << 15  # Elements. Less is done before a second thread has started.


class VectorReduction(Rule):
    """Keep a partial result in each vector lane, and in each thread where results are few.

        for k: s += x[k]    ->    for k0: partial[0:64] += x[64 * k0 : 64 * k0 + 64]
                                  then 64 partial results fold to 16, to 4, and to s

    This changes the order of a floating-point sum, as every library does.
    """

    name = "vector-reduction"

    def plan(self, sch: Schedule, block: Block) -> None:
        info = sch.info(block)
        if isinstance(sch.target, CpuTarget) and info and sch.axis_loops(block) and _run(info):
            sch.claim(block)

    def prepare(self, sch: Schedule, block: Block) -> None:
        info, loops, target = sch.info(block), sch.axis_loops(block), sch.target
        if not sch.own_plan(block) or not info or not loops or not isinstance(target, CpuTarget):
            return
        if not (run := _run(info)):  # Another rule has since laid its operand out anew.
            return
        rest = [axis for axis in (*info.spatial_axes, *info.reduction_axes) if axis not in run]
        length = math.prod(info.axes[axis].extent for axis in run)
        lanes = target.lanes(info.write.dtype)
        is_open = info.axes[run[0]].is_open
        shares = sch.sample("threads", Choice([1]) if is_open else _shares(info, length, target))
        width = sch.sample("width", _widths(max(length // shares, lanes * is_open), lanes))
        is_ragged = is_open or length % (shares * width)
        if len(run) == 1 and is_ragged and _pad(sch, info, run[0], shares * width):
            loops = sch.axis_loops(block) or []
        elif is_open:
            return  # Some partial results might get no term.
        with contextlib.suppress(Reject):  # TVM factors only the reductions that it knows commute.
            sch.reorder(*(loops[axis] for axis in (*rest, *run)))
            loop = sch.fuse(*(loops[axis] for axis in run))
            if shares > 1:
                block = _factor(sch, block, sch.split(loop, [shares, None])[0])
                loop = sch.loops(block)[-1]
            for partials in _folds(width, lanes):
                _factor(sch, block, sch.split(loop, [None, partials])[1])
                loop = sch.loops(block)[-1]

    def finish(self, sch: Schedule, block: Block) -> None:
        """Give the loops their roles, now that the block has found its place."""
        plan, info = sch.own_plan(block), sch.info(block)
        if not plan or not info:
            return
        moves, own = sch.loop_axes(block), sch.own_loops(block)
        reducing = [loop for loop in own if moves[loop].intersection(info.reduction_axes)]
        lanes = [loop for loop in own if plan.vector_axis in moves[loop] and loop not in reducing]
        if lanes and reducing:
            sch.reorder(*(loop for loop in own if loop not in lanes), *lanes)
            plan.roles[Role.LANE] = lanes[-1:]
        plan.roles[Role.REDUCTION] = reducing


def _pad(sch: Schedule, info: BlockInfo, axis: int, multiple: int) -> bool:
    """Add terms that change nothing. A split's predicate would keep the block from being moved."""
    store, init, old = info.node.body, info.node.init, info.axes[axis]
    update = store.value
    if init is None or not isinstance(init.value, tirx.IntImm | tirx.FloatImm):
        return False
    is_sum = isinstance(update, tirx.Add) and init.value.value == 0
    if not (is_sum or isinstance(update, tirx.Max | tirx.Min)):
        return False
    if not isinstance(update.a, ir.TensorLoad) or not update.a.source.same_as(store.buffer):
        return False
    rewriter, axes = Rewriter(sch.func, info.node), list(info.axes)
    axes[axis] = Axis(old.var, rounded_up(old.extent, multiple), is_reduction=True)
    term = _reading_whole_rows(update.b, old) if old.is_open else update.b
    term = tirx.if_then_else(old.var < rewriter.index(old.extent), term, init.value)
    padded = tirx.BufferStore(store.buffer, type(update)(update.a, term), store.indices)
    rewriter.block(str(info.node.name_hint), axes, padded, init)
    sch.rewrite(rewriter.finish())
    return True


def _reading_whole_rows(term: Any, axis: Axis) -> Any:
    """As TVM sees it. Its bounds for a padded open axis are too tangled to schedule around."""

    def hidden(load: ir.TensorLoad) -> Any:
        indices = [barrier(i) if i.same_as(axis.var) else i for i in load.indices]
        return tirx.BufferLoad(load.source, indices)

    return tvm_ffi.structural_map(term, (ir.TensorLoad, hidden))


def _factor(sch: Schedule, block: Block, loop: Loop) -> Block:
    """Partial results along a new last dimension. They are lanes if `loop` is the innermost."""
    is_lanes = loop is sch.loops(block)[-1]
    partial = sch.rfactor(loop, len(block.node.writes[0].region))
    info = sch.info(partial)
    assert info is not None
    (new_axis,) = info.write.dim_axes[-1]
    sch.claim(partial, vector_axis=new_axis if is_lanes else None)
    return partial


def _run(info: BlockInfo) -> list[int]:
    """The reduction axes, outermost first, that together walk the operands element by element."""
    run: list[int] = []
    length = 1
    while True:
        following = [
            axis
            for axis in info.reduction_axes
            if axis not in run
            and {read.stride(axis) for read in info.reads} - {0} == {length}
            and all(bool(r.stride(axis)) == bool(r.stride(a)) for r in info.reads for a in run)
        ]
        if following and info.axes[following[0]].is_open:  # It cannot be fused with others.
            return run if length >= _MIN_LENGTH else following[:1] * (not run)
        if not following:
            return run if length >= _MIN_LENGTH else []
        run.insert(0, following[0])
        length *= info.axes[following[0]].extent


def _shares(info: BlockInfo, length: int, target: CpuTarget) -> Choice[int]:
    """Into how many parts to split each sum, for the threads that time it or for many."""
    results = math.prod(info.axes[axis].extent for axis in info.spatial_axes)
    many = min(target.most_threads // results, length // _SHARE_FOR_A_THREAD)
    weights = {1: float(_SHARE_FOR_A_THREAD)}
    for threads in (target.threads * (results < target.threads), many):
        if threads > 1 and length >= threads * 256:
            even = max(d for d in divisors(length) if d <= threads)
            shares = even if 2 * even > threads else threads
            weights[shares] = info.iterations / (1 if threads == many else shares) + 1
    return Choice(weights, weights.values())


def _widths(length: int, lanes: int) -> Choice[int]:
    """Never more than `length`: TVM leaves a partial result with no term uninitialised."""
    widths = [w for w in (lanes * n for n in (1, 2, 4, 8)) if w <= length]
    widths = widths or [1 << (length.bit_length() - 1)]
    # More vectors hide the latency of an addition, and take longer to fold.
    cycles = [length / w * max(4, w / lanes) + 4 * w / lanes for w in widths]
    fit = [1 if length % w == 0 else length / (math.ceil(length / w) * w) for w in widths]
    return Choice(widths, [f * (min(cycles) / c) ** 4 for f, c in zip(fit, cycles, strict=True)])


def _folds(width: int, lanes: int) -> list[int]:
    return sorted({width, min(width, lanes), min(width, lanes, _FOLD)}, reverse=True)
