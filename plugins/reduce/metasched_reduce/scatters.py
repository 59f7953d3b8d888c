"""Sharing a scatter among the threads, with the same result as on one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from metasched.rules import (
    Block,
    BlockInfo,
    Choice,
    CpuTarget,
    Rewriter,
    Rule,
    Scatter,
    Schedule,
    find,
)

from . import nests
from .nests import LAUNCH_WORK, PARALLEL, SERIAL, in_vectors, loop, loops, renamed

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
            scatter = Scatter.of(block.node) if block.node is not None else None
            if scatter and (first := _first_values(sch, block, scatter.store.buffer)):
                self._partition(sch, block, scatter, first)

    def _partition(self, sch: Schedule, block: Block, scatter: Scatter, first: Block) -> None:
        target, info, result = sch.target, sch.info(first), scatter.store.buffer
        assert info and isinstance(target, CpuTarget)
        extents, row = list(map(sch.extent, sch.loops(block))), _first_axis_of_rows(scatter)
        is_large = math.prod(extents) + info.iterations > LAUNCH_WORK
        has_tasks = math.prod(extents[: scatter.axis]) >= target.threads
        # To list a single number costs as much as to add it, unless its place is in no cache.
        is_quick = math.prod(extents[row:]) == 1 and 4 * info.iterations < target.l2_bytes
        counts = {1: 1, target.threads: 1, 2 * target.threads: 1}
        counts[target.threads if is_large and not has_tasks and not is_quick else 1] = 6

        def sample(name: str, choice: Choice[int]) -> int:
            return sch.sample(f"{block.label}.{name}", choice)

        ranges, own = sample("ranges", Choice(counts, counts.values())), _variable(scatter)
        partition = _Partition(
            scatter,
            info,
            nests.with_producers_inlined(sch, first, info.node.body.value),
            nests.with_producers_inlined(sch, block, scatter.place),
            nests.with_producers_inlined(sch, block, scatter.at(own)),
            own=own,
            ranges=ranges,
            batch=sample("batch", Choice(_BATCHES, _BATCHES.values())) if ranges > 1 else None,
            width=sample("width", nests.widths(result.shape[-1], str(result.dtype), target, 2)),
        )
        nest = partition.nest(PARALLEL if ranges > 1 or (is_large and has_tasks) else SERIAL)
        rewriter = Rewriter(sch.func, block.node, first.node)
        rewriter.nest(nests.opaque(rewriter.unused_name("partitioned"), nest))
        sch.rewrite(rewriter.finish())


def _first_values(sch: Schedule, scatter: Block, result: ir.Var) -> Block | None:
    """The block just before it, if that fills its result elementwise."""
    blocks = sch.blocks()
    before = blocks[: blocks.index(scatter)][-1:]
    info = sch.info(before[0]) if before else None
    if info is None or info.is_reduction or not info.write.buffer.same_as(result):
        return None
    return before[0] if list(info.write.indices) == [axis.var for axis in info.axes] else None


def _first_axis_of_rows(scatter: Scatter) -> int:
    """From there on, the terms of a row share their place."""
    moving = {scatter.axes[scatter.axis].var, *find(scatter.place, ir.Var)}
    return 1 + max(n for n, axis in enumerate(scatter.axes) if axis.var in moving)


def _variable(scatter: Scatter) -> ir.Var:
    return ir.Var("place", scatter.axes[scatter.axis].var.ty)


@dataclass(frozen=True, eq=False)
class _Partition:
    scatter: Scatter
    start: BlockInfo
    first: Any
    """Over the axes of `start`."""
    place: Any
    update: tirx.BufferStore
    """With `own` for the place."""
    own: ir.Var
    ranges: int
    batch: int | None
    """With None, nothing is listed."""
    width: int

    def nest(self, kind: Any) -> tirx.Stmt:
        result, axis = self.scatter.store.buffer, self.scatter.axis
        shape = list(result.shape)
        share = (shape[axis] + (self.ranges - 1)) // self.ranges

        def task(index: list[Any]) -> tirx.Stmt:
            *outer, part = index
            low = part * share
            count = tirx.max(tirx.min(share, shape[axis] - low), 0)

            def start(at: list[Any]) -> tirx.Stmt:
                whole = [*outer, low + at[0], *at[1:]]
                values = dict(zip((x.var for x in self.start.axes), whole, strict=True))
                return tirx.BufferStore(result, renamed(self.first, values), whole)

            filling = in_vectors([count, *shape[axis + 1 :]], self.width, start)
            return tirx.stmt_seq(filling, self._updates(outer, low, low + count))

        return loops([*shape[:axis], tirx.const(self.ranges, share.ty)], task, kind)

    def _updates(self, outer: list[Any], low: Any, high: Any) -> tirx.Stmt:
        """Terms are numbered along the axes between the outer ones and those of a row."""
        axes, row = self.scatter.axes, _first_axis_of_rows(self.scatter)
        extents = [axis.dom.extent for axis in axes]
        most, *others = extents[self.scatter.axis : row]

        def axes_at(number: Any, within: Sequence[Any] = ()) -> dict[ir.Var, Any]:
            index = list(within)
            for extent in reversed(others):
                index, number = [number % extent, *index], number // extent
            return dict(zip((x.var for x in axes), [*outer, number, *index], strict=False))

        def placed(number: Any, then: Any) -> tirx.Stmt:
            at = ir.Var("at", self.place.ty)
            is_own = tirx.And(at >= low.astype(at.ty), at < high.astype(at.ty))
            finding = tirx.Bind(at, renamed(self.place, axes_at(number)))
            return tirx.stmt_seq(finding, then(number, at.astype(self.own.ty), is_own))

        def apply(number: Any, place: Any) -> tirx.Stmt:
            def element(within: list[Any]) -> tirx.Stmt:
                return renamed(self.update, axes_at(number, within) | {self.own: place})

            return in_vectors(extents[row:], self.width, element)

        def at_once(number: Any, place: Any, is_own: Any) -> tirx.Stmt:
            return tirx.IfThenElse(is_own, apply(number, place), None)

        total = math.prod(others, start=most)
        if self.batch is None:
            return loop(total, lambda number: placed(number, at_once))
        return self._by_lists(total, self.batch, placed, apply)

    def _by_lists(self, total: Any, batch: int, placed: Any, apply: Any) -> tirx.Stmt:
        dtype = self.own.ty
        entries, count = nests.local("entries", 2 * batch, dtype), nests.local("count", 1, dtype)
        found, listed = tirx.BufferLoad(count, [0]), ir.Var("listed", dtype)

        def note(number: Any, place: Any, is_own: Any) -> tirx.Stmt:
            return tirx.stmt_seq(
                tirx.BufferStore(entries, number, [2 * found]),
                tirx.BufferStore(entries, place, [2 * found + 1]),
                tirx.BufferStore(count, found + is_own.astype(dtype), [0]),
            )

        def one(n: Any) -> tirx.Stmt:
            body = tirx.stmt_seq(
                tirx.BufferStore(count, tirx.const(0, dtype), [0]),
                loop(tirx.min(total - n * batch, batch), lambda k: placed(n * batch + k, note)),
                tirx.Bind(listed, found),
                loop(
                    listed,
                    lambda k: apply(*(tirx.BufferLoad(entries, [2 * k + m]) for m in (0, 1))),
                ),
            )
            return nests.opaque("batch", body, [entries, count])

        return loop((total + (batch - 1)) // batch, one)
