"""Operators that write a part of a tensor. Updates in place come down to these."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from metasched.sizes import Extent

from ...graph.dimensions import broadcast_shapes, inverse, sliced_range
from ...graph.nodes import Node, Unsupported, identity
from ...graph.symbolic import iota
from ...graph.tensors import (
    apply,
    broadcast,
    compact,
    conformed,
    pad,
    reshape,
    sliced,
    transpose,
    with_rank,
)
from ...onnx.ops.indexing import flat_index
from ...onnx.ops.scattering import scatter_elements, scattered
from .indexing import from_the_start, indexed
from .reshaping import diagonal, pad_outwards, position, strided_places, unsqueeze
from .table import Operand, Tensor, converts, defines, filled, operand, replaced, typed

_REDUCTIONS = {None: "none", "add": "add", "sum": "add", "multiply": "mul", "prod": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _written(x: Node, source: Node, dim: int, start: Extent, step: int, count: Extent) -> Node:
    source = typed(conformed(source, replaced(x.shape, dim, count)), x.dtype)
    if count == x.shape[dim] or count == 0:
        return x if count == 0 else source
    rest = x.shape[dim] - (start + (count - 1) * step + 1)
    before, after = (replaced([0] * x.rank, dim, amount) for amount in (start, rest))
    spread = partial(pad, before=before, after=after, strides=replaced([1] * x.rank, dim, step))
    if (filler := compact(x).value) is not None and filler.size == 1 and x.is_float:
        return spread(source, value=filler.item())  # As in the gradient of a slice.
    is_new = spread(filled(replaced([1] * x.rank, dim, count), True, "bool"))
    return apply("where", is_new, spread(source), x)


@converts("slice_scatter")
def write_slice(x: Node, source: Node, dim: int, start: Any, end: Any, step: int) -> Node:
    return _written(x, source, dim % x.rank, *sliced_range(x.shape[dim], slice(start, end, step)))


@converts("select_scatter")
def write_row(x: Node, source: Node, dim: int, index: Extent) -> Node:
    return _written(x, unsqueeze(source, dim), dim % x.rank, position(index, x.shape[dim]), 1, 1)


def _write_flat(x: Node, places: Node, source: Node, label: str) -> Node:
    flat, at = reshape(x, [x.size]), reshape(places, [places.size])
    return reshape(put_rows(flat, 0, at, reshape(source, at.shape), False, label), x.shape)


@converts("diagonal_scatter")
def write_diagonal(x: Node, source: Node, *which: int, label: str) -> Node:
    return _write_flat(x, diagonal(reshape(iota((x.size,)), x.shape), *which), source, label)


@converts("as_strided_scatter prims.as_strided_scatter")
def write_strided(x: Node, source: Node, *layout: Any, label: str) -> Node:
    return _write_flat(x, strided_places(*layout), source, label)


def put_rows(
    x: Node, dim: int, at: Node, rows: Node, accumulates: bool, label: str, *, wraps: bool = True
) -> Node:
    """Along `dim`, at a vector of indices."""
    if rows.size == 0:
        return x
    at = reshape(at, replaced([1] * x.rank, dim, at.size))
    places = flat_index([x.shape[dim]], [at], label, wraps=wraps)
    rows = typed(rows, x.dtype)
    if accumulates:
        return scattered(operand(x, x.dtype), places, operand(rows, x.dtype), dim, "add")
    return scattered(x, places, rows, dim, "none")


@converts("index_put _unsafe_index_put")
def index_put(
    x: Node, indices: Sequence[Node | None], values: Node, accumulates: bool, *, label: str
) -> Node:
    *skipped, mask = indices
    if mask is not None and mask.dtype == "bool" and not any(skipped):
        return _put_where(x, len(skipped), mask, values, accumulates)
    dims, given, place = indexed(indices)
    others = [dim for dim in range(x.rank) if dim not in dims]
    order = [*others[:place], *dims, *others[place:]]
    before, after = ([x.shape[d] for d in side] for side in (others[:place], others[place:]))
    extents, shape = [x.shape[d] for d in dims], broadcast_shapes(*(i.shape for i in given))
    whole = (*before, *shape, *after)
    values = broadcast(reshape(values, values.shape[max(values.rank - len(whole), 0) :]), whole)
    if values.size == 0:
        return x
    at = given[0] if len(dims) == 1 else flat_index(extents, given, label)
    flat = reshape(transpose(x, order), (*before, math.prod(extents), *after))
    rows = reshape(values, (*before, at.size, *after))
    result = put_rows(flat, place, at, rows, accumulates, label)
    return transpose(reshape(result, (*before, *extents, *after)), inverse(order))


def _put_where(x: Node, skipped: int, mask: Node, values: Node, accumulates: bool) -> Node:
    """`x[mask] = value` needs no list of positions, whose length would depend on the mask."""
    after = x.rank - skipped - mask.rank
    extra = max(values.rank - after, 0)
    if any(extent != 1 for extent in values.shape[:extra]):
        raise Unsupported("the number of elements that a mask picks depends on its values")
    new = typed(reshape(values, values.shape[extra:]), x.dtype)
    if accumulates:
        new = typed(apply("add", operand(x, x.dtype), operand(new, x.dtype)), x.dtype)
    return apply("where", reshape(mask, (*mask.shape, *[1] * after)), new, x)


def _index_rows(
    accumulates: bool, x: Node, dim: int, at: Node, rows: Node, *, alpha: Any = 1, label: str
) -> Node:
    whole = with_rank(x, max(x.rank, 1))
    dim %= whole.rank
    rows = reshape(rows, replaced(whole.shape, dim, at.size))
    rows = rows if alpha == 1 else apply("mul", operand(rows, x.dtype), operand(alpha, x.dtype))
    return reshape(put_rows(whole, dim, at, rows, accumulates, label, wraps=False), x.shape)


converts("index_copy")(partial(_index_rows, False))
converts("index_add")(partial(_index_rows, True))


@converts("put")
def put(x: Node, at: Node, values: Node, accumulates: bool, *, label: str) -> Node:
    flat, rows = reshape(x, [x.size]), reshape(values, [at.size])
    return reshape(put_rows(flat, 0, at, rows, accumulates, label), x.shape)


def gathered_back(gradient: Node, axis: int, at: Node, extent: Extent, label: str) -> Node:
    """The gradient of a lookup, by a vector of indices, along an axis of this extent."""
    zeros = filled(replaced(gradient.shape, axis, extent), 0, gradient.dtype)
    return put_rows(zeros, axis, at, gradient, True, label)


def _pad_gradient(mode: str, gradient: Node, x: Node, amounts: Sequence[int], *, label: str) -> Any:
    for number in range(len(amounts) // 2):
        axis, pair = x.rank - 1 - number, amounts[2 * number : 2 * number + 2]
        at = pad_outwards(mode, iota((x.shape[axis],)), pair)
        if at is NotImplemented:
            return at
        gradient = gathered_back(gradient, axis, at, x.shape[axis], label)
    return gradient


for _rank in "123":
    converts(f"reflection_pad{_rank}d_backward")(partial(_pad_gradient, "reflect"))
    converts(f"replication_pad{_rank}d_backward")(partial(_pad_gradient, "edge"))


@converts("embedding_dense_backward")
def embedding_gradient(
    gradient: Node, at: Node, count: Extent, padding: int, is_scaled: bool, *, label: str
) -> Any:
    if is_scaled:
        return NotImplemented
    rows, at = reshape(gradient, (at.size, gradient.shape[-1])), reshape(at, (at.size, 1))
    rows = apply("where", apply("equal", at, padding), 0, rows)
    return put_rows(filled((count, rows.shape[1]), 0, rows.dtype), 0, at, rows, True, label)


@converts("scatter")
def scatter(
    x: Node, dim: int, at: Node, source: Operand, *, reduce: str | None = None, label: str
) -> Node:
    """The source may be larger than the index, or a number."""
    if at.size == 0:
        return x
    whole, at = (with_rank(each, max(each.rank, 1)) for each in (x, at))
    source = with_rank(typed(source, x.dtype), at.rank)
    if source.size != 1:
        source = sliced(source, [slice(n) for n in at.shape])
    old, new = (operand(each, x.dtype) for each in (whole, broadcast(source, at.shape)))
    at = from_the_start(at, whole.shape[dim])
    how = _REDUCTIONS[reduce]
    return reshape(scatter_elements(old, at, new, axis=dim, reduction=how, label=label), x.shape)


converts("scatter_add")(partial(scatter, reduce="add"))


@converts("scatter_reduce")
def scatter_reduce(
    x: Node, dim: int, at: Node, source: Node, how: str, *, include_self: bool, label: str
) -> Any:
    if how == "mean" or x.dtype == "bool":
        return NotImplemented
    if not include_self:
        reducer: Any = how.removeprefix("a")
        x = typed(scatter(x, dim, at, identity(reducer, x.dtype), label=label), x.dtype)
    return scatter(x, dim, at, source, reduce=how, label=label)


@defines("scatter_reduce")
def scatter_mean(
    x: Tensor, dim: int, at: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    if how != "mean":
        return NotImplemented
    total = x.scatter_reduce(dim, at, source, "sum", include_self=include_self)
    ones = torch.ones_like(x), dim, at, torch.ones_like(source)
    counts = torch.scatter_reduce(*ones, "sum", include_self=include_self)
    return total / counts if x.is_floating_point() else total // counts
