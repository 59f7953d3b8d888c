"""Which stages are computed together, and where each producer goes."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from tvm import ir, tirx

from metasched.rules import Block, Choice, Schedule, constant, find, is_call, substitute

from .stages import Read, Stage, factors_of, like, stage_of

Group = tuple[Stage, ...]
"""Producers first. Only the last ones, its results, are read from outside."""

INLINE, TILE, WHOLE = "inline", "tile", "whole"

_ONCE = 1.25  # Uses of each element. The edges of a stencil make it a little more than one.
_FREE_OPERATIONS = 9  # Repeating this many costs no more than a store and some loads.
_MAX_REPEATED_OPERATIONS = 160
_MAX_EXPRESSION = 600
_FEW_COMPONENTS = 4
_SHORT_SUM, _MAX_TERMS = 8, 32


def group_of(
    sch: Schedule, roots: Sequence[Block], takes: Callable[[Stage, Stage], bool]
) -> dict[Stage, Block]:
    """They and every producer that serves them alone, and that differs from tile to tile.

    `takes` can refuse a producer. It also gets the last root.
    """
    blocks = sch.blocks()
    writers = Counter(region.source for each in blocks for region in each.node.writes)
    if any(count > 1 for count in writers.values()):
        return {}
    members: dict[Stage, Block] = {}
    moving: dict[Stage, set[ir.Var]] = {}
    for block in reversed(blocks[: 1 + max(map(blocks.index, roots))]):
        stage = _stage(sch, block)
        is_private = set(sch.consumers(block)) <= set(members.values())
        if block in roots:
            if stage is None or not (is_private or len(roots) == 1):
                return {}
            varying = {axis.var for axis in stage.axes if axis.extent > 1}
        elif stage is None or sch.is_output(block) or not is_private:
            continue
        else:
            varying = {
                axis.var
                for consumer, read in _reads_of(stage, members)
                for axis, index in zip(stage.axes, read.load.indices, strict=True)
                if not moving[consumer].isdisjoint(find(index, ir.Var))
            }
        if block in roots or (varying and takes(stage, next(iter(members)))):
            members[stage], moving[stage] = block, varying
    return _with_results(dict(reversed(members.items())), roots)


def _with_results(members: dict[Stage, Block], roots: Sequence[Block]) -> dict[Stage, Block]:
    """A root that other stages read is computed for the tile like any of them, and copied out."""
    read = {buffer for stage in members for buffer in stage.sources}
    inner = {x.buffer: like(x.buffer, "inner") for x in members if members[x] in roots}
    inner = {buffer: own for buffer, own in inner.items() if buffer in read}
    producers, results = {}, {}
    for stage, block in members.items():
        new = replace(stage, value=substitute(stage.value, inner)) if inner else stage
        if stage.buffer in inner:
            producers[replace(new, buffer=inner[stage.buffer])] = block
            new = Stage(stage.buffer, stage.axes, stage.own(inner[stage.buffer]))
        if block in roots:
            results[replace(new, is_result=True)] = block
        else:
            producers[new] = block
    return producers | results


def producers_in(group: Group) -> Group:
    return tuple(stage for stage in group if not stage.is_result)


def _stage(sch: Schedule, block: Block) -> Stage | None:
    info = sch.info(block)
    stage = stage_of(info) if info and sch.axis_loops(block) else None
    return None if stage is None or (stage.reads and sch.is_constant(stage.buffer)) else stage


def is_shared(group: Group) -> bool:
    """Whether one of its stages serves several results."""
    served = {stage.buffer: {stage} for stage in group if stage.is_result}
    for stage in reversed(group):
        for source in stage.sources:
            served[source] = served.get(source, set()) | served[stage.buffer]
    return any(len(served[stage.buffer]) > 1 for stage in group)


def has_siblings(group: Group) -> bool:
    """Whether it has several results, and several products that all read one tensor."""
    sources = [stage.sources for stage in group if stage.is_product]
    is_several = len(sources) > 1 and len(group) - len(producers_in(group)) > 1
    return is_several and bool(frozenset.intersection(*sources))


def has_distances(group: Group) -> bool:
    """Whether it sums something other than products over all pairs of two operands' rows."""

    def is_plain(stage: Stage) -> bool:
        return all(form is not None and len(form) < 2 for x in stage.reads for form in x.forms)

    sums = (x for x in group if x.is_product and _is_outer_product(x) and is_plain(x))
    loads = (find(factor, ir.TensorLoad) for x in sums for factor in factors_of(x.value))
    return any(len({load.source for load in each}) > 1 for each in loads)


def is_stencil(group: Group) -> bool:
    """Whether a computed stage is read through a sliding window. Mere padding does not count."""
    for stage in producers_in(group):
        uses = _reads_of(stage, group)
        windows = [
            form for _, read in uses for form in read.forms + read.clamped if len(form or ()) > 1
        ]
        if windows and (stage.over or _has_arithmetic(stage)):
            return True
    return False


def is_pairwise(group: Group) -> bool:
    """Whether a stage combines all pairs of two operands, and another reduction goes with it."""
    return any(
        _is_outer_product(stage) and any(other.over for other in group if other is not stage)
        for stage in producers_in(group)
    )


def has_statistics(group: Group) -> bool:
    """Whether it reduces rows, and has a result that is larger than those reductions'."""
    return any(stage.over and stage.size < group[-1].size for stage in producers_in(group))


def is_long_reduction(group: Group) -> bool:
    """Whether it has one, along a single axis, and none that is a product."""
    sums = [stage for stage in group if stage.over]
    is_long = any(len(stage.over) == 1 and stage.terms > _MAX_TERMS for stage in sums)
    return is_long and not any(stage.is_product for stage in sums)


