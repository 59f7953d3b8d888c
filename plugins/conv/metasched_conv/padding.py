"""Skipping the taps of a window that lie wholly in the padding."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from metasched.rules import (
    Access,
    Block,
    BlockInfo,
    Choice,
    CpuTarget,
    Role,
    Rule,
    Schedule,
    evaluate,
    find,
    is_call,
    substitute,
)

_WORTH_A_BRANCH = 0.04  # The share of the steps that are skipped.


class SkipPadding(Rule):
    """Leave out the steps of a convolution in which a whole register tile reads only zeros.

        for tap: ...    ->    for tap: if 3 <= 2 * plane + tap < 19: ...

    That is a tenth of the work where an axis is not much longer than the window.
    """

    name = "skip-padding"
    takes_open_sizes = False

    def polish(self, sch: Schedule) -> None:
        if not isinstance(sch.target, CpuTarget):
            return
        guards: dict[ir.Var, Any] = {}
        for block in sch.blocks():
            for loop, test in _guards(sch, block):
                if sch.sample(f"{block.label}.{len(guards)}", Choice([True, False], [4, 1])):
                    guards[loop] = tirx.And(guards[loop], test) if loop in guards else test

        def guarded(loop: tirx.For) -> tirx.For:
            if loop.loop_var not in guards:
                return loop
            body = tirx.IfThenElse(guards[loop.loop_var], loop.body, None)
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

        if guards:
            sch.rewrite(
                sch.func.with_body(tvm_ffi.structural_map(sch.func.body, (tirx.For, guarded)))
            )


def _guards(sch: Schedule, block: Block) -> Iterator[tuple[ir.Var, Any]]:
    """The variable of a loop over taps, and when its body has anything to add."""
    plan, info = sch.plan_of(block), sch.info(block)
    if not plan or not plan.roles[Role.REDUCTION] or not info or info.node.init is not None:
        return
    if not (tests := [test for read in _factors(sch, info) for test in _inside(sch, block, read)]):
        return
    bindings = zip((axis.var for axis in info.axes), sch.realize(block).iter_values, strict=True)
    in_loops, moves, own = dict(bindings), sch.loop_axes(block), sch.own_loops(block)
    for test in (substitute(each, in_loops) for each in tests):
        loops = [loop for loop in moves if loop.node.loop_var in set(find(test, ir.Var))]
        taps = loops[-1] if loops else None
        if taps not in own or not taps.is_serial or taps.node.annotations:
            continue
        grid = np.ix_(*(np.arange(sch.extent(loop)) for loop in loops))
        passes = evaluate(test, {x.node.loop_var: at for x, at in zip(loops, grid, strict=True)})
        if moves[taps] <= set(info.reduction_axes) and 1 - np.mean(passes) >= _WORTH_A_BRANCH:
            yield taps.node.loop_var, test


def _factors(sch: Schedule, info: BlockInfo) -> list[Access]:
    """The reads that make a step add nothing, where they are zero. Weights are finite."""
    update = info.node.body.value
    if not isinstance(update, tirx.Add) or not isinstance(update.b, tirx.Mul):
        return []
    if not isinstance(update.a, ir.TensorLoad) or not update.a.source.same_as(info.write.buffer):
        return []
    loads = [x for x in (update.b.a, update.b.b) if isinstance(x, ir.TensorLoad)]
    has_weights = any(sch.is_constant(x.source) for x in loads)
    return [Access(x.source, tuple(x.indices), info.axes) for x in loads if has_weights]


def _inside(sch: Schedule, block: Block, read: Access) -> Iterator[Any]:
    """For each padded dimension that it slides along: that `read` is not in the padding."""
    writers = filter(None, map(sch.info, sch.producers(block)))
    pads = [x for x in writers if x.write.buffer.same_as(read.buffer)]
    if len(pads) != 1 or not is_call(pads[0].node.body.value, "if_then_else"):
        return
    (pad,) = pads
    condition, _, filler = pad.node.body.value.args
    if not isinstance(filler, tirx.FloatImm | tirx.IntImm) or filler.value != 0:
        return
    for position, axis in enumerate(pad.axes):
        own = [x for x in _conjuncts(condition) if set(find(x, ir.Var)) == {axis.var}]
        dim = pad.write.dim_of(position)
        if own and dim is not None and len(read.dim_axes[dim]) > 1:
            yield substitute(functools.reduce(tirx.And, own), {axis.var: read.indices[dim]})


def _conjuncts(test: Any) -> list[Any]:
    return [*_conjuncts(test.a), *_conjuncts(test.b)] if isinstance(test, tirx.And) else [test]
