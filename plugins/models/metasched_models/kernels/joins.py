"""The element of a concatenation."""

from typing import Any

import numpy as np
from tvm import tirx

from ..graph.nodes import Concat, Node, Slice, is_fixed
from .elements import Element, Index


def by_branches(parts: list[Element], extents: list[Any], axis: int) -> Element:
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    low = by_branches(parts[:half], extents[:half], axis)
    high, border = by_branches(parts[half:], extents[half:], axis), sum(extents[:half])
    return lambda i: tirx.if_then_else(
        i[axis] < border, low(i), high([*i[:axis], i[axis] - border, *i[axis + 1 :]])
    )


def by_windows(x: Node, elements: dict[Node, Element]) -> Element | None:
    """Where it stacks a grid of windows on one tensor, the index says which with no branch."""
    slices = [part.op for part in x.inputs if isinstance(part.op, Slice)]
    if not isinstance(x.op, Concat) or not len(x.inputs) == len(slices) == x.shape[x.op.axis]:
        return None
    (source, steps), *others = {
        (part.inputs[0], op.steps) for part, op in zip(x.inputs, slices, strict=True)
    }
    if others or source not in elements or not all(is_fixed(op.starts) for op in slices):
        return None
    axis, counters = (
        x.op.axis,
        [_counter(starts) for starts in np.array([op.starts for op in slices]).T],
    )
    grid = [counter for counter in counters if counter]
    if len(grid) < x.rank:
        return None

    def element(index: Index) -> Any:
        starts = (first + index[axis] // hold % count * gap for first, gap, hold, count in grid)
        within = (0 if dim == axis else i * steps[dim] for dim, i in enumerate(index))
        return elements[source]([a + b for a, b in zip(within, starts, strict=True)])

    return element


def _counter(values: np.ndarray[Any, Any]) -> tuple[int, int, int, int] | None:
    """If value n is `first + n // hold % count * gap`, those four."""
    first, count = int(values[0]), len(set(values))
    hold = int(np.argmax(values != first)) or 1
    gap = int(values[hold % len(values)]) - first
    is_so = np.array_equal(values, first + np.arange(len(values)) // hold % count * gap)
    return (first, gap, hold, count) if is_so else None
