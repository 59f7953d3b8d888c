"""Multi-level tiling for processors."""

from typing import Annotated

from pydantic import Field

from metasched.rules import Block, BlockInfo, Choice, CpuTarget, Role, Rule, Schedule, Tiling

from .blocking import Blocking, Sharing
from .levels import split_into_levels
from .registers import Geometry, matrix_tiles, register_tiles
from .vector_axis import most_vectors, vector_axes


class MultiLevelTiling(Rule):
    """Tile a reduction for threads, caches and registers.

    An open axis gets a register tile, and one loop that runs to its end. Its level is sampled.
    """

    name = "multi-level-tiling"

    structure: Annotated[str, Field(pattern=r"^S[SR]{0,6}RS$")] = "SSRSRS"
    """Spatial and reduction levels, outermost first: from the threads' to the register tile."""
    ragged: bool = False
    """Also draw register tiles that do not divide the extent. They need `pad-to-tile`."""
    transposed: bool = False
    """Also draw vector axes that are not contiguous in the result. They need `transpose-result`."""
    whole_vectors: bool = False
    """Draw only register tiles whose width is a number of full vectors, as an intrinsic needs."""
    square: Annotated[int, Field(ge=1, le=64)] | None = None
    """For matrix registers with this side: draw only tiles of one or two of them each way."""
    max_accumulators: Annotated[int, Field(ge=1, le=128)] | None = None
    """The most vectors in a register tile. By default, the number of vector registers."""
    max_vectors: Annotated[int, Field(ge=1, le=8)] = 8
    """The most vectors in a row of a register tile."""
    spread: Annotated[float, Field(gt=0, le=1000)] = 1.0
    """Above 1 the priors flatten, and tiles that fit the hardware less well are drawn more."""

    def plan(self, sch: Schedule, block: Block) -> None:
        info, target = sch.info(block), sch.target
        if not isinstance(target, CpuTarget) or not info or not info.is_reduction:
            return
        speeds = vector_axes(sch, info, target, transposed=self.transposed)
        if not speeds or sch.axis_loops(block) is None:
            return
        priors = [speed ** (4 / self.spread) for speed in speeds.values()]
        vector_axis = sch.sample("vectors", Choice(speeds, priors))

        cold = [x for x in info.reads if sch.workload.is_cold and sch.is_constant(x.buffer)]
        geometry = Geometry.of(
            info,
            vector_axis,
            target,
            ragged=self.ragged,
            whole_vectors=self.whole_vectors,
            cold=cold,
        )
        limit = self.max_accumulators or target.vector_registers
        widest = min(self.max_vectors, most_vectors(info, vector_axis))
        if self.square:
            shapes = matrix_tiles(geometry, self.square, widest)
        else:
            shapes = register_tiles(geometry, limit, widest, self.spread)
        register_tile = sch.sample("registers", shapes)
        panels = (read.buffer for read in info.reads if read.stride(vector_axis))
        is_constant = all(map(sch.is_constant, panels))
        blocking = Blocking(info, target, vector_axis, register_tile, is_constant)
        sharings: list[Sharing] = ["columns", "rows"]
        sharing = sch.sample("sharing", Choice(sharings, default=blocking.preferred_sharing()))

        tiles, open_levels = [], {}
        inner_counts = blocking.inner_counts(sharing)
        for axis, (count, inner) in enumerate(zip(blocking.counts, inner_counts, strict=True)):
            is_reduction = info.axes[axis].is_reduction
            parts = self.structure.count("R") if is_reduction else self.structure.count("S") - 1
            if info.axes[axis].is_open:
                usual = 0 if inner < count else parts - 1
                levels = Choice(range(parts), [1 + 5 * (n == usual) for n in range(parts)])
                level = open_levels[axis] = sch.sample(f"level{axis}", levels)
                factors = tuple(count if n == level else 1 for n in range(parts))
            else:
                default = (count // inner, *[1] * (parts - 2), inner) if parts > 1 else (count,)
                factors = sch.sample(f"axis{axis}", Tiling(count, default, spread=self.spread))
            tiles.append(factors if is_reduction else (*factors, register_tile[axis]))
        plan = sch.claim(block, tiles, order=_order(info, vector_axis), vector_axis=vector_axis)
        plan.open_levels = open_levels

    def tile(self, sch: Schedule, block: Block) -> None:
        plan = sch.own_plan(block)
        if plan is None:
            return
        levels = split_into_levels(sch, block, plan, self.structure)
        loops = [loop for level in levels for loop in level]
        pairs = zip(self.structure, levels, strict=True)
        reducing = [loop for kind, level in pairs if kind == "R" for loop in level]
        has_lanes = plan.vector_axis is not None and plan.tiles[plan.vector_axis][-1] > 1
        rows = len(levels[-1]) - has_lanes

        plan.roles[Role.PARALLEL] = levels[0]
        plan.roles[Role.PANEL] = [levels[0][-1], *(x for level in levels[1:-3] for x in level)]
        plan.roles[Role.OUTPUT] = [loops[loops.index(reducing[0]) - 1]]
        plan.roles[Role.REDUCTION] = reducing
        plan.roles[Role.ROW] = levels[-1][:rows]
        plan.roles[Role.LANE] = levels[-1][rows:]


def _order(info: BlockInfo, vector_axis: int) -> list[int]:
    """As written, but with the vector axis innermost, and a window's taps outside other sums.

    Neighbouring taps read the same elements, which LLVM would keep in registers until they spill.
    """
    shared = [axes for read in info.reads for axes in read.dim_axes if len(axes) > 1]
    taps = set(info.reduction_axes).intersection(frozenset().union(*shared))
    return sorted(range(len(info.axes)), key=lambda axis: (axis == vector_axis, axis not in taps))
