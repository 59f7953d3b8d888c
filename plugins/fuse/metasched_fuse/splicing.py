"""Putting a tile's scheduled programs under the loops over tiles and chunks.

Each loop nest goes as far out as what it reads allows. So weights are packed ahead of time, and
attention's keys once for all the queries:

    for head, chunk:  pack the keys
    for head, rows:
        start
        for chunk, unless it is all masked:  step, carry
        finish
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, s_tir, tirx

from metasched import Workload
from metasched.rules import Rewriter, find, substitute

from .frames import Window
from .programs import Programs, copying
from .spans import TileLoop, span_of
from .windows import Rebinding, all_of

Scheduler = Callable[[str, Workload], tirx.PrimFunc]
"""Has the other rules schedule a program, under a name."""

_BEFORE, _INSIDE, _AFTER = range(3)
_PHASES = {"start": _BEFORE, "step": _INSIDE, "carry": _INSIDE, "finish": _AFTER}
_VARYING = "an input"


@dataclass(eq=False)
class _Nest:
    statement: tirx.Stmt
    phase: int
    """Where it runs, relative to the loop over chunks."""
    used: set[ir.Var] = field(init=False)
    written: set[ir.Var] = field(init=False)

    def __post_init__(self) -> None:
        blocks = find(self.statement, s_tir.SBlock)
        self.written = {region.source for block in blocks for region in block.writes}
        self.used = set(find(self.statement, ir.Var))


def splice(rewriter: Rewriter, programs: Programs, schedule: Scheduler) -> None:
    tile = programs.tile
    loops = [*tile.loops, *filter(None, [tile.chunks])]
    rebinding = Rebinding([*programs.inputs, *programs.results], loops, tile.chunks)
    nests, scratch = _scheduled(programs, schedule, rebinding)
    causes = _causes(nests, programs, loops)
    ahead = [nest for nest in nests if _can_run_ahead(causes[nest], programs, loops)]
    within = [nest for nest in nests if nest not in ahead]
    kept: set[ir.Var] = set()
    for nest in ahead:
        own = [loop for loop in loops if loop.counter in causes[nest]]
        elsewhere = set().union(*(other.used for other in nests if other is not nest))
        for buffer in (x for x in scratch if x in nest.written & elsewhere and x not in kept):
            rebinding.keep(buffer, own, rewriter)
            kept.add(buffer)
        private = [x for x in scratch if x in nest.written and x not in kept]
        rewriter.nest(opaque(own, rebinding(nest.statement), private, rewriter, is_parallel=True))

    parts: list[list[tirx.Stmt]] = [[], [], []]
    for nest in within:
        is_invariant = nest.phase == _INSIDE and loops[-1].counter not in causes[nest]
        parts[_BEFORE if is_invariant else nest.phase].append(rebinding(nest.statement))
    if tile.chunks:
        steps = tirx.stmt_seq(*parts[_INSIDE])
        parts[_INSIDE] = [opaque([tile.chunks], steps, [], rewriter, False, _counts(programs))]
    used = set().union(*(nest.used for nest in within))
    body = tirx.stmt_seq(*(statement for part in parts for statement in part))
    private = [buffer for buffer in scratch if buffer in used and buffer not in kept]
    # A thread takes neighbouring tiles, which should share the most.
    ordered = sorted(tile.loops, key=lambda loop: loop.counter is programs.rows)
    rewriter.nest(opaque(ordered, body, private, rewriter, is_parallel=True))


def _scheduled(
    programs: Programs, schedule: Scheduler, rebinding: Rebinding
) -> tuple[list[_Nest], list[ir.Var]]:
    """The programs' loop nests in order, and all their buffers that are not windows."""
    nests: list[_Nest] = []
    buffers: list[ir.Var] = []
    for name, phase in _PHASES.items():
        if name in programs.workloads:
            func = schedule(name, programs.workloads[name])
            nests += [_Nest(nest, phase) for nest in _nests(func)]
            buffers += [*func.body.block.alloc_buffers, *filter(tirx.is_buffer_var, func.params)]
    for window in filter(rebinding.is_awkward, programs.inputs):
        buffers += _copy_first(window, nests, schedule, rebinding.is_masked(window))
    windows = {window.buffer for window in (*programs.inputs, *programs.results)}
    return nests, [buffer for buffer in dict.fromkeys(buffers) if buffer not in windows]


