"""One tile's work, as programs of fixed shape that any rule can schedule."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from tvm import ir, s_tir, tirx

from metasched import Workload
from metasched.rules import Axis, find, loop_nest

from .frames import Frame, Window
from .stages import Stage


class Programs:
    """`start`, then `step` and `carry` for each chunk, and then `finish`."""

    def __init__(self, frame: Frame, constants: Collection[ir.Var]) -> None:
        self._frame, self._own, stream = frame, frame.own, frame.stream
        self.tile, self.inputs, self.results = frame.tile, frame.inputs, frame.results
        self.states = [self._own[each.state].buffer for each in stream.running]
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
        place, dtype = self.tile.places[stage], self._frame.dtype
        axes = {
            axis.var: Axis(ir.Var(axis.var.name, dtype), place[axis.var].extent, axis.is_reduction)
            for axis in (*stage.axes, *stage.over)
            if place[axis.var].extent > 1
        }
        value = self._frame.value(stage, {var: axis.var for var, axis in axes.items()})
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
