"""Embedding bags, as a lookup and a reduction of its segments."""

from typing import Any

from ...graph.nodes import Node, Unsupported, identity
from ...graph.symbolic import iota, sizes
from ...graph.tensors import along, apply, cast, concat, reduce_segments, reshape, take, widened
from .checking import after, refusing
from .table import converts

_SUM, _MEAN, _MAX = range(3)


@converts("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Node,
    ids: Node,
    offsets: Node,
    scales_gradients: bool,
    mode: int,
    is_sparse: bool,
    weights: Node | None,
    has_last_offset: bool,
    padding: int | None = None,
    *,
    label: str,
) -> Any:
    """An empty bag gives zeros."""
    if ids.rank != 1 or offsets.size == 0:
        return NotImplemented
    borders = offsets if has_last_offset else concat([offsets, sizes([ids.size], offsets.dtype)], 0)
    starts, ends = along(borders, 0, slice(-1)), along(borders, 0, slice(1, None))
    is_late_start = apply("and", apply("equal", iota(starts.shape), 0), apply("less", 0, starts))
    is_outside = apply("or", apply("less", starts, 0), apply("less", ids.size, ends))
    is_bad = apply("or", apply("or", is_late_start, is_outside), apply("less", ends, starts))
    is_last = apply("equal", iota(starts.shape), starts.size - 1)
    is_bad = apply("or", is_bad, apply("and", is_last, apply("less", ends, ids.size)))
    starts = after(refusing(is_bad, label), starts)

    reducer: Any = "max" if mode == _MAX else "sum"
    rows, counts = widened(take(table, ids, 0, label, wraps=False)), apply("sub", ends, starts)
    if weights is not None:
        rows = apply("mul", rows, reshape(widened(weights), (-1, 1)))
    if padding is not None and padding >= 0:
        is_real = apply("not", apply("equal", ids, padding))
        rows = apply("where", reshape(is_real, (-1, 1)), rows, identity(reducer, rows.dtype))
        counts = reduce_segments("sum", cast(is_real, "int32"), starts, ends)
    result, counts = reduce_segments(reducer, rows, starts, ends), reshape(counts, (-1, 1))
    if mode == _MEAN:
        result = apply("div", result, cast(apply("max", counts, 1), result.dtype))
    if mode == _MAX:
        result = apply("where", apply("equal", counts, 0), 0, result)
    return result, _for_gradients, _for_gradients, _for_gradients


def _for_gradients() -> Node:
    raise Unsupported("what it saves for PyTorch's own gradient is not supported")
