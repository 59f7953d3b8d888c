"""Inlining cheap blocks."""

import contextlib
from typing import Annotated

from pydantic import Field

from metasched.rules import Block, BlockInfo, Reject, Rule, Schedule


class AutoInline(Rule):
    """Compute an elementwise block inside its consumers, where that repeats little work."""

    name = "auto-inline"

    max_repeated_operations: Annotated[int, Field(ge=0)] = 2
    """A block with more arithmetic than this is inlined only if each value is used once."""
    conditionals: bool = False
    """Also inline a block that branches, such as padding, into a reduction that reuses it."""

    def inline(self, sch: Schedule, block: Block) -> None:
        info = sch.info(block)
        if not info or info.is_reduction or sch.is_output(block) or not sch.axis_loops(block):
            return
        consumers = [sch.info(consumer) for consumer in sch.consumers(block)]
        if sch.plan_of(block) or any(map(sch.plan_of, sch.consumers(block))):
            return  # The rule that has claimed them counts on these blocks as they are.
        if consumers and all(consumers) and self._pays(sch, info, list(filter(None, consumers))):
            with contextlib.suppress(Reject):
                sch.compute_inline(block)

    def _pays(self, sch: Schedule, info: BlockInfo, consumers: list[BlockInfo]) -> bool:
        buffer = info.write.buffer
        if info.reads and info.operations and sch.is_constant(buffer):
            return False  # Left alone, it is computed ahead of time.
        uses = [(consumer, read) for consumer in consumers for read in consumer.reads_of(buffer)]
        # Writing `x[i] * x[i]` loads one element twice, and computes it once.
        distinct = {(consumer, str(read.indices)): consumer.reuse(read) for consumer, read in uses}
        if sum(distinct.values()) <= 1:
            return True
        if (
            info.calls_library
            or info.operations > self.max_repeated_operations + info.is_conditional
        ):
            return False
        is_reduced = any(c.is_reduction and reuse > 2 for (c, _), reuse in distinct.items())
        if info.is_conditional:
            return self.conditionals or not is_reduced
        # A reduction's innermost loop has no time to spare, though a mere copy costs it nothing.
        return not is_reduced or info.operations == 0
