"""Tiles for blocks that read along one axis and write along another."""

from metasched.rules import Block, BlockInfo, Choice, CpuTarget, Role, Rule, Schedule

_HEIGHTS = {1: 4.0, 2: 2.0, 4: 1.0, 8: 1.0}
"""Of a strip, in vectors, each with its prior."""


class TileTransposition(Rule):
    """Transpose in strips, so that a cache line is used up once it is loaded.

    for i, j: y[i, j] = f(x[j, i])    ->    for i0, j0, i1, j1: ...

    It takes only what the other rules have left alone. A strip runs along the result's rows or
    the operand's.
    """

    name = "tile-transposition"

    def finish(self, sch: Schedule, block: Block) -> None:
        info, target, loops = sch.info(block), sch.target, sch.axis_loops(block)
        if not isinstance(target, CpuTarget) or not info or not loops or info.is_reduction:
            return
        if sch.is_constant(info.write.buffer) or any(map(sch.plan_of, sch.consumers(block))):
            return
        lanes, row = target.lanes(info.write.dtype), _axis_of_reads(info)
        if row is None or min(info.axes[row].extent, info.axes[-1].extent) < lanes:
            return
        weights = {n * lanes: w for n, w in _HEIGHTS.items() if n * lanes <= info.axes[row].extent}
        rows = sch.sample("rows", Choice(weights, weights.values()))
        strips, within = sch.split(loops[row], [None, rows])
        vectors, across = sch.split(loops[-1], [None, lanes])
        between = loops[row + 1 : -1]
        if sch.sample("along", Choice(["result", "operand"])) == "result":
            tiles = [*loops[:row], strips, *between, vectors]
        else:
            tiles = [*loops[:row], *between, vectors, strips]
        sch.reorder(*tiles, within, across)
        sch.claim(block).roles[Role.PARALLEL] = tiles  # So that threads cut up no square.


def _axis_of_reads(info: BlockInfo) -> int | None:
    """Along which an operand is contiguous that the last axis jumps through."""
    *outer, last = range(len(info.axes))
    across = [read for read in info.reads if not read.is_gather and abs(read.stride(last)) > 1]
    return next((axis for read in across for axis in outer if read.stride(axis) == 1), None)
