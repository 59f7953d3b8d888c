"""Reducing runs of rows whose ends come from data, as an embedding bag's do."""

import math
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Block, CpuTarget, Rewriter, Rule, Schedule, Segments

from . import nests
from .nests import LAUNCH_WORK, PARALLEL, SERIAL, loop, loops, renamed


class ReduceSegments(Rule):
    """Reduce each segment in registers, a few vectors of columns at a time.

    The segments go to the threads. Each is reduced in the order of its rows.
    """

    name = "reduce-segments"

    def rewrite(self, sch: Schedule) -> None:
        for block in sch.blocks() if isinstance(sch.target, CpuTarget) else ():
            if block.node is not None and (segments := Segments.of(block.node)):
                self._reduce(sch, block, segments)

    def _reduce(self, sch: Schedule, block: Block, segments: Segments) -> None:
        target, result = sch.target, segments.first.buffer
        assert isinstance(target, CpuTarget)
        extents = [axis.dom.extent for axis in segments.axes]
        columns = extents[-1] if len(extents) > 1 else tirx.const(1, extents[0].ty)
        width = sch.sample(
            f"{block.label}.width", nests.widths(columns, str(result.dtype), target, 4)
        )
        rows = nests.with_producers_inlined(sch, block, segments.rows)

        def piece(outer: list[Any], start: Any, length: Any) -> tirx.Stmt:
            total = nests.local("total", width, result.dtype)

            def axes_at(lane: Any) -> dict[ir.Var, Any]:
                return dict(
                    zip((x.var for x in segments.axes), [*outer, start + lane], strict=False)
                )

            def set_to(value: Any, **more: Any) -> tirx.Stmt:
                def store(lane: Any) -> tirx.Stmt:
                    own = tirx.BufferLoad(total, [lane])
                    swap = ir.TensorLoad, lambda x: own if x.source.same_as(result) else x
                    values = axes_at(lane) | {rows.loop_var: row for row in more.values()}
                    new = renamed(tvm_ffi.structural_map(value, swap), values)
                    return tirx.BufferStore(total, new, [lane])

                return nests.vector(length, store)

            def put(lane: Any) -> tirx.Stmt:
                index = list(axes_at(lane).values())
                return tirx.BufferStore(result, tirx.BufferLoad(total, [lane]), index)

            low = ir.Var("low", rows.min.ty)
            body = tirx.stmt_seq(
                tirx.Bind(low, renamed(rows.min, axes_at(0))),
                set_to(segments.first.value),
                loop(
                    renamed(rows.extent, axes_at(0)), lambda n: set_to(rows.body.value, row=low + n)
                ),
                nests.vector(length, put),
            )
            return nests.opaque("segment", body, [total])

        def segment(outer: list[Any]) -> tirx.Stmt:
            return nests.in_pieces(columns, width, lambda *where: piece(outer, *where))

        work = max(math.prod(tensor.shape) for tensor in sch.workload.tensors)
        kind = PARALLEL if target.threads > 1 and work > LAUNCH_WORK else SERIAL
        rewriter = Rewriter(sch.func, block.node)
        nest = loops(extents[:-1] or extents, segment, kind)
        rewriter.nest(nests.opaque(rewriter.unused_name("reduced"), nest))
        sch.rewrite(rewriter.finish())
