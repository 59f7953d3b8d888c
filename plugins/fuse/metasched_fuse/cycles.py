"""A rough count of the cycles that each size of tile would take on a processor."""

import functools
import math
from collections.abc import Iterator, Sequence

from metasched.rules import CpuTarget

from .cuts import Cut
from .sizes import Sizes, Tilings, bytes_in, points_in, round_sizes
from .spans import Region, Tile, region_of, shape_of, tile_of, union
from .stages import Stage
from .streaming import Stream

_ROW_CYCLES, _FOLD_CYCLES, _TILE_CYCLES = 3, 28, 200
_SHORT_RUN, _STREAM_CYCLES = 256, 48  # Bytes; and what a longer run loses until it is prefetched.
_BYTES_A_CYCLE = 64, 40, 8, 3  # From each level of cache, and from memory.
_WINDOW_BYTES_A_CYCLE = 16
_WORTH_A_THREAD = 10_000  # Cycles.
_COMPLICATION = 1.03  # For each loop within a tile, and each ragged edge.
_FULL_ROWS = 6  # A product with fewer rows than this waits for its loads.


class CpuTilings(Tilings):
    """A size for each cut, and then one for any chunks."""

    def __init__(self, stream: Stream, target: CpuTarget) -> None:
        self._stream, self._target = stream, target
        self._lanes = target.lanes(str(stream.results[-1].buffer.dtype))
        steps = (self._lanes if _is_lanes(x, stream) else 1 for x in stream.cuts)
        options = [round_sizes(x.extent, n) for x, n in zip(stream.cuts, steps, strict=True)]
        if stream.length:
            is_stepwise = stream.time is not None
            options.append([1] if is_stepwise else round_sizes(stream.length, self._lanes))
        super().__init__(options)

    @property
    def waste(self) -> float:
        """The default's iterations on the busiest thread, over a fair share of the least."""
        stages = (*self._stream.step, *self._stream.finish)
        tile = tile_of(self._stream, self.default)
        done = sum(
            self._visits(tile, stage in tile.stream.step) * points_in(tuple(place.values()))
            for stage, place in tile.places.items()
            if stage in stages
        )
        return done * self._target.threads / sum(stage.size * stage.terms for stage in stages)

    def _starts(self) -> Iterator[Sizes]:
        count = len(self._options)
        for size in (64, 2048):
            for first in range(max(1, count)):
                yield self._nearest([size if k >= first else 1 for k in range(count)])

    def _estimate(self, sizes: Sizes) -> float:
        stream, target, tile = self._stream, self._target, tile_of(self._stream, sizes)
        stages = (*stream.step, *stream.finish)
        scratch = sum(bytes_in(x.buffer, tile.regions[x.buffer]) for x in stages if not x.is_result)
        room = target.l1_bytes // 2, target.l2_bytes // 3, 4 * target.l2_bytes
        level = sum(scratch > nbytes for nbytes in room)
        total = 0.0
        for part, is_step in ((stream.step, True), (stream.finish, False)):
            cycles, windows = _TILE_CYCLES * float(bool(part)), {}
            for stage in part:
                region, place = tile.regions[stage.buffer], tile.places[stage]
                cycles += self._arithmetic(stage, region, tuple(place.values()))
                if stage.is_result:
                    windows[stage.buffer] = region
                else:
                    cycles += 2 * bytes_in(stage.buffer, region) / _BYTES_A_CYCLE[level]
                for read in (x for x in stage.distinct_reads if x.buffer not in tile.regions):
                    own = region_of(read, place)
                    known = windows.get(read.buffer, own)
                    is_near = all(a.origin == b.origin for a, b in zip(own, known, strict=True))
                    windows[read.buffer] = union(known, own, read.buffer) if is_near else known
            for buffer, region in windows.items():
                cycles += bytes_in(buffer, region) / _WINDOW_BYTES_A_CYCLE
                moving = {key for span in region for key, _ in span.origin}
                sharing = math.prod(x.steps for x in tile.loops if x.counter not in moving)
                is_long = bytes_in(buffer, region[-1:]) > _SHORT_RUN
                restart = _STREAM_CYCLES if is_long else _ROW_CYCLES
                cycles += restart * _runs(region, shape_of(buffer)) / sharing
            total += cycles * self._visits(tile, is_step)
        if stream.is_masked and tile.chunks and stream.length:  # What lies along the diagonal.
            rows = max(span.extent for span in tile.regions[stream.running[0].state])
            total *= 1 + min(
                1.0, (max(rows, tile.chunks.size) + min(rows, tile.chunks.size) / 4) / stream.length
            )
        depth = sum(span.extent > 1 for span in tile.regions[stream.results[-1].buffer])
        total *= _imbalance(tile, total * target.threads, target)
        return total * _COMPLICATION ** (depth + sum(loop.is_ragged for loop in tile.loops))

    def _arithmetic(self, stage: Stage, region: Region, axes: Region) -> float:
        extents = [span.extent for span in region if span.extent > 1] or [1]
        results, terms = math.prod(extents), points_in(axes) // points_in(region)
        each = max(1.0, (stage.operations + (terms > 1)) / 2)
        rows, vectors = results // extents[-1], -(-extents[-1] // self._lanes)
        across = rows * (vectors * terms * each + _ROW_CYCLES)
        if terms == 1:
            return across
        along = results * (-(-terms // self._lanes) * each + _FOLD_CYCLES)
        if rows == 1 or all(stage.reuse(read) == 1 for read in stage.reads):
            return along
        return across * (1 + 1 / min(rows, _FULL_ROWS) ** 2)

    def _visits(self, tile: Tile, is_step: bool) -> float:
        """On the busiest thread."""
        tiles, threads = math.prod(loop.steps for loop in tile.loops), self._target.threads
        chunks = tile.chunks.steps if is_step and tile.chunks else 1
        if any(loop.is_open for loop in tile.loops):
            return (tiles + (threads - 1) / 2) / threads * chunks
        return math.ceil(tiles / threads) * chunks


cpu_tilings = functools.lru_cache(maxsize=64)(CpuTilings)


def _imbalance(tile: Tile, cycles: float, target: CpuTarget) -> float:
    """A small price for too few tiles, since the kernel may be loaded with more threads."""
    tiles = math.prod(loop.steps for loop in tile.loops)
    wanted = min(target.most_threads / 2, cycles / _WORTH_A_THREAD)
    return float(max(1.0, wanted / tiles) ** 0.03)


def _is_lanes(cut: Cut, stream: Stream) -> bool:
    """Whether it is the last long axis of a result."""
    after = (x.axes[cut.dims[x.buffer] + 1 :] for x in stream.results)
    return cut.extent > 1 and any(all(axis.extent == 1 for axis in axes) for axes in after)


def _runs(region: Region, shape: Sequence[int | None]) -> int:
    """How many separate stretches of memory it covers."""
    cut = max((dim for dim, span in enumerate(region) if span.extent != shape[dim]), default=0)
    return points_in(region[:cut])
