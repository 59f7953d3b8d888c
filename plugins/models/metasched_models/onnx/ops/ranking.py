"""TopK, as a scan whose every round finds the next best element of each row."""

import numpy as np

from ...graph.constraints import require_at_most
from ...graph.nodes import Node, Unsupported, constant, nominal
from ...graph.symbolic import iota
from ...graph.tensors import (
    along,
    apply,
    broadcast,
    cast,
    concat,
    move_axis,
    reduce,
    reshape,
    scan,
    widened,
)
from .indexing import gather_elements
from .table import Ints, converts, extents

_MOST_ROUNDS = 128
_SHORT_ROW = 1024
"""Beyond both, the framework's sort is far faster."""


@converts("TopK")
def top_k(
    x: Node, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1, label: str
) -> tuple[Node, Node]:
    """Of equal elements the first comes first. NaN counts as the greatest."""
    (count,), rows = extents(k), move_axis(x, axis, -1)
    length = rows.shape[-1]
    if nominal(count) > _MOST_ROUNDS and nominal(length) > _SHORT_ROW:
        raise Unsupported(f"it takes over {_MOST_ROUNDS} elements of long rows")
    require_at_most(count, length)
    keys = _keys(reshape(rows, (1, -1, length)))
    keys = keys if largest else apply("bitwise_xor", keys, -1)
    start = constant([[[np.iinfo(keys.dtype).max]], [[-1]]], keys.dtype)
    first = broadcast(start, (2, keys.shape[1], 1))
    nothing = along(keys, 0, slice(0))
    states = scan(_next_best, count, first, [], keys, ranks=True) if count != 0 else nothing
    places = reshape(along(states, 1, slice(1, 2)), (count, *rows.shape[:-1]))
    indices = cast(move_axis(places, 0, axis), "int64")
    return gather_elements(x, indices, axis=axis, label=label), indices


def _next_best(state: Node, keys: Node) -> Node:
    """A state is each row's key and its place, on top of each other."""
    key, place = along(state, 0, slice(1)), along(state, 0, slice(1, 2))
    places, limits = iota((1, 1, keys.shape[2]), dtype=keys.dtype), np.iinfo(keys.dtype)
    is_later_tie = apply("and", apply("equal", keys, key), apply("less", place, places))
    is_left = apply("or", apply("less", keys, key), is_later_tie)
    best = reduce("max", apply("where", is_left, keys, limits.min), [2])
    is_hit = apply("and", is_left, apply("equal", keys, best))
    return concat([best, reduce("min", apply("where", is_hit, places, limits.max), [2])], 0)


def _keys(x: Node) -> Node:
    """Signed integers that are in the order of its elements."""
    x = widened(x)
    dtype = "int64" if np.dtype(x.dtype).itemsize == 8 or x.dtype == "uint32" else "int32"
    limits = np.iinfo(dtype)
    if not x.is_float:
        return apply("bitwise_xor", cast(x, dtype), limits.min * (x.dtype == "uint64"))
    bits = apply("bitcast", x, dtype=dtype)
    size = apply("bitwise_and", bits, limits.max)
    signed = apply("where", apply("less", bits, 0), apply("sub", 0, size), size)
    return apply("where", apply("isnan", x), limits.max, signed)
