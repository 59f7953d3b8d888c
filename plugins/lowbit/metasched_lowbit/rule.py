"""The rule. It regroups a sum into blocks of integers, and lets the ordinary rules tile it."""

from typing import Any

from metasched.rules import Block, Choice, Contraction, CpuTarget, Rule, Schedule

from .regroup import regroup
from .scaled import BlockProduct

_NEEDS_DOTPROD = (
    "int8 activations are summed as floats, which is several times slower than with the plugin "
    "dotprod. Install metasched-plugin-dotprod; from a checkout: pip install ./plugins/dotprod"
)


class UseLowBit(Rule):
    """Compute a matmul over block-quantised weights, which are unpacked only in registers.

    With int8 rows, each block is summed by dot-product instructions and then scaled. With float
    rows, the steps that share a word of codes are unrolled.
    """

    name = "use-low-bit"
    calls = ("multi-level-tiling",)

    def inline(self, sch: Schedule, block: Block) -> None:
        found = BlockProduct.of(Contraction.of(sch.info(block)))
        if not found or not isinstance(sch.target, CpuTarget):
            return
        if sch.plan_of(block) or not sch.axis_loops(block):
            return
        if dots := found.rows and _dot_products(sch):
            func, name = regroup(sch.func, found, dots.dot_of_codes)
            sums = next(new for new in sch.rewrite(func) if new.node.name_hint == name)
            sch.claim(sums)  # LLVM does well with a short sum of bytes.
        # Each vector of columns holds a block's unpacked codes in registers, for all rows to use.
        vectors = sch.sample("vectors_a_row", Choice([1, 2, 4], [6, 1, 1] if dots else [1, 2, 1]))
        tiling = sch.rule(
            "multi-level-tiling",
            ragged=True,
            transposed=False,
            whole_vectors=True,
            max_vectors=vectors,
            max_accumulators=sch.target.vector_registers * (3 if dots else 5) // 8,
        )
        tiling.plan(sch, block)
        if plan := sch.own_plan(block):
            plan.intrinsic = "dot_of_codes" if dots else None
            plan.steps = 1 if dots else 32 // found.weights.bits

    def tile(self, sch: Schedule, block: Block) -> None:
        if (plan := sch.own_plan(block)) and plan.tiles:
            sch.rule("multi-level-tiling").tile(sch, block)


def _dot_products(sch: Schedule) -> Any:
    """The rule that knows the instructions, if it is installed and the target has one."""
    if not sch.has_rule("use-dot-product"):
        return sch.decline(_NEEDS_DOTPROD, warn=True)
    dots: Any = sch.rule("use-dot-product")
    return dots if dots.sums_codes(sch.target) else None
