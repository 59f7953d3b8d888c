"""Keeping a tile of a recurrence's state in the cache for all its steps."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import ir, s_tir, tirx

from metasched.rules import (
    Block,
    Choice,
    CpuTarget,
    Rewriter,
    Rule,
    Schedule,
    constant,
    find,
    steps_in,
    substitute,
)

from . import groups, layouts
from .groups import Group
from .sizes import tilings
from .spans import shape_of
from .stages import Stage, stage_of
from .streaming import Running, Stream
from .tiling import compute_by_tiles

_FULL_ROWS = 6  # With fewer rows, a product waits for its weights.
_LAUNCH_WORK = 60_000  # Operations that one core does in the time of a parallel launch.


class TileRecurrence(Rule):
    """Run all the steps of a recurrence on one tile of its state, and the tiles in parallel.

        for t:                       for each tile of h, in parallel:
            h = f(h, x[t])      ->       for t:
            y[t] = g(h)                      h_tile = f(h_tile, x[t, tile])
                                             y[t, tile] = g(h_tile)

    Tiles cut only the axes that no step mixes, such as a batch or independent channels. Where that
    leaves too little for each thread, as in an LSTM on one sequence, the threads share each step.
    The space's other rules schedule the step.
    """

    name = "tile-recurrence"

    def rewrite(self, sch: Schedule) -> None:
        for block in sch.blocks() if isinstance(sch.target, CpuTarget) else ():
            if stream := _stream(sch, block.node):
                self._tile(sch, block, stream)

    def _tile(self, sch: Schedule, block: Block, stream: Stream) -> None:
        target, label = sch.target, block.label
        assert isinstance(target, CpuTarget)
        usual = tilings(_placed(stream, lambda _, choice: choice.default), target)
        if usual.cost(usual.default) == math.inf:
            sch.decline("a tile would need all of an open axis")
            return
        stream = _placed(stream, lambda n, choice: sch.sample(f"{label}.place{n}", choice))
        choice = layouts.turning(stream, target.lanes(str(stream.running[0].state.dtype)))
        if choice and sch.sample(f"{label}.turn", choice):
            stream = layouts.turned(stream)
        shares = target.threads > 1 and sch.sample(f"{label}.share", _sharing(stream, target))
        rewriter = Rewriter(sch.func, block.node)
        compute_by_tiles(sch, self.name, label, stream, rewriter, shares_tiles=shares)
        sch.rewrite(rewriter.finish())


def _stream(sch: Schedule, block: s_tir.SBlock) -> Stream | None:
    """None unless it is a recurrence, whose every loop nest is a plain stage."""
    nests = list(block.body.seq) if isinstance(block.body, tirx.SeqStmt) else []
    loop = next(filter(_is_over_steps, nests), None)
    if loop is None or block.iter_vars:
        return None
    step, at = loop.body.block, nests.index(loop)
    time, own = step.iter_vars[0].var, set(block.alloc_buffers)
    start, body, finish = (
        _stages(sch, part, own, time) for part in (nests[:at], step.body.seq, nests[at + 1 :])
    )
    if start is None or body is None or finish is None:
        return None
    states = {first.buffer for first in start}
    inner = {stage.buffer: stage for stage in body if stage.buffer not in states}
    carries = {stage.buffer: inner.get(stage.copied) for stage in body if stage.buffer in states}
    running = [Running(x.buffer, x, y) for x in start if (y := carries.get(x.buffer))]
    if not start or len(running) < len(start) or {x.buffer for x in body[-len(start) :]} != states:
        return None
    return Stream(finish, tuple(inner.values()), tuple(running), sch.extent(loop), time=time)


def _is_over_steps(nest: tirx.Stmt) -> bool:
    if not isinstance(nest, tirx.For) or not isinstance(nest.body, s_tir.SBlockRealize):
        return False
    step = nest.body.block
    return (
        step in steps_in(nest) and constant(nest.min) == 0 and isinstance(step.body, tirx.SeqStmt)
    )


def _stages(
    sch: Schedule, nests: Iterable[tirx.Stmt], own: set[ir.Var], time: ir.Var
) -> Group | None:
    found = []
    for nest in nests:
        blocks = find(nest, s_tir.SBlock)
        info = sch.info(blocks[0]) if len(blocks) == 1 else None
        if info is None:
            return None
        store = info.node.body
        if time.same_as(store.indices[0]) and info.axes[0].extent == 1 and not info.is_reduction:
            is_plain = list(store.indices[1:]) == [axis.var for axis in info.axes[1:]]
            unit = info.axes[0].var  # In a tile, it runs along the rounds.
            value = substitute(store.value, {unit: tirx.const(0, unit.ty)})
            stage = Stage(store.buffer, info.axes, value) if is_plain else None
        else:
            stage = stage_of(info)
        if stage is None:
            return None
        found.append(dataclasses.replace(stage, is_result=stage.buffer not in own))
    return tuple(found)


def _placed(stream: Stream, pick: Callable[[int, Choice[str]], str]) -> Stream:
    """With each stage of the step inlined, or computed for the tile."""
    step, updated = stream.step, {each.updated.buffer for each in stream.running}
    for number, stage in reversed(list(enumerate(stream.step))):
        if not stage.is_result and stage.buffer not in updated:
            choice = groups.placements(step, stage.buffer, may_be_whole=False)
            step = groups.placed(step, stage.buffer, pick(number, choice)) if choice else step
    stages, running = {stage.buffer: stage for stage in step}, []
    for each in stream.running:  # What only copies a stage is that stage.
        own = stages[each.updated.buffer]
        source = stages.get(own.copied)
        if source and source.buffer not in updated:
            updated.add(source.buffer)
            own = stages.pop(own.buffer) and source
        running.append(dataclasses.replace(each, updated=own))
    return dataclasses.replace(stream, step=tuple(stages.values()), running=tuple(running))


def _sharing(stream: Stream, target: CpuTarget) -> Choice[bool]:
    """Whether the threads should share each step, and not each take tiles of their own."""
    rows = math.prod(getattr(cut.extent, "typical", cut.extent) for cut in stream.cuts)
    work = sum(stage.size * stage.terms * (1 + stage.operations) for stage in stream.step)
    weights = 4 * sum(map(_shared_elements, stream.step, [stream] * len(stream.step)))
    is_starved = rows < _FULL_ROWS * target.threads and weights > target.l2_bytes // 2
    pays = work > _LAUNCH_WORK and (rows < target.threads or is_starved)
    return Choice([True, False], [4, 1] if pays else [1, 8])


def _shared_elements(stage: Stage, stream: Stream) -> int:
    """Of the tensors that every tile of it reads whole, at every step."""
    moving: Sequence[Any] = [
        stream.time,
        *(stage.axes[x.dims[stage.buffer]].var for x in stream.cuts if stage.buffer in x.dims),
    ]
    fixed = {read.buffer for read in stage.reads if read.variables.isdisjoint(moving)}
    return sum(math.prod(n or 1 for n in shape_of(buffer)) for buffer in fixed)
