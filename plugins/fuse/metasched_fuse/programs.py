"""One tile's work, as programs of fixed shape that any rule can schedule.

They see the tensors outside through windows, which look like small tensors of their own.
"""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from metasched import Workload
from metasched.rules import Axis, find, loop_nest, substitute

from .spans import Place, Region, Span, Tile, region_of, tile_of, union
from .stages import Read, Stage
from .streaming import Stream, with_end_guarded

_WORTH_A_COPY = 8  # Uses of each element.


@dataclass(frozen=True, eq=False)
class Window:
    """`buffer` stands for `region` of `source`, less its dimensions of extent 1."""

    buffer: ir.Var
    source: ir.Var
    region: Region
    is_reused: bool = False

    @functools.cached_property
    def variables(self) -> frozenset[ir.Var]:
        """Those that move it."""
        return frozenset(find([x for span in self.region for x, _ in span.origin], ir.Var))


class Programs:
    """`start`, then `step` and `carry` for each chunk, and then `finish`."""

    def __init__(self, stream: Stream, sizes: Sequence[int], constants: Collection[ir.Var]) -> None:
        tile = tile_of(stream, sizes)
        if tile.chunks and tile.chunks.is_ragged:
            stream = with_end_guarded(stream)
            tile = tile_of(stream, sizes)
        self.tile, self._dtype = tile, stream.results[0].axes[0].var.ty
        self._own = {x: self._window(x, region) for x, region in tile.regions.items()}
        self.results = [self._own[stage.buffer] for stage in stream.results]
        self.states = [self._own[each.state].buffer for each in stream.running]
        self._views = self._outer_windows(tile)
        self.inputs = list(dict.fromkeys(self._views.values()))
        self.constants = {x.buffer for x in self.inputs if x.source in constants}
        self.rows = self._sharing_loop()
        """The loop whose iterations share the most, so that it pays to prepare that ahead."""

        early = self._early()
        # As results, those that are read in several places are safe from being inlined there.
        stages = *stream.step, *stream.finish
        readers = Counter(read.buffer for stage in stages for read in stage.distinct_reads)
        turned = {x.buffer for x in stream.step if stream.carried and x.is_transposition}
        stored = [w.buffer for x, w in self._own.items() if readers[x] > 1 or x in turned]
        updated = [self._own[each.updated.buffer].buffer for each in stream.running]
        kept = [*(window.buffer for window in self.results), *stored]
        self.workloads = {}
        if stream.finish:
            self.workloads["finish"] = workload_of(map(self._nest, stream.finish), kept, early)
        if stream.running:
            self.workloads |= {
                "start": workload_of(map(self._nest, stream.start), self.states),
                "step": workload_of(map(self._nest, stream.step), [*updated, *kept], early),
                "carry": workload_of(map(_filling, self.states, updated), self.states),
            }

    def _window(self, source: ir.Var, region: Region, *, is_reused: bool = False) -> Window:
        extents = [span.extent for span in region if span.extent > 1] or [1]
        shape = [tirx.const(extent, self._dtype) for extent in extents]
        buffer = tirx.decl_buffer(shape, source.dtype, f"{source.name}_tile", layout=None)
        return Window(buffer, source, region, is_reused)

    def _outer_windows(self, tile: Tile) -> dict[Read, Window]:
        """Neighbouring reads share one. Each column of a table of points gets its own."""
        keys: dict[Read, Any] = {}
        regions: dict[Any, Region] = {}
        reused = set()
        for stage in tile.stream.stages:
            place = tile.places[stage]
            for read in (read for read in stage.reads if read.buffer not in tile.regions):
                own = region_of(read, place, through_clamps=False)
                anchors = [(x.origin, x.start if x.extent == 1 else None) for x in own]
                key = keys[read] = read.buffer, *anchors
                regions[key] = union(regions.get(key, own), own, read.buffer)
                idle = (span.extent for var, span in place.items() if var not in read.variables)
                if max(idle, default=1) >= _WORTH_A_COPY:
                    reused.add(key)
        windows = {k: self._window(k[0], x, is_reused=k in reused) for k, x in regions.items()}
        return {read: windows[key] for read, key in keys.items()}

    def _sharing_loop(self) -> ir.Var | None:
        shared = [x for x in self.inputs if x.is_reused and x.buffer not in self.constants]
        counters = [x.counter for x in self.tile.loops if x.is_open or x.steps > 1]
        return next((c for c in counters[::-1] if any(c not in x.variables for x in shared)), None)

    def _early(self) -> set[ir.Var]:
        """The windows that rules should take as constants, and so pack whole."""
        rows = self.rows if self.tile.stream.time is None else self.tile.stream.time
        shared = {x.buffer for x in self.inputs if rows is not None and rows not in x.variables}
        known = {x.source for x in self.inputs if x.buffer in shared | self.constants}
        for stage in (*self.tile.stream.step, *self.tile.stream.finish):
            if stage.sources <= known:
                if stage.over:
                    return self.constants  # All would seem constant.
                known.add(stage.buffer)
        return shared | self.constants

    def _nest(self, stage: Stage) -> tirx.Stmt:
        place, dtype = self.tile.places[stage], self._dtype
        axes = {
            axis.var: Axis(ir.Var(axis.var.name, dtype), place[axis.var].extent, axis.is_reduction)
            for axis in (*stage.axes, *stage.over)
            if place[axis.var].extent > 1
        }
        local = {var: axes[var].var if var in axes else tirx.const(0, dtype) for var in place}
        whole = {
            var: (span.first(dtype) + local[var]).astype(var.ty) for var, span in place.items()
        }
        windows = {read: self._views.get(read) or self._own[read.buffer] for read in stage.reads}
        loads = {read.load: _load(read, x, place, local, whole) for read, x in windows.items()}
        value = tvm_ffi.structural_map(stage.value, (ir.TensorLoad, loads.__getitem__))
        value = substitute(value, whole)
        spatial = [axes[x.var] for x in stage.axes if x.var in axes]
        spatial = spatial or [Axis(ir.Var("v_unit", dtype), 1, is_reduction=False)]
        over = [axes[x.var] for x in stage.over if x.var in axes]
        buffer, indices, init = self._own[stage.buffer].buffer, [axis.var for axis in spatial], None
        if stage.combine:
            value = stage.combine(tirx.BufferLoad(buffer, indices), value)
            init = tirx.BufferStore(buffer, stage.init, indices)
        store = tirx.BufferStore(buffer, value, indices)
        return loop_nest(str(stage.buffer.name), [*spatial, *over], store, init)


