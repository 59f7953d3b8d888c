"""The rule. It draws the tiles, and leaves tiling and staging to the rules for those."""

import math

from metasched.rules import (
    Block,
    Choice,
    Contraction,
    GpuTarget,
    MatrixUnit,
    Plan,
    Role,
    Rule,
    Schedule,
    Target,
)

from . import fragments
from .gemm import Gemm
from .instructions import INSTRUCTIONS, families
from .rewriting import rewrite
from .units import units
from .warp_tiles import WarpTiles
from .warpgroup_tiles import WarpgroupTiles

_SMALLEST_TILE = 16


class UseTensorCore(Rule):
    """Compute a matmul, or whatever has its index structure, with wgmma, `mma.sync` or WMMA."""

    name = "use-tensor-core"
    calls = ("gpu-tiling", "stage-shared")

    def matrix_units(self, dtype: str, target: Target) -> list[MatrixUnit]:
        return units(dtype, target) if isinstance(target, GpuTarget) else []

    def plan(self, sch: Schedule, block: Block) -> None:
        product, target = Contraction.of(sch.info(block)), sch.target
        if not (product and product.rows and product.columns and isinstance(target, GpuTarget)):
            return
        if not (offered := families(product, target)) or not sch.axis_loops(block):
            return
        is_wasteful = math.prod(min(n / _SMALLEST_TILE, 1) for n in product.sizes[1:]) < 0.25
        if is_wasteful and not sch.sample("use", Choice([True, False], [3, 1])):
            return
        weights = [8.0**-age for age in range(len(offered))]
        rows = offered[
            sch.sample("instruction", Choice(offered, weights, fallbacks=[*offered][1:]))
        ]
        priors = WarpgroupTiles if rows[0].reads_shared else WarpTiles
        instruction, warp, warps, steps = priors(sch, block, rows).draw()

        m, n, k = instruction.shape
        sides = [(1, 1, 1, 1), (1, warps[0], warp[0], m), (1, warps[1], warp[1], n), (steps, k)]
        gemm = Gemm.of(sch, block, instruction, list(map(math.prod, sides[1:])))
        plan = sch.claim(block, [(x, *y) for x, y in zip(gemm.counts, sides, strict=True)])
        plan.open_levels, plan.intrinsic = gemm.open_levels, instruction.multiply(*gemm.layouts)
        plan.intrinsic_threads = instruction.lanes.threads

    def prepare(self, sch: Schedule, block: Block) -> None:
        if plan := sch.own_plan(block):
            rewrite(_planned(sch, block, plan))

    def tile(self, sch: Schedule, block: Block) -> None:
        sch.rule("gpu-tiling", thread_axis="threadIdx.y").tile(sch, block)

    def place(self, sch: Schedule, block: Block) -> None:
        if not (plan := sch.own_plan(block)):
            return
        gemm, (stages, steps) = _planned(sch, block, plan), plan.roles[Role.REDUCTION]
        instruction, layouts = gemm.instruction, gemm.layouts
        priors = WarpgroupTiles if instruction.reads_shared else WarpTiles
        row_padding, is_async, depth = priors(sch, block, [instruction]).draw_pipeline(plan)
        fragments.stage(sch, block, stages, row_padding)
        fragments.accumulate(sch, block, plan, instruction)
        for side, layout in enumerate(() if instruction.reads_shared else layouts):
            tile, intrinsic = instruction.operand(side, layout), instruction.load(side, layout)
            fragments.load(sch, block, side, steps, tile, intrinsic)
        sch.tensorize(sch.loops(sch.decompose_reduction(block, stages))[-2], instruction.fill)
        sch.tensorize(plan.roles[Role.LANE][0], instruction.multiply(*layouts))
        if is_async:
            sch.annotate(stages, GpuTarget.FETCH_AHEAD, depth)
        elif depth > 1:  # Two fetches, which run ahead, and then the loop over the steps.
            sch.annotate(stages, "software_pipeline_stage", [0, 0, depth - 1])
            sch.annotate(stages, "software_pipeline_order", [0, 1, 2])


def _planned(sch: Schedule, block: Block, plan: Plan) -> Gemm:
    """What `plan` chose, for the block as it now stands."""
    instruction = next(row for row in INSTRUCTIONS if plan.intrinsic in row.intrinsics())
    return Gemm.of(sch, block, instruction, [math.prod(x[1:]) for x in plan.tiles[1:]])