def _nests(func: tirx.PrimFunc) -> list[tirx.Stmt]:
    body = func.body.block.body
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _copy_first(
    window: Window, nests: list[_Nest], schedule: Scheduler, is_masked: bool
) -> list[ir.Var]:
    """For an intrinsic, or where many loads would be strided or masked. Gives the new buffer."""
    readers = [nest for nest in nests if window.buffer in nest.used]
    blocks = [block for nest in readers for block in find(nest.statement, s_tir.SBlock)]
    is_matched = any(
        x.source.source.same_as(window.buffer) for b in blocks for x in b.match_buffers
    )
    is_reduced = any(
        any(axis.iter_type == tirx.IterVar.CommReduce for axis in block.iter_vars)
        and any(region.source.same_as(window.buffer) for region in block.reads)
        for block in blocks
    )
    is_packed = all(
        set(filter(tirx.is_buffer_var, nest.used)) <= {window.buffer, *nest.written}
        for nest in readers
    )
    if not is_matched and not (window.is_reused and (is_reduced or (is_masked and not is_packed))):
        return []
    workload, copy = copying(window)
    (statement,) = _nests(schedule("copy", workload))
    for nest in readers:
        nests[nests.index(nest)] = _Nest(
            substitute(nest.statement, {window.buffer: copy}), nest.phase
        )
    nests.insert(0, _Nest(statement, readers[0].phase))
    return [copy]


def _causes(
    nests: Sequence[_Nest], programs: Programs, loops: Sequence[TileLoop]
) -> dict[_Nest, set[Any]]:
    """The loop counters that each nest's results depend on, and whether on any input."""
    every = {_VARYING, *(loop.counter for loop in loops)}
    causes: defaultdict[Any, set[Any]] = defaultdict(set, {x: {x} for x in every})
    for window in programs.inputs:
        causes[window.buffer] |= window.variables & every
        causes[window.buffer] |= {_VARYING} if window.buffer not in programs.constants else set()
    results = (window.buffer for window in programs.results)
    causes.update({buffer: set(every) for buffer in (*programs.states, *results)})
    found: dict[_Nest, set[Any]] = {}
    while True:  # A reduction's first values may be written by a nest of their own.
        before = sum(map(len, found.values()))
        for nest in nests:
            found[nest] = set().union(*(causes[var] for var in nest.used if var in causes))
            for buffer in nest.written:
                causes[buffer] |= found[nest]
        if sum(map(len, found.values())) == before:
            return found


def _can_run_ahead(causes: set[Any], programs: Programs, loops: Sequence[TileLoop]) -> bool:
    is_fixed = not any(loop.is_open and loop.counter in causes for loop in loops)
    is_shared = programs.rows is not None and programs.rows not in causes
    return is_shared or (is_fixed and _VARYING not in causes)


def _counts(programs: Programs) -> Any:
    """Whether any term of the chunk escapes the mask."""
    tile = programs.tile
    if tile.chunks is None or not tile.stream.is_masked:
        return True
    dtype, tests = tile.chunks.counter.ty, {}
    for each in tile.stream.running:
        assert each.chunk is not None
        spans = tuple(span_of(form, tile.places[each.chunk]) for form in each.unmasked)
        tests[spans] = tirx.all(*(span.first(dtype) + span.extent > 0 for span in spans))
    return tirx.any(*tests.values())


def opaque(
    loops: Sequence[TileLoop],
    body: tirx.Stmt,
    private: Collection[ir.Var],
    rewriter: Rewriter,
    is_parallel: bool = False,
    predicate: Any = True,
) -> tirx.Stmt:
    """`body` as one block, which keeps the rules from scheduling it again."""
    axes = {x.counter: ir.Var(f"v_{x.counter.name}", x.counter.ty) for x in loops}
    counters = {x.counter: ir.Var(x.counter.name, x.counter.ty) for x in loops}
    blocks, inside = find(body, s_tir.SBlock), set(private)
    inside |= {x for b in blocks for x in (*b.alloc_buffers, *(m.buffer for m in b.match_buffers))}
    reads, writes = (
        [
            all_of(x)
            for x in dict.fromkeys(r.source for b in blocks for r in getattr(b, side))
            if x not in inside
        ]
        for side in ("reads", "writes")
    )
    domains = [
        tirx.IterVar(
            ir.Range(tirx.const(0, x.counter.ty), x.count), axes[x.counter], tirx.IterVar.DataPar
        )
        for x in loops
    ]
    name = rewriter.unused_name("_".join(["group", *(str(x.counter.name) for x in loops)]))
    block = s_tir.SBlock(domains, reads, writes, name, substitute(body, axes), None, list(private))
    guard = predicate if predicate is True else substitute(predicate, counters)
    nest: tirx.Stmt = s_tir.SBlockRealize(list(counters.values()), guard, block)
    for loop in reversed(loops):
        kind = tirx.ForKind.PARALLEL if is_parallel else tirx.ForKind.SERIAL
        nest = tirx.For(
            counters[loop.counter], tirx.const(0, loop.counter.ty), loop.count, kind, nest
        )
    return nest
