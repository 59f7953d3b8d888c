"""The rule. It regroups a sum into words, lets the ordinary rules tile it, and swaps the lanes."""

from collections.abc import Sequence
from typing import Any

from metasched.rules import Block, Choice, Contraction, CpuTarget, Role, Rule, Schedule, Target

from . import codes
from .amx import ON_TILES
from .bounds import magnitude
from .instructions import SIDE, Instruction, candidates, on_tiles, runs_on
from .intrinsics import in_scopes
from .regroup import lane_axis, regroup, steps

_FEW_ROWS = 4


class UseDotProduct(Rule):
    """Compute a matmul or a convolution of narrow numbers with dot-product instructions.

    It goes last in a space: it claims its blocks once inlining is done, and ends their schedules.
    """

    name = "use-dot-product"
    calls = ("auto-inline", "multi-level-tiling", "hoist-init")

    widen: bool = False
    """On x86 without VNNI, widen 8-bit operands for the 16-bit `vpmaddwd`, and do not decline."""

    def inline(self, sch: Schedule, block: Block) -> None:
        product = Contraction.of(sch.info(block))
        if not product or sch.plan_of(block) or not sch.axis_loops(block):
            return
        if not (row := self._instruction(sch, block, product)):
            return
        made = regroup(sch.func, product, row)
        blocks = {str(new.node.name_hint): new for new in sch.rewrite(made.func)}
        # Casting, quantising or padding on the way into a copy saves a pass.
        cheap = [producer for copy in made.copies for producer in sch.producers(blocks[copy])]
        if made.column_sums and made.correction:
            sch.claim(blocks[made.column_sums])
            cheap.append(blocks[made.correction])
        for each in dict.fromkeys(cheap):
            sch.rule("auto-inline").inline(sch, each)
        # No default takes AMX, so a kernel gets it only by being checked and timed with it.
        tiles = on_tiles(row, sch.target) if isinstance(sch.target, CpuTarget) else None
        tiles = tiles if tiles and sch.sample("amx", Choice([False, True], default=False)) else None
        options = {"ragged": True, "transposed": False, "whole_vectors": True}
        sch.rule("multi-level-tiling", **options, square=tiles and SIDE).plan(sch, block)
        if plan := sch.own_plan(block):
            plan.intrinsic = f"{row.name} {tiles.mnemonic}" if tiles else row.name
            plan.steps = 1 if tiles else None

    def tile(self, sch: Schedule, block: Block) -> None:
        if (plan := sch.own_plan(block)) and plan.intrinsic:
            sch.rule("multi-level-tiling").tile(sch, block)

    def finish(self, sch: Schedule, block: Block) -> None:
        if (plan := sch.own_plan(block)) and plan.intrinsic:
            sch.rule("hoist-init").finish(sch, block)  # Unless the space has done so.
            totals, left, right = (region.source.scope() for region in block.node.reads)
            name, _, mnemonic = plan.intrinsic.partition(" ")
            if mnemonic and (serial := [x for x in sch.own_loops(block) if x.is_serial]):
                sch.annotate(serial[-1], ON_TILES, mnemonic)
            sch.tensorize(plan.roles[Role.LANE][-1], in_scopes(name, (left, right, totals)))

    def sums_codes(self, target: Target) -> bool:
        """For other rules: whether `dot_of_codes` has an instruction there."""
        return codes.instruction_for(target) is not None

    def dot_of_codes(
        self, start: Any, first: Any, last: Any, words: Sequence[Any], bits: int
    ) -> Any:
        """For other rules: `start` plus the products of up to 32 int8 numbers with unsigned codes.

        The numbers lie side by side, from the load `first` to the load `last`. Each of `words` has
        four codes of up to `bits`, a byte each.
        """
        return codes.call(start, first, last, words, bits)

    def _instruction(self, sch: Schedule, block: Block, product: Contraction) -> Instruction | None:
        target, types = sch.target, f"{product.left.dtype} times {product.right.dtype}"
        if not isinstance(target, CpuTarget):
            return None
        most, lanes = magnitude(sch, block, product.right.value), lane_axis(product)
        rows = candidates(product, target, widen=self.widen, magnitude=most)
        row = next((row for row in rows if runs_on(row, target)), None)
        if not rows:
            sch.decline(f"no instruction sums {types} in {product.info.write.dtype}")
        elif lanes is None:
            sch.decline("no one operand runs along the result's last axis, as when depthwise")
        elif row is None:
            fastest = candidates(product, target, widen=False) or rows
            needed = " or ".join(dict.fromkeys(row.feature for row in fastest))
            sch.decline(f"{types} needs {needed}, which {target} lacks.", warn=True)
        elif product.info.axes[lanes].extent * row.width < row.lanes:
            sch.decline("the result is too narrow to gain")
        elif any(product.info.axes[axis].is_open for axis in product.depth):
            sch.decline("the sum's length is open")
        elif steps(product, row.width) < 2:
            sch.decline("the sum is too short to gain")
        elif _is_streamed(sch, product):
            sch.decline("it has too few rows to pay for regrouping an operand in each call")
        else:
            return row
        return None


def _is_streamed(sch: Schedule, product: Contraction) -> bool:
    """Whether the right operand varies and is hardly reused, and a vector can run along the sum."""
    varies = not all(sch.is_constant(read.buffer) for read in product.right.reads)
    is_along = all(x.is_contiguous_along(product.depth) for x in (product.left, product.right))
    return varies and is_along and product.sizes[1] < _FEW_ROWS
