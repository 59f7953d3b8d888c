"""Reductions along axes."""

import functools
from collections.abc import Callable, Sequence

from ...graph.constraints import require_at_most
from ...graph.nodes import Node, Reducer
from ...graph.pairs import could_be_pairs
from ...graph.symbolic import iota
from ...graph.tensors import apply, cast, mean, reduce, widened
from .ranking import ordered_keys
from .reshaping import squeeze
from .table import CONVERTERS, Ints, ints

Reduction = Callable[[Node, Sequence[int]], Node]


def _extreme(reducer: Reducer, x: Node, axes: Sequence[int]) -> Node:
    return reduce(reducer, cast(x, "uint8") if x.dtype == "bool" else x, axes)


def _sum_of_squares(x: Node, axes: Sequence[int]) -> Node:
    return reduce("sum", apply("mul", x, x), axes)


def _log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    """In the form of a softmax, which can be taken in one pass. An infinite peak decides alone."""
    x = x if x.is_float else cast(x, "float64")
    peak = reduce("peak", x, axes)
    total = reduce("sum", apply("exp", apply("sub", x, peak)), axes)
    return apply("where", apply("isinf", peak), peak, apply("add", apply("log", total), peak))


def _convert(
    reduction: Reduction,
    x: Node,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    dims = ints(axes) or ([] if noop_with_empty_axes else list(range(x.rank)))
    result = cast(reduction(widened(x), dims), x.dtype)
    return result if keepdims or not dims else squeeze(result, dims)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": functools.partial(reduce, "sum"),
    "ReduceProd": functools.partial(reduce, "prod"),
    "ReduceMax": functools.partial(_extreme, "max"),
    "ReduceMin": functools.partial(_extreme, "min"),
    "ReduceMean": mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes: reduce("sum", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", _sum_of_squares(x, axes)),
    "ReduceLogSum": lambda x, axes: apply("log", reduce("sum", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _position(
    reducer: Reducer, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    extent = x.shape[axis]
    require_at_most(1, extent)
    positions = iota((extent, *[1] * (x.rank - 1 - axis % x.rank)), dtype="int32")
    if could_be_pairs(x) and not select_last_index:
        found = _in_one_pass(reducer, x, positions, axis)
    else:
        is_hit = apply("equal", x, reduce(reducer, x, [axis]))
        is_hit = apply("or", is_hit, apply("isnan", x)) if x.is_float else is_hit
        hits = apply("where", is_hit, positions, 0 if select_last_index else extent - 1)
        found = cast(reduce("max" if select_last_index else "min", hits, [axis]), "int64")
    return found if keepdims else squeeze(found, [axis])


def _in_one_pass(reducer: Reducer, x: Node, positions: Node, axis: int) -> Node:
    """The least of integers that hold a float32's rank, and then its position."""
    keys = apply("bitwise_xor", ordered_keys(x if reducer == "max" else apply("mul", x, -1)), -1)
    both = apply(
        "bitwise_or", apply("shift_left", cast(keys, "int64"), 32), cast(positions, "int64")
    )
    return apply("bitwise_and", reduce("min", both, [axis]), 2**31 - 1)


CONVERTERS |= {name: functools.partial(_convert, how) for name, how in _REDUCTIONS.items()}
CONVERTERS |= {
    "ArgMax": functools.partial(_position, "max"),
    "ArgMin": functools.partial(_position, "min"),
}
