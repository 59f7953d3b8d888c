"""Which thread of a team computes each element of a tile, and where it is kept.

Most stages are *dealt*: their rows go down the team, and one more axis goes across its lanes. A
thread keeps its elements in registers. What another thread reads goes to shared memory too.
A stage that has no rows, or that only other threads read, is *spread* evenly over the team.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir

from metasched.rules import Axis, find

from ..cuts import Cut, linked_dims
from ..frames import Frame, Window
from ..groups import is_float_sum
from ..sizes import itemsize
from ..spans import shape_of
from ..stages import Read, Stage, factors_of
from ..streaming import Running, Stream
from .teams import Deal, Team

VECTOR_BYTES = 16
NARROW = ("float16", "bfloat16")


@dataclass(frozen=True, eq=False)
class Share:
    """Which of a stage's axes are dealt. A thread loops over all of the others."""

    down: Axis | None
    across: Axis | None
    deals: dict[ir.Var, Deal]

    @property
    def is_shared_sum(self) -> bool:
        """Whether each lane has only some of a result's terms."""
        return self.across is not None and self.across.is_reduction


@dataclass(frozen=True, eq=False)
class Operand:
    """A factor of a matrix unit's product."""

    value: Any
    reads: tuple[Read, ...]
    side: Axis
    depth: Axis
    share: Share | None
    """If it is in registers."""

    @property
    def copied(self) -> Read | None:
        return self.reads[0] if isinstance(self.value, ir.TensorLoad) else None

    @property
    def has_depth_first(self) -> bool:
        """In shared memory it keeps its order, so that it is fetched in vectors."""
        return self.share is None and any(is_contiguous(x, self.side) for x in self.reads)


