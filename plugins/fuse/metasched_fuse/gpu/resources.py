"""What a block needs of a multiprocessor: registers and shared memory."""

import math
from collections.abc import Iterable

from metasched.rules import GpuTarget

from ..frames import Window
from ..sizes import itemsize
from ..stages import Stage
from .layout import Layout
from .memory import padded_shape
from .products import copied_window, tile_shape

_RESIDENT_THREADS = 2048
_SPARE_REGISTERS = 40  # For addresses, counters and the values in flight.
_MOST_OPERAND_REGISTERS = 64
_SPARE_BYTES = _SWIZZLE_BYTES = 1024
_MOST_CODE = 1500  # Statements, once they are unrolled.
_UNROLLED_TERMS = 8


def resident_blocks(layout: Layout, target: GpuTarget) -> int:
    """How many a multiprocessor can have at once, which may be none."""
    unit, threads = layout.team.unit, layout.team.block_threads
    if unit and not layout.products:
        return 0
    if unit and unit.warps > 1 and layout.sums_only and layout.team.depth < 3:
        return 0  # One stage is still being summed while the next is awaited.
    if unit and unit.warps > 1 and any(size % _SWIZZLE_BYTES for size in _unit_tiles(layout)):
        return 0  # The tile after it would be misaligned.
    registers, (dynamic, static) = _registers(layout) + _SPARE_REGISTERS, _shared_bytes(layout)
    if registers > target.thread_registers(threads) or _code(layout) > _MOST_CODE:
        return 0
    if static + _SPARE_BYTES > target.max_static_shared_bytes:
        return 0
    return min(
        target.max_shared_bytes // (dynamic + static + _SPARE_BYTES),
        target.block_registers // (registers * threads),
        _RESIDENT_THREADS // threads,
    )


def _registers(layout: Layout) -> int:
    """The most that are in use between two stages, and those of a stage's operands."""
    stream, positions = layout.stream, {stage: n for n, stage in enumerate(layout.stages)}
    merged = {y for x in stream.running if layout.is_in_place(x) for y in (x.chunk, x.updated)}
    live = [0] * (len(positions) + 1)
    for stage in (x for x in layout.shares if x not in merged):
        readers = [x for x, read in layout.readers[stage.buffer] if layout.is_own(x, read)]
        end = max([positions[stage] + bool(stage.over), *map(positions.__getitem__, readers)])
        if stage not in layout.varying and not layout.varying.isdisjoint(readers):
            end = max(end, len(stream.start) + len(stream.step))
        words = math.ceil(layout.count(stage, stage.axes) * itemsize(stage.buffer) / 4)
        for position in range(positions[stage], end):
            live[position] += words
    plain = (stage for stage in layout.shares if stage not in layout.products)
    return max(live) + max((_operand_registers(layout, stage) for stage in plain), default=0)


def _operand_registers(layout: Layout, stage: Stage) -> int:
    loads = (x for x in stage.distinct_reads if not layout.is_own(stage, x))
    each = (layout.count(stage, [x for x in stage.axes if x.var in y.variables]) for y in loads)
    return min(max(each, default=0) * (2 if stage.over else 1), _MOST_OPERAND_REGISTERS)


def _code(layout: Layout) -> int:
    total = 0
    for stage in (x for x in layout.shares if x not in layout.products):
        terms, share = layout.count(stage, stage.over), layout.shares[stage]
        is_rolled = all(layout.may_roll(stage, x, share) for x in layout.moving(stage, stage.over))
        terms = min(terms, _UNROLLED_TERMS) if is_rolled else terms
        total += layout.count(stage, stage.axes) * terms
    return total


def _shared_bytes(layout: Layout) -> tuple[int, int]:
    """Dynamic and static."""
    plain = 0
    for window in (*layout.staged, *(layout.frame.own[x] for x in layout.published)):
        shape = [span.extent for span in window.region if span.extent > 1] or [1]
        size = itemsize(window.source)
        plain += math.prod(padded_shape(shape, size)) * size * _copies(layout, window)
    return (sum(_unit_tiles(layout)), plain) if layout.team.unit else (plain, 0)


def _unit_tiles(layout: Layout) -> Iterable[int]:
    """The bytes of each."""
    tiles: dict[object, int] = {}
    for stage, operands in layout.products.items():
        for operand in (x for x in operands if x.share is None):
            window, nbytes = (
                copied_window(layout, operand),
                2 * math.prod(tile_shape(layout, stage, operand)),
            )
            tiles[window or operand] = nbytes * (_copies(layout, window) if window else 1)
    return tiles.values()


def _copies(layout: Layout, window: Window) -> int:
    is_ring = window in layout.frame.inputs and layout.chunk in window.variables
    return max(1, layout.team.depth) if is_ring else 1
