"""Splitting a reduction's initialisation off."""

import contextlib

from metasched.rules import Block, Reject, Rule, Schedule


class HoistInit(Rule):
    """Initialise a reduction in front of its loops, in place of testing for the first step in them.

    It goes last: the new block inherits the loops' kinds, and TVM schedules no further after it.
    """

    name = "hoist-init"

    def finish(self, sch: Schedule, block: Block) -> None:
        info = sch.info(block)
        if not info or info.node.init is None:
            return
        for loop, axes in sch.loop_axes(block).items():
            if axes.intersection(info.reduction_axes):
                with contextlib.suppress(Reject):
                    sch.decompose_reduction(block, loop)
                return
