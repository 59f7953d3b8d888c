"""Keeping a tile of a recurrence's state in the cache for all its steps."""

import dataclasses
import math
from collections.abc import Callable, Iterable

from tvm import s_tir, tirx

from metasched.rules import (
    Choice,
    CpuTarget,
    Rewriter,
    Rule,
    Schedule,
    find,
    substitute,
)

from . import groups, layouts
from .cycles import cpu_tilings
from .gpu import planning
from .groups import Group
from .spans import shape_of
from .stages import Stage, stage_of
from .steps import Loop, compute_by_steps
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
    The space's other rules schedule the step. On a GPU, a block of threads has each tile.
    """

    name = "tile-recurrence"

    def rewrite(self, sch: Schedule) -> None:
        for block in sch.blocks():
            if loop := Loop.of(block.node):
                rewriter = Rewriter(sch.func, block.node)
                if stream := self._in_tiles(sch, block.label, loop):
                    compute_by_tiles(sch, self.name, block.label, stream, rewriter)
                elif isinstance(sch.target, CpuTarget):
                    compute_by_steps(sch, self.name, block.label, loop, rewriter)
                else:
                    continue
                sch.rewrite(rewriter.finish())

    def _in_tiles(self, sch: Schedule, label: str, loop: Loop) -> Stream | None:
        """None if it has no tiles, or if the threads are to share each step."""
        target, stream = sch.target, _stream(sch, loop)
        if stream is None:
            return None
        usual = _placed(stream, lambda _, choice: choice.default)
        if not isinstance(target, CpuTarget):
            return usual if planning.usual_tilings(sch, usual).is_possible else None
        if not cpu_tilings(usual, target).is_possible:
            return None
        if sch.sample(f"{label}.share", _sharing(usual, target)):
            return None
        stream = _placed(stream, lambda n, choice: sch.sample(f"{label}.place{n}", choice))
        choice = layouts.turning(stream, target.lanes(str(stream.running[0].state.dtype)))
        return layouts.turned(stream) if choice and sch.sample(f"{label}.turn", choice) else stream


def _stream(sch: Schedule, loop: Loop) -> Stream | None:
    """None unless its every loop nest is a plain stage."""
    start, body, finish = (_stages(sch, loop, x) for x in (loop.before, loop.step, loop.after))
    if start is None or body is None or finish is None:
        return None
    states = {first.buffer for first in start}
    inner = {stage.buffer: stage for stage in body if stage.buffer not in states}
    carries = {stage.buffer: inner.get(stage.copied) for stage in body if stage.buffer in states}
    running = [Running(x.buffer, x, y) for x in start if (y := carries.get(x.buffer))]
    if not start or len(running) < len(start) or {x.buffer for x in body[-len(start) :]} != states:
        return None
    step, length = tuple(inner.values()), sch.extent(loop.steps)
    return Stream(finish, step, tuple(running), length, time=loop.time)


def _stages(sch: Schedule, loop: Loop, nests: Iterable[tirx.Stmt]) -> Group | None:
    found = []
    for nest in nests:
        blocks = find(nest, s_tir.SBlock)
        info = sch.info(blocks[0]) if len(blocks) == 1 else None
        if info is None:
            return None
        store = info.node.body
        if loop.time.same_as(store.indices[0]) and info.axes[0].extent == 1:
            is_plain = list(store.indices[1:]) == [axis.var for axis in info.axes[1:]]
            unit = info.axes[0].var  # In a tile, it runs along the rounds.
            value = substitute(store.value, {unit: tirx.const(0, unit.ty)})
            is_plain &= not info.is_reduction
            stage = Stage(store.buffer, info.axes, value) if is_plain else None
        else:
            stage = stage_of(info)
        if stage is None:
            return None
        found.append(dataclasses.replace(stage, is_result=stage.buffer not in loop.own))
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
            del stages[own.buffer]
            own = source
        running.append(dataclasses.replace(each, updated=own))
    return dataclasses.replace(stream, step=tuple(stages.values()), running=tuple(running))


def _sharing(stream: Stream, target: CpuTarget) -> Choice[bool]:
    """Whether the threads should share each step, and not each take tiles of their own."""
    rows = math.prod(getattr(cut.extent, "typical", cut.extent) for cut in stream.cuts)
    work = sum(stage.size * stage.terms * (1 + stage.operations) for stage in stream.step)
    weights = 4 * sum(_shared_elements(stage, stream) for stage in stream.step)
    is_starved = rows < _FULL_ROWS * target.threads and weights > target.l2_bytes // 2
    pays = work > _LAUNCH_WORK and (rows < target.threads or is_starved)
    return Choice([True, False], [4, 1] if pays else [1, 8])


def _shared_elements(stage: Stage, stream: Stream) -> int:
    """Of the tensors that every tile of it reads whole, at every step."""
    moving = [
        stream.time,
        *(stage.axes[x.dims[stage.buffer]].var for x in stream.cuts if stage.buffer in x.dims),
    ]
    fixed = {read.buffer for read in stage.reads if read.variables.isdisjoint(moving)}
    return sum(math.prod(n or 1 for n in shape_of(buffer)) for buffer in fixed)
