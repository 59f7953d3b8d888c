"""A group's kernel: a team for each tile, which takes its chunks in turn.

for blockIdx, threadIdx:
    fetch and compute what is the same for every chunk
    start
    for each chunk that is not all masked:  fetch, step, carry
    finish
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvm import ir, s_tir, tirx

from metasched.rules import GpuTarget, Rewriter, find, substitute

from ..frames import Window
from ..spans import Span, TileLoop, span_of
from ..stages import Stage
from ..streaming import Running
from ..windows import Rebinding, all_of
from .layout import Layout, rows_of
from .loops import guarded
from .memory import with_allocations
from .products import Products
from .threads import Threads


def add_kernel(rewriter: Rewriter, layout: Layout, saved: Mapping[ir.Var, ir.Var]) -> None:
    """With several parts, `saved` has the tensor to which each state goes in place of `finish`."""
    frame, team = layout.frame, layout.team
    block, thread, part = (ir.Var(name, frame.dtype) for name in ("block", "thread", "part"))
    loops = [*_in_launch_order(layout), TileLoop(part, team.parts, 1)]
    tiles, size = math.prod(loop.count for loop in loops), team.block_threads
    if team.threads == 1:
        number, blocks = block * size + thread, (tiles + (size - 1)) // size
        body = guarded(_Body(layout, thread * 0, loops, saved).whole(), [number < tiles])
    else:
        body, number, blocks = _Body(layout, thread, loops, saved).whole(), block, tiles
    counters = {}
    for loop in reversed(loops):
        counters[loop.counter] = number if loop is loops[0] else number % loop.count
        number //= loop.count
    if layout.stream.is_masked:  # With a causal mask, the last rows take the longest.
        counters[loops[0].counter] = loops[0].count - 1 - counters[loops[0].counter]
    reads = [all_of(x) for x in dict.fromkeys(window.source for window in frame.inputs)]
    writes = list(map(all_of, saved.values() or (window.source for window in frame.results)))
    node = s_tir.SBlock(
        [], reads, writes, rewriter.unused_name("group"), substitute(body, counters)
    )
    threads = _bound(thread, size, "threadIdx.x", s_tir.SBlockRealize([], True, node))
    marks = {"pragma_auto_unroll_max_step": 0, "pragma_unroll_explicit": 0}  # nvcc unrolls.
    rewriter.nest(_bound(block, blocks, "blockIdx.x", threads, marks))


def _in_launch_order(layout: Layout) -> list[TileLoop]:
    """Neighbouring blocks share their inputs. Under a mask, they take equally long instead."""
    loops, cut = layout.frame.tile.loops, rows_of(layout.stream)
    if cut is None or layout.team.threads == 1:
        return list(loops)
    result = layout.stream.results[0].buffer
    rows = {key for key, _ in layout.frame.tile.regions[result][cut.dims[result]].origin}
    return sorted(loops, key=lambda loop: (loop.counter in rows) != layout.stream.is_masked)


def _bound(var: ir.Var, extent: Any, tag: str, body: tirx.Stmt, marks: Any = None) -> tirx.For:
    axis, zero = (
        tirx.IterVar(None, ir.Var(tag, var.ty), tirx.IterVar.ThreadIndex, tag),
        tirx.const(0, var.ty),
    )
    return tirx.For(var, zero, zero + extent, tirx.ForKind.THREAD_BINDING, body, axis, marks)


class _Body:
    def __init__(
        self, layout: Layout, thread: Any, loops: Sequence[TileLoop], saved: Mapping[ir.Var, ir.Var]
    ) -> None:
        frame, self._layout, self._part = layout.frame, layout, loops[-1].counter
        own = Span(1, 0, frozenset([(self._part, 1)]))
        self._saved = {
            state: Window(frame.own[state].buffer, tensor, (own, *frame.own[state].region))
            for state, tensor in saved.items()
        }
        windows, chunks = [*frame.inputs, *frame.results, *self._saved.values()], frame.tile.chunks
        rebinding = Rebinding(windows, [*loops, *filter(None, [chunks])], chunks)
        self._threads = threads = Threads(layout, thread, rebinding)
        self._products = layout.team.unit and Products(threads, layout.team.unit)
        self._in_place = {x.chunk: x for x in layout.stream.running if layout.is_in_place(x)}
        for chunk, each in self._in_place.items():
            assert chunk
            threads.registers[chunk.buffer] = threads.registers[each.state]

    def whole(self) -> tirx.Stmt:
        layout, stream, memory = self._layout, self._layout.stream, self._threads.memory
        fixed = [stage for stage in stream.step if stage not in layout.varying]
        before = self._stages([*fixed, *stream.start])
        step = [*self._stages(x for x in stream.step if x not in fixed), *self._carried()]
        after = [*self._gathered(), *self._finished()]
        fetches = self._fetches()
        ahead = [fetch for window, fetch in fetches.items() if layout.chunk in window.variables]
        parts = memory.in_order([*(x for x in fetches.values() if x not in ahead), *before])
        rings = _written(ahead) if layout.team.depth > 1 else []
        if stream.running:
            parts += [*memory.barrier(), self._chunks(ahead, step, rings)]
        parts += memory.in_order(after)
        used = set(find(parts, ir.Var)).difference(rings)
        body = with_allocations([x for x in memory.buffers if x in used], parts)
        # TVM takes all dynamic shared memory for one buffer, and would add far more barriers.
        return tirx.AttrStmt(0, "hand_threaded", 1, body)

    def _fetches(self) -> dict[Window, tirx.Stmt]:
        threads = self._threads

        def fetch(window: Window) -> tirx.Stmt:
            tile, shape = threads.tiles[window], list(map(int, window.buffer.shape))
            return threads.fetched(window, shape, lambda *at: (tile.buffer, [tile.offset(at)]))

        return (
            self._products.fetches if self._products else {x: fetch(x) for x in self._layout.staged}
        )

    def _chunks(
        self, fetches: list[tirx.Stmt], step: list[tirx.Stmt], rings: list[ir.Var]
    ) -> tirx.Stmt:
        """With `rings`, the back end runs the fetches ahead, and each step follows a barrier."""
        layout, memory = self._layout, self._threads.memory
        marks = {"disable_unroll": 1}
        if rings:
            marks[GpuTarget.FETCH_AHEAD] = layout.team.depth
            parts = [*fetches, *memory.in_order(step)]
        else:
            parts = [*memory.in_order([*fetches, *step]), *memory.barrier()]
        number, (first, end) = ir.Var("chunk", layout.frame.dtype), self._range()
        body = substitute(with_allocations(rings, parts), {layout.chunk: first + number})
        zero = self._threads.loops.number(0)
        return tirx.For(number, zero, end - first, tirx.ForKind.SERIAL, body, None, marks)

    def _range(self) -> tuple[Any, Any]:
        """The team's first chunk, and the one after its last."""
        layout, tile, dtype = self._layout, self._layout.frame.tile, self._layout.frame.dtype
        assert tile.chunks
        first, end = tirx.const(0, dtype), tile.chunks.count
        each = [
            [span_of(form, tile.places[x.chunk]) for form in x.unmasked if x.chunk]
            for x in layout.stream.running
        ]
        for span in (x for x in dict.fromkeys(each[0]) if all(x in others for others in each)):
            slope = dict(span.origin).get(layout.chunk, 0)
            most = substitute(span.first(dtype), {layout.chunk: first * 0}) + (span.extent - 1)
            if slope < 0:
                end = tirx.min(end, most // -slope + 1)
            elif slope > 0:
                first = tirx.max(first, 0 - most // slope)
        if (parts := layout.team.parts) > 1:
            count = (tirx.max(end - first, 0) + (parts - 1)) // parts
            first += self._part * count
            end = tirx.min(end, first + count)
        return first, end

    def _stages(self, stages: Iterable[Stage]) -> list[tirx.Stmt]:
        skipped = {each.updated for each in self._in_place.values()}
        return [x for stage in stages if stage not in skipped for x in self._stage(stage)]

    def _stage(self, stage: Stage) -> Iterator[tirx.Stmt]:
        layout, threads = self._layout, self._threads
        if stage not in layout.shares:
            yield threads.spread(stage)
            return
        yield from self._reduced(stage) if stage.combine else [threads.elementwise(stage)]
        if stage.is_result or stage.buffer in layout.published:
            yield threads.handed_on(stage, layout.frame.own[stage.buffer])

    def _reduced(self, stage: Stage) -> Iterator[tirx.Stmt]:
        layout, threads, each = self._layout, self._threads, self._in_place.get(stage)
        if each and each.row is not None:
            yield self._state(each, each.updated.value.a)
        if self._products and stage in layout.products:
            waits = not (each and layout.sums_only)
            yield from self._products.computed(stage, adds=each is not None, waits=waits)
            return
        if each is None:
            yield threads.assigned(stage, lambda _: stage.init)
        yield threads.accumulated(stage)
        if layout.is_combined(stage):
            yield from threads.combined(stage, stage.combine)

    def _state(self, each: Running, part: Any) -> tirx.Stmt:
        """Set it to a part of the formula for its next value."""
        threads, stage = self._threads, each.updated

        def store(element: Any) -> tirx.Stmt:
            buffer, indices = threads.register(stage, element)
            value = buffer[tuple(indices)] if part is None else threads.value(stage, element, part)
            return tirx.BufferStore(threads.registers[each.state], value, indices)

        return threads.for_each(stage, self._layout.register_axes(stage), store)

    def _carried(self) -> Iterator[tirx.Stmt]:
        for each in self._layout.stream.running:
            if each.chunk not in self._in_place:
                yield self._state(each, None)
            if each.state in self._layout.published and not self._layout.is_deferred(each):
                yield self._threads.handed_on(each.first, self._layout.frame.own[each.state])

    def _gathered(self) -> Iterator[tirx.Stmt]:
        for each in filter(self._layout.is_deferred, self._layout.stream.running):
            assert each.chunk
            yield from self._threads.combined(each.first, each.chunk.combine)
            if each.state in self._layout.published:
                yield self._threads.handed_on(each.first, self._layout.frame.own[each.state])

    def _finished(self) -> Iterable[tirx.Stmt]:
        if not self._saved:
            return self._stages(self._layout.stream.finish)
        running = self._layout.stream.running
        return (self._threads.handed_on(each.first, self._saved[each.state]) for each in running)


def _written(statements: Sequence[tirx.Stmt]) -> list[ir.Var]:
    return list(dict.fromkeys(store.buffer for store in find(statements, tirx.BufferStore)))
