"""Operators that look elements up. Only `x[indices]` counts a negative index from the end."""

from collections.abc import Sequence
from typing import Any

from metasched.sizes import Extent

from ...graph.nodes import Node, Unsupported, nominal
from ...graph.tensors import (
    apply,
    broadcast,
    cast,
    compact,
    reduce,
    reshape,
    take,
    transpose,
    with_rank,
)
from ...onnx.ops.indexing import gather_elements, look_up
from .elementwise import compare
from .table import Operand, converts, filled, typed

_MOST_BORDERS = 1024


def from_the_start(indices: Node, extent: Extent) -> Node:
    """A negative one is put out of range."""
    distinct = compact(indices)
    return broadcast(apply("where", apply("less", distinct, 0), extent, distinct), indices.shape)


def _rows(x: Node, indices: Node, axis: int, label: str) -> Node:
    if indices.value is not None and (indices.value < 0).any():
        raise Unsupported("it has a negative index")
    return take(x, indices, axis, label, wraps=False)


@converts("embedding")
def embedding(table: Node, indices: Node, *for_gradients: Any, label: str) -> Node:
    return _rows(table, indices, 0, label)


@converts("index_select")
def index_select(x: Node, dim: int, indices: Node, *, label: str) -> Node:
    rows = _rows(with_rank(x, max(x.rank, 1)), reshape(indices, [indices.size]), dim, label)
    return rows if x.rank else reshape(rows, ())


@converts("gather")
def gather(x: Node, dim: int, indices: Node, *, label: str) -> Node:
    if indices.size == 0:
        return filled(indices.shape, 0, x.dtype)
    x, at = (with_rank(each, max(each.rank, 1)) for each in (x, indices))
    found = gather_elements(x, from_the_start(at, x.shape[dim]), axis=dim, label=label)
    return reshape(found, indices.shape)


def indexed(indices: Sequence[Node | None]) -> tuple[list[int], list[Node], int]:
    """The dimensions that have indices, those indices, and where their shape goes in the result."""
    given = {dim: x for dim, x in enumerate(indices) if x is not None}
    if any(x.dtype in ("bool", "uint8") for x in given.values()):
        raise Unsupported("the number of elements that a mask picks depends on its values")
    is_run = max(given) - min(given) + 1 == len(given)
    return list(given), list(given.values()), min(given) if is_run else 0


@converts("index.Tensor _unsafe_index.Tensor")
def index(x: Node, indices: Sequence[Node | None], *, label: str) -> Node:
    dims, given, place = indexed(indices)
    if len(dims) == 1:
        return take(x, given[0], place, label)
    others = [dim for dim in range(x.rank) if dim not in dims]
    found = look_up(transpose(x, [*dims, *others]), given, label)
    count = found.rank - len(others)
    rest = range(count, found.rank)
    return transpose(found, [*rest[:place], *range(count), *rest[place:]])


@converts("searchsorted.Tensor searchsorted.Scalar")
def search(
    borders: Node, values: Operand, *, out_int32: bool, right: bool, side: Any, sorter: Any
) -> Any:
    """Each value counts the borders before it, which suits only a few of them."""
    if nominal(borders.shape[-1]) > _MOST_BORDERS:
        raise Unsupported(f"it searches over {_MOST_BORDERS} elements")
    wanted = values if isinstance(values, Node) else typed(values, "float64")
    column = reshape(wanted, (*wanted.shape, 1))
    row = reshape(borders, (*borders.shape[:-1], *[1] * bool(wanted.rank), borders.shape[-1]))
    # A NaN goes last.
    is_after = compare("gt" if right or side == "right" else "ge", row, column)
    count = reduce("sum", cast(apply("not", is_after), "int32"), [-1])
    return reshape(count, wanted.shape)


@converts("bucketize")
def bucketize(values: Operand, borders: Node, *, out_int32: bool, right: bool) -> Any:
    return search(borders, values, out_int32=out_int32, right=right, side=None, sorter=None)
