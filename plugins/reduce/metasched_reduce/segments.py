"""Reducing runs of rows whose ends come from data, as an embedding bag's do."""

import math
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Block, Choice, CpuTarget, Rewriter, Rule, Schedule, Segments, find

from . import nests
from .nests import LAUNCH_WORK, PARALLEL, SERIAL, loop, loops, renamed

_LINE_BYTES = 64
_DISTANCES = {0: 1, 16: 1, 48: 3, 96: 1}


class ReduceSegments(Rule):
    """Reduce each segment in registers, a few vectors of columns at a time.

    The segments go to the threads, and each is reduced in the order of its rows. Rows that are
    looked up are fetched some steps ahead.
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
        widths = nests.widths(columns, str(result.dtype), target, 4)
        rows = nests.with_producers_inlined(sch, block, segments.rows)
        lookups = [x for x in find(rows.body, ir.TensorLoad) if find(x.indices, ir.TensorLoad)]
        distances = Choice(_DISTANCES, _DISTANCES.values()) if lookups else Choice([0])
        plan = _Plan(
            segments,
            rows,
            lookups,
            width=sch.sample(f"{block.label}.width", widths),
            distance=sch.sample(f"{block.label}.ahead", distances),
        )

        def segment(outer: list[Any]) -> tirx.Stmt:
            return nests.in_pieces(columns, plan.width, lambda *where: plan.piece(outer, *where))

        work = max(math.prod(tensor.shape) for tensor in sch.workload.tensors)
        kind = PARALLEL if target.most_threads > 1 and work > LAUNCH_WORK else SERIAL
        rewriter = Rewriter(sch.func, block.node)
        nest = loops(extents[:-1] or extents, segment, kind)
        rewriter.nest(nests.opaque(rewriter.unused_name("reduced"), nest))
        sch.rewrite(rewriter.finish())


@dataclass(frozen=True, eq=False)
class _Plan:
    segments: Segments
    rows: tirx.For
    """That of `segments`, with its producers inlined."""
    lookups: list[ir.TensorLoad]
    width: int
    distance: int

    def piece(self, outer: list[Any], start: Any, length: Any) -> tirx.Stmt:
        """Of one segment, `length` columns from `start`."""
        result, rows = self.segments.first.buffer, self.rows
        total, low = nests.local("total", self.width, result.dtype), ir.Var("low", rows.min.ty)

        def axes_at(lane: Any) -> dict[ir.Var, Any]:
            return dict(
                zip((x.var for x in self.segments.axes), [*outer, start + lane], strict=False)
            )

        def set_to(value: Any, row: Any = low) -> tirx.Stmt:
            def store(lane: Any) -> tirx.Stmt:
                own = tirx.BufferLoad(total, [lane])
                swap = ir.TensorLoad, lambda x: own if x.source.same_as(result) else x
                new = renamed(
                    tvm_ffi.structural_map(value, swap), axes_at(lane) | {rows.loop_var: row}
                )
                return tirx.BufferStore(total, new, [lane])

            return nests.vector(length, store)

        def step(n: Any) -> tirx.Stmt:
            later = {rows.loop_var: tirx.min(low + n + self.distance, self.segments.length - 1)}
            lines = range(0, getattr(length, "value", 1), _LINE_BYTES // result.dtype.itemsize)
            wanted = [renamed(x, axes_at(lane) | later) for x in self.lookups for lane in lines]
            fetches = map(_prefetch, wanted if self.distance else ())
            return tirx.stmt_seq(*fetches, set_to(rows.body.value, low + n))

        def put(lane: Any) -> tirx.Stmt:
            index = list(axes_at(lane).values())
            return tirx.BufferStore(result, tirx.BufferLoad(total, [lane]), index)

        body = tirx.stmt_seq(
            tirx.Bind(low, renamed(rows.min, axes_at(0))),
            set_to(self.segments.first.value),
            loop(renamed(rows.extent, axes_at(0)), step),
            nests.vector(length, put),
        )
        return nests.opaque("segment", body, [total])


def _prefetch(load: ir.TensorLoad) -> tirx.Stmt:
    address = tirx.call_intrin("handle", "tirx.address_of", load)
    return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 3, 1))
