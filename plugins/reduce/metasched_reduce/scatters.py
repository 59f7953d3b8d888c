"""Sharing a scatter among the threads, with the same result as on one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx

from metasched.rules import Block, Choice, CpuTarget, Rewriter, Rule, Scatter, Schedule, find

from . import nests
from .nests import LAUNCH_WORK, PARALLEL, SERIAL, loop, loops, renamed

_BATCHES = {64: 1, 256: 3, 1024: 1}


class PartitionScatter(Rule):
    """Give each thread a range of a scatter's places, and the terms that fall in it.

        for u:                           for each range of y, in parallel:
            y[at[u]] += x[u]      ->         for each batch of u:
                                                 list those whose at[u] is in the range
                                                 y[at[u]] += x[u] for the listed ones

    Every place gets its terms in their order, so no run differs from another. Listing first leaves
    no branch to mispredict, and so lets the loads of many rows overlap.
    """

    name = "partition-scatter"

    def rewrite(self, sch: Schedule) -> None:
        for block in sch.blocks() if isinstance(sch.target, CpuTarget) else ():
            if block.node is not None and Scatter.of(block.node):
                self._partition(sch, block)

    def _partition(self, sch: Schedule, block: Block) -> None:
        scatter, target = Scatter.of(block.node), sch.target
        assert scatter and isinstance(target, CpuTarget)
        result, label = scatter.store.buffer, block.label
        writers = (x for x in sch.blocks() if x.node.writes[0].source.same_as(result))
        first, *_ = others = [x for x in writers if x is not block]
        info = sch.info(first)
        if (
            len(others) > 1
            or not info
            or sch.blocks().index(first) + 1 != sch.blocks().index(block)
        ):
            return
        if info.is_reduction or list(info.write.indices) != [axis.var for axis in info.axes]:
            return
        extents = list(map(sch.extent, sch.loops(block)))
        is_large = math.prod(extents) + info.iterations > LAUNCH_WORK
        has_tasks = math.prod(extents[: scatter.axis]) >= target.threads
        counts = {1: 1, target.threads: 1, 2 * target.threads: 1}
        counts[target.threads if is_large and not has_tasks else 1] = 6
        plan = _Plan(
            scatter,
            ranges=sch.sample(f"{label}.ranges", Choice(counts, counts.values())),
            batch=sch.sample(f"{label}.batch", Choice(_BATCHES, _BATCHES.values())),
            width=sch.sample(
                f"{label}.width", nests.widths(result.shape[-1], str(result.dtype), target, 2)
            ),
        )
        old = nests.with_producers_inlined(sch, first, info.node.body.value)
        place, update = (
            nests.with_producers_inlined(sch, block, x) for x in (scatter.place, plan.update)
        )

        def first_value(index: Sequence[Any]) -> Any:
            return renamed(old, {a.var: i for a, i in zip(info.axes, index, strict=True)})

        is_shared = target.threads > 1 and (is_large or plan.ranges > 1)
        nest = plan.nest(first_value, place, update, PARALLEL if is_shared else SERIAL)
        rewriter = Rewriter(sch.func, block.node, first.node)
        rewriter.nest(nests.opaque(rewriter.unused_name("partitioned"), nest))
        sch.rewrite(rewriter.finish())


class _Plan:
    """The axes are the outer ones, those that are listed, and those of a row, which has one place."""

    def __init__(self, scatter: Scatter, *, ranges: int, batch: int, width: int) -> None:
        self.ranges, self._batch, self._width = ranges, batch, width
        self._axes, self._axis, self._result = scatter.axes, scatter.axis, scatter.store.buffer
        moving = set(find(scatter.place, ir.Var))
        self._row = 1 + max(
            self._axis, *(n for n, x in enumerate(self._axes) if x.var in moving), 0
        )
        self._own = ir.Var("place", self._axes[self._axis].var.ty)
        self.update = scatter.at(self._own)

    def nest(
        self, first: Callable[[Sequence[Any]], Any], place: Any, update: tirx.Stmt, kind: Any
    ) -> tirx.Stmt:
        shape, axis = list(self._result.shape), self._axis
        share = (shape[axis] + (self.ranges - 1)) // self.ranges

        def task(index: list[Any]) -> tirx.Stmt:
            *outer, part = index
            low = part * share
            count = tirx.max(tirx.min(share, shape[axis] - low), 0)

            def start(at: list[Any]) -> tirx.Stmt:
                whole = [*outer, low + at[0], *at[1:]]
                return tirx.BufferStore(self._result, first(whole), whole)

            filling = self._in_vectors([count, *shape[axis + 1 :]], start)
            return tirx.stmt_seq(filling, self._updates(outer, low, low + count, place, update))

        return loops([*shape[:axis], tirx.const(self.ranges, share.ty)], task, kind)

    def _updates(
        self, outer: list[Any], low: Any, high: Any, place: Any, update: tirx.Stmt
    ) -> tirx.Stmt:
        extents, dtype = [axis.dom.extent for axis in self._axes], self._own.ty
        listed = extents[self._axis : self._row]
        total = math.prod(listed[1:], start=listed[0])
        numbers, places = (nests.local(name, self._batch, dtype) for name in ("numbers", "places"))
        count = nests.local("count", 1, dtype)
        found = tirx.BufferLoad(count, [0])

        def axes_at(number: Any, row: Sequence[Any] = ()) -> dict[ir.Var, Any]:
            index = list(row)
            for extent in listed[:0:-1]:
                index, number = [number % extent, *index], number // extent
            return dict(zip((x.var for x in self._axes), [*outer, number, *index], strict=False))

        def note(number: Any) -> tirx.Stmt:
            at = ir.Var("at", place.ty)
            is_own = tirx.And(at >= low.astype(at.ty), at < high.astype(at.ty))
            return tirx.stmt_seq(
                tirx.Bind(at, renamed(place, axes_at(number))),
                tirx.BufferStore(numbers, number, [found]),
                tirx.BufferStore(places, at.astype(dtype), [found]),
                tirx.BufferStore(count, found + is_own.astype(dtype), [0]),
            )

        def apply(n: Any) -> tirx.Stmt:
            number, own = tirx.BufferLoad(numbers, [n]), tirx.BufferLoad(places, [n])
            return self._in_vectors(
                extents[self._row :],
                lambda row: renamed(update, axes_at(number, row) | {self._own: own}),
            )

        def batch(n: Any) -> tirx.Stmt:
            start = n * self._batch
            noting = loop(tirx.min(total - start, self._batch), lambda k: note(start + k))
            body = tirx.BufferStore(count, tirx.const(0, dtype), [0]), noting, loop(found, apply)
            return nests.opaque("batch", tirx.stmt_seq(*body), [numbers, places, count])

        return loop((total + (self._batch - 1)) // self._batch, batch)

    def _in_vectors(self, extents: list[Any], body: Callable[[list[Any]], tirx.Stmt]) -> tirx.Stmt:
        if not extents:
            return body([])

        def row(outer: list[Any]) -> tirx.Stmt:
            def piece(start: Any, length: Any) -> tirx.Stmt:
                return nests.vector(length, lambda lane: body([*outer, start + lane]))

            return nests.in_pieces(extents[-1], self._width, piece)

        return loops(extents[:-1], row)
