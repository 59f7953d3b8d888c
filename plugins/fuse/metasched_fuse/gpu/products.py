"""The stages that a matrix unit computes, and the tiles that hold their operands."""

from collections.abc import Iterator
from typing import Any

from tvm import ir, tirx

from metasched.rules import Factor, MatrixUnit

from ..frames import Window
from ..stages import Stage
from ..windows import indices_of, or_zero
from .layout import Layout, Operand
from .memory import DYNAMIC
from .threads import Element, Threads


class Products:
    def __init__(self, threads: Threads, unit: MatrixUnit) -> None:
        self._threads, self._layout, self._unit = threads, threads.layout, unit
        self._tiles: dict[Window, ir.Var] = {}
        self.fetches: dict[Window, tirx.Stmt] = {}
        """What fills the tiles that are plain copies of the inputs."""

    def computed(self, stage: Stage, *, adds: bool, waits: bool) -> Iterator[tirx.Stmt]:
        factors = []
        for operand in self._layout.products[stage]:
            buffer, filling = self._filled(stage, operand)
            yield from filter(None, [filling])
            factors.append(Factor(buffer, operand.has_depth_first))
        sums = self._threads.registers[stage.buffer]
        yield self._unit.product(self._threads.thread, sums, *factors, adds=adds, waits=waits)

    def _filled(self, stage: Stage, operand: Operand) -> tuple[ir.Var, tirx.Stmt | None]:
        if operand.share:
            return self._in_registers(stage, operand)
        memory, shape = self._threads.memory, tile_shape(self._layout, stage, operand)
        if (window := copied_window(self._layout, operand)) is None:
            tile = memory.declare(stage.buffer, shape, DYNAMIC, operand.value.ty.dtype)
            return tile, self._unit.filled(self._evaluated(stage, operand, tile), None)
        if window not in self._tiles:
            self._tiles[window] = memory.declare(window.source, shape, DYNAMIC)
            self.fetches[window] = self._fetched(window, self._tiles[window])
        return self._tiles[window], None

    def _in_registers(self, stage: Stage, operand: Operand) -> tuple[ir.Var, tirx.Stmt]:
        threads, axes = self._threads, (operand.side, operand.depth)
        shape = [self._layout.held(stage, axis, operand.share) for axis in axes]
        buffer = threads.memory.declare(stage.buffer, shape, "local", operand.value.ty.dtype)

        def store(element: Element) -> tirx.Stmt:
            tests = [test for var, test in element.is_inside.items() if var.same_as(axes[1].var)]
            value = or_zero(threads.value(stage, element, operand.value), tests)
            return tirx.BufferStore(buffer, value, [element.registers[x.var] for x in axes])

        return buffer, threads.for_each(stage, axes, store, operand.share)

    def _evaluated(self, stage: Stage, operand: Operand, tile: ir.Var) -> tirx.For:
        axes = (operand.side, operand.depth)[:: -1 if operand.has_depth_first else 1]

        def store(*within: Any) -> tirx.Stmt:
            places = {axis.var: index for axis, index in zip(axes, within, strict=True)}
            tests = [places[axis.var] < self._layout.extent(stage, axis) for axis in axes]
            value = self._threads.value(stage, Element({}, places, {}), operand.value)
            return tirx.BufferStore(tile, or_zero(value, tests), within)

        return self._threads.loops.spread(list(map(int, tile.shape)), store)

    def _fetched(self, window: Window, tile: ir.Var) -> tirx.Stmt:
        loops, shape = self._threads.loops, list(map(int, tile.shape))
        box = box_of(self._layout, window, shape)
        if box is None:
            nest = self._threads.fetched(window, shape, lambda *within: (tile, list(within)))
            return self._unit.filled(nest, None)

        def store(*within: Any) -> tirx.Stmt:
            indices = indices_of(window, within)
            tests = [index < size for index, size in zip(indices, window.source.shape, strict=True)]
            value = or_zero(tirx.BufferLoad(window.source, indices), tests)
            return tirx.BufferStore(tile, value, within)

        def serial(extent: int, body: Any) -> tirx.Stmt:
            return loops.loop(extent, tirx.ForKind.SERIAL, body)

        return self._unit.filled(loops.nest([(serial, extent) for extent in shape], store), box)


def tile_shape(layout: Layout, stage: Stage, operand: Operand) -> list[int]:
    """In shared memory, where it has all that is dealt."""
    periods = layout.shares[stage].deals[operand.side.var].period, MatrixUnit.SIDE
    extents = (layout.extent(stage, axis) for axis in (operand.side, operand.depth))
    shape = [extent + -extent % period for extent, period in zip(extents, periods, strict=True)]
    return shape[::-1] if operand.has_depth_first else shape


def copied_window(layout: Layout, operand: Operand) -> Window | None:
    """The input's, if the operand is just that matrix, in the same order."""
    read = operand.copied
    if read is None or layout.maker(read.buffer):
        return None
    window, axes = layout.frame.window_of(read), (operand.side, operand.depth)
    dims = [read.dim_of(axis) for axis in axes[:: -1 if operand.has_depth_first else 1]]
    wide = [dim for dim, span in enumerate(window.region) if span.extent > 1]
    sharing = {x for x, y in layout.readers[read.buffer] if layout.frame.window_of(y) is window}
    is_alike = all(x in layout.products for x in sharing)
    return window if dims == wide and is_alike else None


def box_of(layout: Layout, window: Window, shape: list[int]) -> tuple[int, ...] | None:
    """For a tile that the unit can have fetched ahead, with zeros just where its tensor ends."""
    unit, sides = layout.team.unit, iter(shape)
    box = tuple(next(sides) if span.extent > 1 else 1 for span in window.region)
    ends = zip(window.region, box, window.source.shape, strict=True)
    is_exact = all(
        x.extent == n or (not x.origin and not x.start and size == x.extent) for x, n, size in ends
    )
    is_ahead = layout.team.depth > 1 and layout.chunk in window.variables
    return box if unit and is_ahead and is_exact and unit.takes_box(window.source, box) else None
