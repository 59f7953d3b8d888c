"""Unrolling on a GPU."""

from typing import Annotated

from pydantic import Field

from metasched.rules import Block, Choice, Rule, Schedule

from .binding import is_bound

_LIMIT = "pragma_auto_unroll_max_step"
_STEPS = {0: 1, 16: 2, 64: 4, 256: 5, 1024: 1}


class GpuUnroll(Rule):
    """Have nvcc unroll each kernel's inner loops, up to a sampled number of statements."""

    name = "gpu-unroll"

    max_steps: Annotated[int, Field(ge=0)] = 1024
    """The largest limit to draw. Compile time grows with it."""

    def finish(self, sch: Schedule, block: Block) -> None:
        loops = sch.loops(block)
        if not loops or not is_bound(loops[0]) or _LIMIT in loops[0].node.annotations:
            return
        if any(loop.is_serial for loop in loops):
            limits = {steps: weight for steps, weight in _STEPS.items() if steps <= self.max_steps}
            sch.annotate(loops[0], _LIMIT, sch.sample("steps", Choice(limits, limits.values())))
            sch.annotate(loops[0], "pragma_unroll_explicit", 0)
