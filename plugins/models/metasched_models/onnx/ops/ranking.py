"""TopK, as a scan whose every round finds the next best element of each row."""

from collections.abc import Sequence

import numpy as np

from metasched.sizes import Extent

from ...graph.constraints import require_at_most
from ...graph.nodes import Node, Unsupported, constant, nominal
from ...graph.scanning import scan
from ...graph.symbolic import iota
from ...graph.tensors import (
    along,
    apply,
    broadcast,
    cast,
    move_axis,
    reduce,
    reshape,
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
    keys = ordered_keys(reshape(rows, (-1, length)))
    keys = keys if largest else apply("bitwise_xor", keys, -1)
    places = _best_places(keys, count) if count != 0 else along(keys, 0, slice(0))
    indices = cast(move_axis(reshape(places, (count, *rows.shape[:-1])), 0, axis), "int64")
    return gather_elements(x, indices, axis=axis, label=label), indices


def _best_places(keys: Node, count: Extent) -> Node:
    """The states are the key that each row gave last, and its place."""
    places, limits = iota((1, keys.shape[1]), dtype=keys.dtype), np.iinfo(keys.dtype)

    def next_best(states: Sequence[Node], _: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        key, place = states
        is_later_tie = apply("and", apply("equal", keys, key), apply("less", place, places))
        is_left = apply("or", is_later_tie, apply("less", keys, key))
        best = reduce("max", apply("where", is_left, keys, limits.min), [1])
        is_new = apply("or", apply("less", best, key), apply("less", place, places))
        is_hit = apply("and", is_new, apply("equal", keys, best))
        found = reduce("min", apply("where", is_hit, places, limits.max), [1])
        return [best, found], [found]

    firsts = [broadcast(constant(n, keys.dtype), (keys.shape[0], 1)) for n in (limits.max, -1)]
    return scan(next_best, count, firsts, ranks=True)[1][0]


def ordered_keys(x: Node) -> Node:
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
