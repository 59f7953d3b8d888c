"""The unscheduled program, in a loop order that is quick enough to be the reference."""

import contextlib

from tvm import tirx

from metasched.errors import Reject
from metasched.language.recorder import Block
from metasched.language.schedule import Schedule

HEAVY_ITERATIONS = 50_000_000


def reference_program(sch: Schedule) -> tirx.PrimFunc:
    """The unscheduled program, with the loops of heavy reductions interchanged.

    Each element still gets the same operations in the same order, so the results are the same to
    the bit. Left alone, a large matmul would take longer than its whole tuning budget.
    """
    for block in sch.blocks():
        with contextlib.suppress(Reject):
            _interchange(sch, block)
    return sch.func


def _interchange(sch: Schedule, block: Block) -> None:
    info, loops = sch.info(block), sch.axis_loops(block)
    if not info or not loops or not info.is_reduction or info.iterations < HEAVY_ITERATIONS:
        return
    spatial = [axis for axis in info.spatial_axes if info.axes[axis].extent > 1]
    if len(spatial) < 2:
        return
    nest = sch.loops(block)
    if all(read.stride(spatial[-1]) in (0, 1) for read in info.reads):
        innermost = loops[spatial[-1]]
        sch.reorder(*(loop for loop in nest if loop is not innermost), innermost)
    sch.parallel(loops[spatial[0]])
