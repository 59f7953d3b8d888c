"""Laying a result out along its vectors."""

from typing import Any

from metasched.rules import Block, Rule, Schedule


class TransposeResult(Rule):
    """Accumulate with the planned vector axis last, where the result has it elsewhere."""

    name = "transpose-result"

    def prepare(self, sch: Schedule, block: Block) -> None:
        plan, info = sch.plan_of(block), sch.info(block)
        if not plan or not plan.tiles or not info or plan.vector_axis is None:
            return
        dim = info.write.dim_of(plan.vector_axis)
        if dim is None or info.write.stride(plan.vector_axis) == 1:
            return
        if sch.is_output(block):
            sch.cache_write(block, 0, "global")  # The copy becomes the epilogue.

        def lanes_last(*index: Any) -> list[Any]:
            return [*index[:dim], *index[dim + 1 :], index[dim]]

        sch.transform_layout(block, ("write", 0), lanes_last)