class Layout:
    def __init__(self, frame: Frame, team: Team) -> None:
        self.frame, self.team, self.stream = frame, team, frame.stream
        stream = frame.stream
        self.stages = stream.stages[: -len(stream.finish)] if team.parts > 1 else stream.stages
        self._makers = {stage.buffer: stage for stage in self.stages}
        self.readers: defaultdict[ir.Var, list[tuple[Stage, Read]]] = defaultdict(list)
        for stage in self.stages:
            for read in stage.distinct_reads:
                self.readers[read.buffer].append((stage, read))
        self._owned: dict[Read, bool] = {}
        self.shares = self._shares()
        """Of the stages that are dealt."""
        self.products = dict(self._products())
        self._read_as = {r: x.share for xs in self.products.values() for x in xs for r in x.reads}
        for stage in reversed(self.stages):
            if self._is_better_spread(stage):
                del self.shares[stage]
                self._owned.clear()
        self.published = {
            buffer
            for buffer in self._makers
            if not all(self.is_own(*use) for use in self.readers[buffer])
        }
        """The stages' buffers that are in shared memory."""
        self.staged = list(filter(self._is_worth_staging, frame.inputs))

    def extent(self, stage: Stage, axis: Axis) -> int:
        return self.frame.tile.places[stage][axis.var].extent

    def moving(self, stage: Stage, axes: tuple[Axis, ...]) -> list[Axis]:
        return [axis for axis in axes if self.extent(stage, axis) > 1]

    def held(self, stage: Stage, axis: Axis, share: Share | None = None) -> int:
        deal, extent = (share or self.shares[stage]).deals.get(axis.var), self.extent(stage, axis)
        return deal.held(extent) if deal else extent

    def count(self, stage: Stage, axes: Sequence[Axis]) -> int:
        """Of the indices that a thread has along all of these."""
        return math.prod(self.held(stage, axis) for axis in axes)

    def may_roll(self, stage: Stage, axis: Axis, share: Share) -> bool:
        """An index into registers has to be known when the kernel is compiled."""
        own = (x for x in stage.distinct_reads if self.is_own(stage, x))
        is_free = axis.is_reduction and axis.var not in share.deals
        return is_free and all(axis.var not in read.variables for read in own)

    def register_axes(self, stage: Stage) -> list[Axis]:
        """The dimensions of a dealt stage's registers, with those that are dealt last."""
        share = self.shares[stage]
        return sorted(
            self.moving(stage, stage.axes), key=lambda x: (x is share.across, x is share.down)
        )

    def maker(self, buffer: ir.Var) -> Stage | None:
        return self._makers.get(buffer)

    def is_own(self, stage: Stage, read: Read) -> bool:
        """Whether each thread has what it reads in its registers."""
        if read not in self._owned:
            self._owned[read] = self._is_own(stage, read)
        return self._owned[read]

    def _is_own(self, stage: Stage, read: Read) -> bool:
        maker, share = (
            self._makers.get(read.buffer),
            self._read_as.get(read, self.shares.get(stage)),
        )
        if maker not in self.shares or share is None:
            return False
        assert maker
        places, theirs = self.frame.tile.places, self.shares[maker].deals
        for axis, form, used in zip(maker.axes, read.forms, read.dim_variables, strict=True):
            if deal := theirs.get(axis.var):
                var = next(iter(form or ()), None)
                if var not in share.deals or form != {var: 1} or share.deals[var] != deal:
                    return False
                if places[stage][var] != places[maker][axis.var]:
                    return False
            elif self.extent(maker, axis) > 1 and not used.isdisjoint(share.deals):
                return False
        return True

    def is_in_place(self, each: Running) -> bool:
        """Whether a chunk's terms are added straight to the state, which saves its registers."""
        share = self.shares.get(each.chunk) if each.chunk else None
        is_wide = share is not None and share.across is not None and not share.is_shared_sum
        return is_wide and self._is_unwatched(each)

    def is_deferred(self, each: Running) -> bool:
        """Whether each lane carries a result of its own, so that they meet only at the end."""
        share = self.shares.get(each.chunk) if each.chunk else None
        return share is not None and share.is_shared_sum and self._is_unwatched(each)

    def is_combined(self, stage: Stage) -> bool:
        """Whether the lanes add up their results of it at once."""
        is_deferred = any(x.chunk is stage and self.is_deferred(x) for x in self.stream.running)
        return self.shares[stage].is_shared_sum and not is_deferred

    @functools.cached_property
    def varying(self) -> set[Stage]:
        """Those that differ from chunk to chunk."""
        places, found = self.frame.tile.places, {x.first for x in self.stream.running}
        for stage in self.stream.step:
            counters = {key for span in places[stage].values() for key, _ in span.origin}
            is_moved = self.chunk in counters | stage.variables
            if is_moved or not found.isdisjoint(map(self.maker, stage.sources)):
                found.add(stage)
        return found.intersection(self.stream.step) | {x.updated for x in self.stream.running}

    @functools.cached_property
    def sums_only(self) -> bool:
        """Whether a step is nothing but a matrix unit's products, of tiles that come ahead."""
        running = self.stream.running
        plain = {x.chunk for x in running if x.row is None and self.is_in_place(x)}
        is_copied = all(y.copied and not y.share for x in self.products.values() for y in x)
        is_all = self.varying - {x.updated for x in running} == plain == set(self.products)
        return is_all and is_copied and self.team.depth > 1

    @property
    def chunk(self) -> ir.Var | None:
        """The counter of the loop over them."""
        chunks = self.frame.tile.chunks
        return chunks.counter if chunks else None

    def _is_unwatched(self, each: Running) -> bool:
        uses = (*self.readers[each.state], *self.readers[each.updated.buffer])
        others = (x for x, _ in uses if x is not each.updated and x in self.stream.step)
        return not any(others) and self.is_own(each.updated, each.updated.reads[-1])

    def _shares(self) -> dict[Stage, Share]:
        if self.team.threads == 1:
            return {stage: Share(None, None, {}) for stage in self.stages}
        dims, axes = row_dims(self.stream), {}
        rows = max((self.extent(x, x.axes[dims[x.buffer]]) for x in self._with_rows()), default=1)
        carried = {x for each in self.stream.running for x in (each.first, each.updated)}
        for stage in self.stages:
            down = stage.axes[dims[stage.buffer]] if stage.buffer in dims and rows > 1 else None
            down = down if down and self.extent(stage, down) > 1 else None
            if down or rows == 1 or stage in carried:
                axes[stage] = down, self._across(stage, down)
        scattered = {self._kind(x, y) for x, (_, y) in axes.items() if y and not self._runs(x, y)}
        widest = VECTOR_BYTES // min((itemsize(x.source) for x in self.frame.inputs), default=4)
        shares = {}
        for stage, (down, across) in axes.items():
            deals = {down.var: self.team.rows} if down else {}
            if across:
                each, spare = divmod(self.extent(stage, across), self.team.lanes)
                is_whole = not spare and self._kind(stage, across) not in scattered
                deals[across.var] = self.team.columns(math.gcd(each, widest) if is_whole else 1)
            shares[stage] = Share(down, across, deals)
        return shares

    def _with_rows(self) -> Iterator[Stage]:
        return (x for x in self.stream.results if x.buffer in row_dims(self.stream))

    def _across(self, stage: Stage, down: Axis | None) -> Axis | None:
        """The long axis, or else the last that can occupy the lanes."""
        if self.team.lanes == 1:
            return None
        spatial = [axis for axis in self.moving(stage, stage.axes) if axis is not down]
        wide = [axis for axis in spatial if 2 * self.extent(stage, axis) > self.team.lanes]
        summed = self.moving(stage, stage.over)
        summed = [axis for axis in summed if 2 * self.extent(stage, axis) > self.team.lanes]
        return next(
            iter([*(x for x in spatial if self._kind(stage, x)[1]), *wide[::-1], *summed[::-1]]),
            None,
        )

    def _kind(self, stage: Stage, axis: Axis) -> tuple[int, bool]:
        """Axes of one kind are dealt alike: its extent, and whether it runs along the chunks."""
        span = self.frame.tile.places[stage][axis.var]
        return span.extent, any(key is self.chunk for key, _ in span.origin)

    def _runs(self, stage: Stage, axis: Axis) -> bool:
        """Whether a thread could load consecutive indices of it as vectors."""
        reads = (read for read in stage.distinct_reads if axis.var in read.variables)
        return all(
            x.dim_of(axis) is not None if x.buffer in self._makers else is_contiguous(x, axis)
            for x in reads
        )

    def _is_better_spread(self, stage: Stage) -> bool:
        uses = self.readers[stage.buffer]
        is_carried = any(stage in (x.first, x.updated) for x in self.stream.running)
        is_plain = stage in self.shares and bool(uses) and not stage.over and not is_carried
        if not is_plain or any(self.is_own(*use) for use in uses):
            return False
        return not any(self.is_own(stage, read) for read in stage.distinct_reads)

    def _products(self) -> Iterator[tuple[Stage, tuple[Operand, Operand]]]:
        for stage, share in self.shares.items() if self.team.unit else ():
            over, factors = self.moving(stage, stage.over), narrow_factors(stage)
            if not (factors and share.down and share.across and len(over) == 1):
                continue
            if share.is_shared_sum or len(self.moving(stage, stage.axes)) != 2:
                continue
            left, right = sorted(factors, key=lambda x: share.across.var in x[1])  # type: ignore[union-attr]
            if share.across.var in left[1] or share.down.var in right[1]:
                continue
            reads = [tuple(x for x in stage.reads if x.load in used) for *_, used in (left, right)]
            deals = {share.down.var: self.team.rows, over[0].var: self.team.columns(2)}
            is_computed = any(read.buffer in self._makers for read in reads[0])
            held = Share(share.down, over[0], deals) if is_computed else None
            yield (
                stage,
                (
                    Operand(left[0], reads[0], share.down, over[0], held),
                    Operand(right[0], reads[1], share.across, over[0], None),
                ),
            )

    def _is_worth_staging(self, window: Window) -> bool:
        if not self.team.depth or self.team.unit or self.team.threads == 1:
            return False
        is_varying = self.chunk in window.variables
        is_prefetched = is_varying and self.team.depth > 1 and self.stream.time is not None
        uses = (x for x in self.readers[window.source] if self.frame.window_of(x[1]) is window)
        return is_prefetched or (window.is_reused and any(self._is_common(*use) for use in uses))

    def _is_common(self, stage: Stage, read: Read) -> bool:
        """Whether several threads load each of its elements."""
        share = self.shares.get(stage)
        return share is None or not read.variables.issuperset(share.deals)


