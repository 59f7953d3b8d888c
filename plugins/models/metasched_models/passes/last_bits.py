"""The floats in which a last-bit difference could become a whole step, in whatever kernel."""

from collections.abc import Iterable

from ..graph.nodes import Concat, Map, Node, Reshape, Take, View, in_order
from .rounding import is_rounding

_STEPS = "bitcast ceil equal floor less less_equal mod nearbyint remainder"


def feeding_steps(outputs: Iterable[Node]) -> set[Node]:
    """Those whose elements are later rounded, compared or made integers, with no sum between.

    Quantising does not count: the check looks at each such result, and allows it one step.
    """
    feeding: set[Node] = set()
    for x in reversed(list(in_order(outputs))):
        is_carried = isinstance(x.op, Map | View | Reshape | Concat | Take) and not is_rounding(x)
        if _is_step(x) or (is_carried and x in feeding):
            feeding.update(operand for operand in x.inputs if operand.is_float)
    return feeding


def _is_step(x: Node) -> bool:
    if x.op == Map("cast"):
        return not x.is_float
    return isinstance(x.op, Map) and x.op.function in _STEPS.split()
