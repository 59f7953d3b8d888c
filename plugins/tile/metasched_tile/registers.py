"""Register tiles: which there are, and how near the processor's peak each should come."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from metasched.rules import Access, BlockInfo, Choice, CpuTarget, divisors

from .blocking import PANEL_SHARE

Tile = tuple[int, ...]
"""An extent for each axis of the block: 1 on the reduction axes."""

_PORTS = 2  # Multiply-adds, and loads, that start in one cycle.
_LATENCY = 4
_ROUND_TRIP = 14  # Cycles for a spilt accumulator to be loaded, added to and stored again.
# Even where the ports keep up, each scalar or vector load is a chance to wait for a cache.
_LOAD_COSTS = (0.11, 0.17)
_SHORT_SUM = 9
_STRAIGHT_LINE = 128
_SHARPNESS = 24
_PAGE = 4096
_COLD_BYTES_A_CYCLE = 12
_ENOUGH_PIECES, _LEAST_PIECE = 16, 8192


@dataclass(frozen=True)
class Geometry:
    """All that the choice of a register tile depends on."""

    extents: tuple[int, ...]
    row_axes: tuple[int, ...]
    reduction_axes: tuple[int, ...]
    vector_axis: int
    operands: tuple[frozenset[int], ...]
    """The axes that move each operand within a tile."""
    period: int | None
    """A tile's width must divide this, so that no vector straddles two groups."""
    ragged_axes: frozenset[int]
    """Those whose tiles need not divide the extent."""
    open_axes: frozenset[int]
    """No tile can be counted on to divide these. Their extents are typical ones."""
    whole_vectors: bool
    lanes: int
    registers: int
    """Those that a tile can use. An integer product needs one of its own before it is added."""
    aliasing_axes: frozenset[int]
    """Along these, an operand's rows all fall into one set of the L1 cache."""
    ways: int
    cold_bytes: int
    """For each lane of a step, what comes from memory and serves only that."""
    pieces: int
    """How many tiles it should have, for the threads."""
    panel: int
    """How many elements of the vectors' operand stay in the cache."""

    @classmethod
    def of(
        cls,
        info: BlockInfo,
        vector_axis: int,
        target: CpuTarget,
        *,
        ragged: bool,
        whole_vectors: bool,
        cold: Sequence[Access] = (),
    ) -> "Geometry":
        extents = tuple(getattr(axis.extent, "typical", axis.extent) or 1 for axis in info.axes)
        periods = [p for read in info.reads if (p := read.period(vector_axis))]
        paddable = {axis for axis in info.spatial_axes if info.write.dim_of(axis) is not None}
        if periods or any(read.stride(vector_axis) < 0 or read.is_gather for read in info.reads):
            paddable.discard(vector_axis)
        # Neighbouring elements that move together, such as the parts of a word, count as one load.
        operands = {(r.buffer, frozenset(a for a in r.axes if r.stride(a))): 0 for r in info.reads}
        return cls(
            extents=extents,
            row_axes=tuple(a for a in info.spatial_axes if a != vector_axis and extents[a] > 1),
            reduction_axes=info.reduction_axes,
            vector_axis=vector_axis,
            operands=tuple(axes for _, axes in operands),
            period=math.gcd(*periods) if periods else None,
            ragged_axes=frozenset(paddable if ragged else ()),
            open_axes=frozenset(n for n, axis in enumerate(info.axes) if axis.is_open),
            whole_vectors=whole_vectors,
            lanes=target.lanes(info.write.dtype),
            registers=target.vector_registers - ("int" in info.write.dtype),
            aliasing_axes=frozenset(
                axis
                for axis in info.spatial_axes
                for read in info.reads
                if (step := read.stride(axis) * read.itemsize) and step % _PAGE == 0
                if vector_axis not in read.axes
            ),
            ways=target.l1_bytes // _PAGE,
            cold_bytes=sum(x.itemsize for x in cold if info.reuse(x) < 2 and not whole_vectors),
            pieces=min(target.most_threads, _ENOUGH_PIECES, info.iterations // _LEAST_PIECE),
            panel=int(PANEL_SHARE * target.l2_bytes) // info.write.itemsize,
        )

    def count(self, tile: Tile, *axes: int) -> int:
        """How many such tiles cover these axes."""
        return math.prod(-(-self.extents[axis] // tile[axis]) for axis in axes)

    def even_sizes(self, axis: int) -> Sequence[int]:
        return [1] if axis in self.open_axes else divisors(self.extents[axis])


@functools.lru_cache(maxsize=128)
def register_tiles(
    geometry: Geometry, max_accumulators: int, max_vectors: int, spread: float
) -> Choice[Tile]:
    """Every tile of up to `max_accumulators` vectors, weighted by its estimated speed."""
    tiles = list(_tiles(geometry, max_accumulators, max_vectors))
    speeds = [_speed(geometry, tile) for tile in tiles]
    fastest = max(speeds)
    return Choice(tiles, [(speed / fastest) ** (_SHARPNESS / spread) for speed in speeds])


def matrix_tiles(geometry: Geometry, side: int, max_vectors: int) -> Choice[Tile]:
    """Rows along one axis, in one or two equal groups. Each load should serve two products."""
    weights = {}
    for width in _widths(geometry, min(max_vectors, 2 * side // geometry.lanes)):
        for rows in _rows(geometry, 2 * side):
            height, sizes = math.prod(rows.values()), rows | {geometry.vector_axis: width}
            if len(rows) > 1 or (height > side and height % 2):
                continue
            tile = tuple(sizes.get(axis, 1) for axis in range(len(geometry.extents)))
            count = geometry.count(tile, *geometry.row_axes, geometry.vector_axis)
            weights[tile] = 1 / (count * (math.ceil(height / side) + math.ceil(width / side)))
    best = max(weights.values())
    return Choice(weights, [(weight / best) ** _SHARPNESS for weight in weights.values()])


def _tiles(geometry: Geometry, max_accumulators: int, max_vectors: int) -> Iterator[Tile]:
    for width in _widths(geometry, max_vectors):
        vectors = math.ceil(width / geometry.lanes)
        if vectors > max_accumulators:
            continue
        for rows in _rows(geometry, max_accumulators // vectors):
            sizes = rows | {geometry.vector_axis: width}
            yield tuple(sizes.get(axis, 1) for axis in range(len(geometry.extents)))


def _widths(geometry: Geometry, max_vectors: int) -> list[int]:
    extent, lanes = geometry.extents[geometry.vector_axis], geometry.lanes
    even = [w for w in geometry.even_sizes(geometry.vector_axis) if (geometry.period or w) % w == 0]
    widths = {w for w in even if w <= max_vectors * lanes and (w % lanes == 0 or w <= 2 * lanes)}
    if geometry.vector_axis in geometry.ragged_axes:
        widths.update(range(lanes, min(max_vectors * lanes, extent + lanes - 1) + 1, lanes))
    return sorted(w for w in widths if w % lanes == 0 or not geometry.whole_vectors)


def _rows(geometry: Geometry, limit: int) -> Iterator[dict[int, int]]:
    """Rows along one axis, or along two that they divide."""
    yield {}
    even = {axis: geometry.even_sizes(axis)[1:] for axis in geometry.row_axes}
    for axis in reversed(geometry.row_axes):
        uneven = range(2, min(limit, geometry.extents[axis]) + 1)
        sizes = uneven if axis in geometry.ragged_axes else even[axis]
        yield from ({axis: size} for size in sizes if size <= limit)
    for outer, inner in itertools.combinations(geometry.row_axes, 2):
        pairs = itertools.product(even[outer], even[inner])
        yield from ({outer: a, inner: b} for a, b in pairs if a * b <= limit)


def _speed(geometry: Geometry, tile: Tile) -> float:
    """Useful multiply-adds a cycle, by a rough model of one step of the reduction."""
    width = tile[geometry.vector_axis]
    counts = dict(enumerate(tile)) | {geometry.vector_axis: math.ceil(width / geometry.lanes)}
    accumulators = math.prod(counts.values())
    loads = [math.prod(counts[axis] for axis in operand) for operand in geometry.operands]
    is_vector = [geometry.vector_axis in operand for operand in geometry.operands]
    # Vectors that every row needs stay in registers while the rows' own values stream past.
    held = sum(n for n, wide in zip(loads, is_vector, strict=True) if wide and n < accumulators)
    spilled = max(0, accumulators + held + 1 - geometry.registers)
    waiting = sum(n * _LOAD_COSTS[wide] for n, wide in zip(loads, is_vector, strict=True))
    cycles = max(accumulators / _PORTS, sum(loads) / _PORTS, _LATENCY) + 0.3 + waiting
    cycles = max(cycles, width * geometry.cold_bytes / _COLD_BYTES_A_CYCLE + 0.5)
    if spilled:
        cycles = max(cycles + spilled, _ROUND_TRIP)

    useful = float(math.prod(tile))
    for axis, (extent, size) in enumerate(zip(geometry.extents, tile, strict=True)):
        if axis in geometry.open_axes:
            useful *= extent / (extent + (size - 1) / 2)
        elif extent % size:
            overhead = 0.95 if axis == geometry.vector_axis else 0.99
            useful *= overhead * extent / (math.ceil(extent / size) * size)
    terms = math.prod(geometry.extents[axis] for axis in geometry.reduction_axes)
    columns = geometry.count(tile, geometry.vector_axis)
    rows = geometry.count(tile, *geometry.row_axes)
    # A sum that is cut for the cache goes over a few rows in each part, all on one thread.
    pieces = columns * (1 if terms * width > geometry.panel and rows < _ENOUGH_PIECES else rows)
    useful *= min(1, pieces / max(1, geometry.pieces)) ** 0.06
    if width % geometry.lanes and width & (width - 1):
        useful *= 0.6  # An odd vector is moved in pieces.
    if all(is_vector) and width < geometry.extents[geometry.vector_axis]:
        # Every operand streams from memory, which is fastest in long runs.
        useful *= 1 - 0.2 / counts[geometry.vector_axis]
    if any(tile[axis] >= geometry.ways for axis in geometry.aliasing_axes):
        useful *= 0.7  # The rows evict each other.
    # In straight-line code LLVM keeps what neighbouring taps share, which takes half the registers.
    is_crowded = accumulators * terms > _STRAIGHT_LINE or 2 * accumulators > geometry.registers
    if terms <= _SHORT_SUM and is_crowded:
        useful *= 0.7  # A smaller tile could do its whole sum without a loop.
    # Rows that lie next to each other share cache lines and pages.
    return useful / cycles * 0.98 ** sum(tile[axis] > 1 for axis in geometry.row_axes[:-1])