def alignment(window: Window) -> int:
    """The longest vector that lies wholly inside or outside both it and its tensor."""
    span, size = window.region[-1], shape_of(window.source)[-1]
    widest = 1 if window.source.dtype == "bool" else VECTOR_BYTES // itemsize(window.source)
    return math.gcd(widest, size or 1, span.extent, span.start, *(n for _, n in span.origin))


def is_contiguous(read: Read, axis: Axis) -> bool:
    dim = read.dim_of(axis)
    return dim is not None and all(n == 1 for n in shape_of(read.buffer)[dim + 1 :])


@functools.lru_cache(maxsize=256)
def narrow_factors(stage: Stage) -> list[tuple[Any, set[ir.Var], set[ir.TensorLoad]]]:
    """If it sums products of 16-bit floats in float32: each factor, its variables and its loads."""
    factors = factors_of(stage.value) if is_float_sum(stage) else []
    types = {str(factor.ty) for factor in factors}
    if len(factors) != 2 or len(types) > 1 or types.isdisjoint(NARROW):
        return []
    found = [(x, set(find(x, ir.Var)), set(find(x, ir.TensorLoad))) for x in factors]
    return found if stage.buffer.dtype == "float32" else []


@functools.lru_cache(maxsize=64)
def rows_of(stream: Stream) -> Cut | None:
    """The cut along which the threads go down: that along which most is loaded only once."""
    cuts = [cut for cut in stream.cuts if cut.extent > 1]
    states = [each.state for each in stream.running]
    whole = [cut for cut in cuts if all(x in _dims_along(stream, cut) for x in states)]

    def is_innermost(cut: Cut) -> bool:
        dims = _dims_along(stream, cut)
        after = (x.axes[dims[x.buffer] + 1 :] for x in stream.stages if x.buffer in dims)
        return all(axis.extent == 1 for axes in after for axis in axes)

    def merit(cut: Cut) -> tuple[int, int]:
        dims, shared = _dims_along(stream, cut), 0
        for stage in (x for x in stream.stages if x.buffer in dims):
            var = stage.axes[dims[stage.buffer]].var
            outer = (x for x in stage.distinct_reads if x.buffer not in stream.buffers)
            shared += sum(var not in read.variables for read in outer)
        return shared * min(cut.extent, 64), stream.cuts.index(cut)

    return max([cut for cut in whole if not is_innermost(cut)] or whole, key=merit, default=None)


def row_dims(stream: Stream) -> dict[ir.Var, int]:
    cut = rows_of(stream)
    return _dims_along(stream, cut) if cut else {}


@functools.lru_cache(maxsize=256)
def _dims_along(stream: Stream, cut: Cut) -> dict[ir.Var, int]:
    carried = {each.state: each.updated.buffer for each in stream.running}
    alike, _ = linked_dims(stream.stages, carried)
    linked = {dim for x in stream.results for dim in alike[x.buffer, cut.dims[x.buffer]]}
    return dict(sorted(linked, key=lambda dim: -dim[1]))