def _has_arithmetic(stage: Stage) -> bool:
    is_padding = is_call(stage.value, "if_then_else") and len(stage.distinct_reads) == 1
    return stage.operations > 0 and not is_padding


def _is_outer_product(stage: Stage) -> bool:
    axes = {axis.var for axis in stage.axes if axis.extent > 1}
    moved = [axes & read.variables for read in stage.reads]
    return bool(moved) and axes not in moved and set().union(*moved) == axes


def _reads_of(stage: Stage, group: Collection[Stage]) -> list[tuple[Stage, Read]]:
    return [
        (consumer, read)
        for consumer in group
        if stage.buffer in consumer.sources
        for read in consumer.distinct_reads
        if read.buffer.same_as(stage.buffer)
    ]


@functools.lru_cache(maxsize=256)
def placements(group: Group, buffer: ir.Var, *, may_be_whole: bool = True) -> Choice[str] | None:
    """For the producer of `buffer`, once its consumers are placed. None if it has left."""
    stage = next((stage for stage in group if stage.buffer.same_as(buffer)), None)
    if stage is None:
        return None
    if not stage.reads and not stage.over:
        return Choice([INLINE])
    reads = _reads_of(stage, group)
    uses = sum(consumer.size * consumer.terms for consumer, _ in reads) / stage.size
    operations = (stage.operations + bool(stage.over)) * stage.terms
    repeated = operations * (uses - 1)
    copies = max(Counter(x for x in group for r in x.reads if r.buffer.same_as(buffer)).values())
    weights = {TILE: 2.0}
    if may_be_whole and not any(axis.is_open for axis in stage.axes):
        weights[WHOLE] = 0.3
    is_short = stage.terms <= _MAX_TERMS and not any(axis.is_open for axis in stage.over)
    if is_short and repeated <= _MAX_REPEATED_OPERATIONS and operations * copies <= _MAX_EXPRESSION:
        is_cheap = repeated <= _FREE_OPERATIONS and not _is_best_stored(stage, group)
        pays = stage.terms <= _SHORT_SUM and (uses <= _ONCE or is_cheap)
        weights[INLINE] = 4.0 if pays else 1.0
    return Choice(weights, weights.values())


def _is_best_stored(stage: Stage, group: Group) -> bool:
    """An epilogue is stored in place of its reduction, and a branch would be taken at each use."""
    is_epilogue = any(other.over and other.buffer in stage.sources for other in group)
    is_clamped = any(any(read.clamped) for read in stage.reads)
    calls = find(stage.value, ir.Call)
    return is_epilogue or is_clamped or any(is_call(call, "if_then_else") for call in calls)


@functools.lru_cache(maxsize=256)
def placed(group: Group, buffer: ir.Var, placement: str) -> Group:
    (stage,) = (stage for stage in group if stage.buffer.same_as(buffer))
    if placement == INLINE:
        return tuple(other.reading(buffer, stage.at) for other in group if other is not stage)
    return group if placement == TILE else tuple(_without(group, stage))[::-1]


def _without(group: Group, gone: Stage) -> Iterator[Stage]:
    """From the root back. What a stage outside the group reads must be whole as well."""
    whole = {gone.buffer}
    for stage in reversed(group):
        if stage.buffer in whole:
            whole |= stage.sources
        else:
            yield stage


def by_components(group: Group) -> Group:
    """A long reduction for each of a few components, such as x, y and z, which fill no vector."""
    return tuple(part for stage in group for part in _components(stage))


def _components(stage: Stage) -> list[Stage]:
    *rows, last = stage.axes
    if not rows or last.is_open or not 1 < last.extent <= _FEW_COMPONENTS:
        return [stage]
    if len(stage.over) != 1 or not (stage.terms > _MAX_TERMS or stage.over[0].is_open):
        return [stage]
    whole, parts = stage.buffer, []
    for n in range(last.extent):
        buffer = tirx.decl_buffer(whole.shape[:-1], whole.dtype, f"{whole.name}_{n}", layout=None)
        term = substitute(stage.value, {last.var: tirx.const(n, last.var.ty)})
        parts.append(replace(stage, buffer=buffer, axes=tuple(rows), value=term, is_result=False))
    value = parts[-1].own(parts[-1].buffer)
    for n, part in enumerate(parts[:-1]):
        value = tirx.Select(last.var.equal(n), part.own(part.buffer), value)
    return [*parts, Stage(whole, stage.axes, value, is_result=stage.is_result)]


def placed_by_default(group: Group) -> Group:
    for stage in producers_in(group)[::-1]:
        if choice := placements(group, stage.buffer):
            group = placed(group, stage.buffer, choice.default)
    return group


def outweighs_its_boundary(group: Group) -> bool:
    """Whether the tensors between its stages are at least a third as large as all the others."""
    inner = {stage.buffer for stage in group}
    outer = {
        read.buffer: _elements(read.buffer) or stage.size * stage.terms // stage.reuse(read)
        for stage in group
        for read in stage.reads
        if read.buffer not in inner
    }
    boundary = sum(stage.size for stage in group if stage.is_result) + sum(outer.values())
    return 3 * sum(stage.size for stage in producers_in(group)) >= boundary


def _elements(buffer: ir.Var) -> int:
    """0 if it has an open size."""
    return math.prod(constant(extent) or 0 for extent in buffer.shape)


def is_float_sum(stage: Stage) -> bool:
    is_zero = isinstance(stage.init, tirx.FloatImm) and stage.init.value == 0
    return stage.combine is tirx.Add and is_zero
