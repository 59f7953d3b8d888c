"""What part of each stage one tile needs, worked back from the results."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from metasched.rules import OpenExtent, constant, find, substitute

from .stages import Affine, Read, Stage, added
from .streaming import Stream


class Unbounded(Exception):
    """A tile would need the whole of an open axis."""


@dataclass(frozen=True)
class Span:
    """`extent` consecutive indices, from `start` plus some multiples of loop counters."""

    extent: int
    start: int = 0
    origin: frozenset[tuple[Any, int]] = frozenset()

    def first(self, dtype: Any) -> Any:
        terms = sorted(self.origin, key=lambda term: (str(getattr(term[0], "name", "")), term[1]))
        return sum((x.astype(dtype) * n for x, n in terms), tirx.const(0, dtype)) + self.start


Region = tuple[Span, ...]
Place = Mapping[ir.Var, Span]
"""The span of each of a stage's axes."""


@dataclass(frozen=True, eq=False)
class TileLoop:
    counter: ir.Var
    extent: int
    """Of the axis that it cuts up."""
    size: int

    @property
    def is_open(self) -> bool:
        return isinstance(self.extent, OpenExtent)

    @property
    def is_ragged(self) -> bool:
        return self.size > 1 if self.is_open else self.extent % self.size > 0

    @property
    def steps(self) -> float:
        """For an open axis, the mean over sizes near the typical one."""
        if self.is_open:
            return max(1.0, (self.extent + (self.size - 1) / 2) / self.size)
        return -(-self.extent // self.size)

    @property
    def count(self) -> Any:
        extent = getattr(self.extent, "expr", tirx.const(self.extent, self.counter.ty))
        return (extent.astype(self.counter.ty) + (self.size - 1)) // self.size


@dataclass(frozen=True, eq=False)
class Tile:
    stream: Stream
    loops: tuple[TileLoop, ...]
    """Over the stream's cuts, outermost first. Their iterations are independent."""
    chunks: TileLoop | None
    regions: dict[ir.Var, Region]
    """Of every buffer that the group writes."""
    places: dict[Stage, Place]


def tile_of(stream: Stream, sizes: Sequence[int]) -> Tile:
    """`sizes` has one for each of the stream's cuts, and then one for any chunks."""
    dtype, count = stream.results[0].axes[0].var.ty, len(stream.cuts)
    extents = [*(cut.extent for cut in stream.cuts), *filter(None, [stream.length])]
    loops, spans = [], []
    for position, (extent, size) in enumerate(zip(extents, sizes, strict=True)):
        is_time = position == count and stream.time is not None
        loop = TileLoop(stream.time if is_time else _counter(position, str(dtype)), extent, size)
        is_cut = loop.is_open or size < extent or position == count
        loops += [loop] * is_cut
        spans.append(Span(size, 0, frozenset([(loop.counter, size)] * is_cut)))

    def share_of(stage: Stage) -> Region:
        cut = {x.dims.get(stage.buffer): span for x, span in zip(stream.cuts, spans, strict=False)}
        cut |= {0: spans[-1]} if stage.is_result and stage in stream.step else {}
        return tuple(cut.get(dim) or _whole(x.extent) for dim, x in enumerate(stage.axes))

    carried = (each.updated for each in stream.running if stream.time is not None)
    regions = {stage.buffer: share_of(stage) for stage in (*stream.results, *carried)}
    places: dict[Stage, Place] = {}
    chunked = {each.chunk for each in stream.running}

    def visit(stages: Sequence[Stage]) -> None:
        for stage in reversed(stages):
            over = [spans[-1] if stage in chunked else _whole(x.extent) for x in stage.over]
            axes = (axis.var for axis in (*stage.axes, *stage.over))
            places[stage] = dict(zip(axes, (*regions[stage.buffer], *over), strict=True))
            for read in (read for read in stage.distinct_reads if read.buffer in stream.buffers):
                region = region_of(read, places[stage])
                regions[read.buffer] = union(regions.get(read.buffer, region), region, read.buffer)

    visit(stream.finish)
    states = [each for each in stream.running if each.state in regions]
    regions = {each.updated.buffer: regions[each.state] for each in states} | regions
    visit(stream.step)
    regions |= {each.state: regions[each.updated.buffer] for each in stream.running}
    visit(stream.start)
    chunks = loops.pop() if stream.length else None
    return Tile(stream, tuple(loops), chunks, regions, places)


@functools.cache
def _counter(position: int, dtype: str) -> ir.Var:
    return ir.Var(f"tile{position}", dtype)


@functools.lru_cache(maxsize=1024)
def shape_of(buffer: ir.Var) -> tuple[int | None, ...]:
    return tuple(map(constant, buffer.shape))


def region_of(read: Read, place: Place, *, through_clamps: bool = True) -> Region:
    spans = []
    for dim, (form, size) in enumerate(zip(read.forms, shape_of(read.buffer), strict=True)):
        if form is not None:
            span = span_of(form, place)
        elif through_clamps and (shifted := read.clamped[dim]):
            # The clamped index lies between the shifted one and the axis itself.
            ends = span_of(shifted, place), span_of(shifted | {None: 0}, place)
            span = _hull(*ends, size)
        else:
            span = _irregular(read.load.indices[dim], size, place)
        if not span.origin and size is not None:  # What lies outside is padding, and is never read.
            start = min(max(span.start, 0), size - 1)
            span = Span(max(1, min(span.start + span.extent, size) - start), start)
        spans.append(span)
    return tuple(spans)


def span_of(form: Affine, place: Place) -> Span:
    origin: dict[Any, int] = {}
    start, extent = 0, 1
    for var, n in form.items():
        if var is None:
            start += n
            continue
        span = place.get(var) or Span(1, 0, frozenset([(var, 1)]))  # A size, or a scalar input.
        origin = added(origin, dict(span.origin), n) if span.origin else origin
        start += n * (span.start + (span.extent - 1) * (n < 0))
        extent += abs(n) * (span.extent - 1)
    return Span(extent, start, frozenset(origin.items()))


def _irregular(index: Any, size: int | None, place: Place) -> Span:
    """One element if the index is the same all over a tile, as a shared head's is. Else all."""
    spans = {var: place[var] for var in find(index, ir.Var) if var in place}
    if any(span.extent > 1 for span in spans.values()):
        return _whole(size)
    fixed = substitute(index, {var: span.first(var.ty) for var, span in spans.items()})
    return Span(1, 0, frozenset([(fixed, 1)]))


def union(a: Region, b: Region, buffer: ir.Var) -> Region:
    return a if a is b else tuple(map(_hull, a, b, shape_of(buffer)))


def _hull(a: Span, b: Span, size: int | None) -> Span:
    if a.origin != b.origin:
        return _whole(size)
    start = min(a.start, b.start)
    return Span(max(a.start + a.extent, b.start + b.extent) - start, start, a.origin)


def _whole(size: int | None) -> Span:
    if size is None or isinstance(size, OpenExtent):
        raise Unbounded
    return Span(size)