programs = functools.lru_cache(maxsize=32)(Programs)


def _load(read: Read, window: Window, place: Place, local: Any, whole: Any) -> Any:
    dtype, indices = window.buffer.shape[0].ty, []
    for dim, (own, span) in enumerate(zip(region_of(read, place), window.region, strict=True)):
        form = read.forms[dim]
        if span.extent == 1:
            continue
        if form is not None and own.origin == span.origin:
            steps = [(local[var], place[var].start, n) for var, n in form.items() if var in place]
            offset = form.get(None, 0) + sum(start * n for _, start, n in steps) - span.start
            indices.append(sum((i * n for i, _, n in steps), tirx.const(0, dtype)) + offset)
            continue
        index = substitute(read.load.indices[dim], whole).astype(dtype) - span.first(dtype)
        if any(place.get(var, Span(1)).origin for var in find(read.load.indices[dim], ir.Var)):
            index = tirx.max(tirx.min(index, span.extent - 1), 0)  # A tile may reach past the end.
        indices.append(index)
    return tirx.BufferLoad(window.buffer, indices or [tirx.const(0, dtype)])


def copying(window: Window) -> tuple[Workload, ir.Var]:
    """A program that copies it to a buffer of its own, and that buffer."""
    old = window.buffer
    copy = tirx.decl_buffer(old.shape, old.dtype, f"{old.name}_copy", layout=None)
    return workload_of([_filling(copy, old)], [copy]), copy


def _filling(buffer: ir.Var, source: ir.Var) -> tirx.Stmt:
    axes = [Axis(ir.Var(f"v_i{n}", x.ty), int(x), False) for n, x in enumerate(buffer.shape)]
    indices = [axis.var for axis in axes]
    store = tirx.BufferStore(buffer, tirx.BufferLoad(source, indices), indices)
    return loop_nest(str(buffer.name), axes, store)


def workload_of(
    nests: Iterable[tirx.Stmt],
    results: Collection[ir.Var],
    constants: Collection[ir.Var] = (),
    sizes: Mapping[str, int] | None = None,
) -> Workload:
    """`sizes` has a typical value for each open size that the nests may have."""
    body = tirx.stmt_seq(*nests)
    written = {store.buffer for store in find(body, tirx.BufferStore)}
    bound = {loop.loop_var for loop in find(body, tirx.For)} | {x.var for x in find(body, tirx.Let)}
    bound |= {axis.var for block in find(body, s_tir.SBlock) for axis in block.iter_vars}
    free = [var for var in dict.fromkeys(find(body, ir.Var)) if var not in bound]
    inner = [var for var in free if var in written and var not in set(results)]
    params = sorted((var for var in free if var not in set(inner)), key=written.__contains__)
    root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=inner)
    func = tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root))
    workload = Workload.of(func, name="tile", sizes=sizes or (), trusts_indices=True)
    workload = workload.for_sizes([sizes]) if sizes else workload
    pairs = zip(workload.func.params, workload.arguments, strict=True)
    return workload.with_constants(argument.name for var, argument in pairs if var in constants)
