"""Products in which each run of rows has a matrix of its own, as in a mixture of experts."""

from typing import Any

from ...graph.nodes import Node, nominal
from ...graph.symbolic import iota
from ...graph.tensors import apply, cast, matmul, pad, reduce, reshape, scatter, take
from .table import converts, filled, operand

_TILE_ROWS = {0: 1, 3: 4, 8: 16, 64: 32, 192: 48}
"""By the least mean length of a run. Taller tiles are faster, and have more padding."""


@converts("_grouped_mm transformers::grouped_mm_fallback")
def grouped_product(x: Node, weights: Node, ends: Node, *others: Any, label: str) -> Any:
    """Each run is padded to whole tiles of rows, and each tile looks its matrix up.

    So the shapes are known, and only the matrices that have rows are read.
    """
    if (x.rank, weights.rank) != (2, 3) or any(y is not None for y in others[:1]):
        return NotImplemented
    count, groups = x.shape[0], weights.shape[0]
    height = max(n for least, n in _TILE_ROWS.items() if nominal(count) >= least * nominal(groups))
    tiles = (count + groups * (height - 1)) // height

    ends = reshape(apply("min", apply("max", cast(ends, "int32"), 0), count), (1, groups))
    starts = pad(ends, [0, 1], [0, -1])
    gaps = apply("mod", apply("sub", starts, ends), height)
    rows = iota((count, 1), dtype="int32")
    is_past = apply("less_equal", ends, rows)
    places = apply("add", rows, reduce("sum", apply("where", is_past, gaps, 0), [1]))
    owners = reduce("sum", cast(is_past, "int32"), [1])
    is_owned = apply("less", owners, groups)

    def spread(values: Node, at: Node, extent: Any) -> Node:
        at = apply("where", is_owned, at, -1)
        return reshape(scatter(filled((extent, 1), 0, "int32"), at, values, 0, None), (extent,))

    places = apply("min", apply("max", places, 0), tiles * height - 1)
    sources = reshape(spread(rows, places, tiles * height), (tiles, height))
    chosen = take(weights, spread(owners, apply("div", places, height), tiles), 0, label)
    products = reshape(matmul(take(x, sources, 0, label), chosen), (tiles * height, -1))
    return apply("where", is_owned, take(products, reshape(places, (count,)), 0, label), 0)


@converts("histc")
def histogram(x: Node, bins: int, low: Any, high: Any) -> Any:
    """It counts each run's rows. Without limits, it would take them from the data."""
    if low == high or not x.is_float or not isinstance(bins, int):
        return NotImplemented
    values = reshape(operand(x, x.dtype), (x.size,))
    is_inside = apply("and", apply("less_equal", low, values), apply("less_equal", values, high))
    scaled = apply("div", apply("mul", apply("sub", values, low), bins), high - low)
    places = apply("min", cast(apply("where", is_inside, scaled, -1), "int32"), bins - 1)
    return scatter(filled((bins,), 0, "int32"), places, filled(values.shape, 1, "int32"), 0, "add")
