"""Operators that look elements up."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from metasched.sizes import Extent

from ...graph import tensors
from ...graph.nodes import Map, Node, Unsupported, constant
from ...graph.pairs import could_be_pairs
from ...graph.symbolic import grid, iota, sizes
from ...graph.tensors import along, apply, cast, reshape, take
from .reshaping import flatten, squeeze
from .table import CONVERTERS, converts, extents


@converts("Gather")
def gather(x: Node, indices: Node, *, axis: int = 0, label: str) -> Node:
    return take(x, indices, axis, label)


@converts("GatherElements")
def gather_elements(x: Node, indices: Node, *, axis: int = 0, label: str) -> Node:
    axis = range(x.rank)[axis]
    is_whole = indices.shape == (*x.shape[:axis], *indices.shape[axis:][:1], *x.shape[axis + 1 :])
    if is_whole and indices.shape[axis] == 1 and could_be_pairs(x):
        return _picked(x, flat_index([x.shape[axis]], [indices], label), axis)
    distinct = tensors.compact(indices)
    if is_whole and distinct.size == distinct.shape[axis] == indices.shape[axis]:
        return take(x, reshape(distinct, (distinct.size,)), axis, label)
    places = grid(indices.shape)
    places[axis] = indices
    return look_up(x, places, label)


def _picked(x: Node, places: Node, axis: int) -> Node:
    """One element of each row, as a sum. A lookup would need all of `x` in memory."""
    rows = [operand for operand in x.inputs if operand.shape[axis:][:1] != (1,)]
    if isinstance(x.op, Map) and len(rows) == 1 and any(y.inputs for y in {*x.inputs} - {*rows}):
        operands = (_picked(y, places, axis) if y in rows else y for y in x.inputs)
        return apply(x.op.function, *operands, dtype=x.dtype)  # After its row's statistics.
    columns = iota(tuple(n if dim == axis else 1 for dim, n in enumerate(x.shape)), dtype="int32")
    is_wanted = apply("equal", columns, cast(places, "int32"))
    return tensors.reduce("sum", apply("where", is_wanted, x, 0), [axis])


@converts("GatherND")
def gather_nd(x: Node, indices: Node, *, batch_dims: int = 0, label: str) -> Node:
    batches = grid(indices.shape[:-1])[:batch_dims]
    return look_up(x, [*batches, *columns(indices)], label)


def columns(x: Node) -> list[Node]:
    return [squeeze(along(x, -1, slice(n, n + 1)), [-1]) for n in range(int(x.shape[-1]))]


def look_up(x: Node, indices: Sequence[Node], label: str) -> Node:
    """`x[tuple(indices)]`, as one lookup in the leading dimensions made flat."""
    flat = flat_index(x.shape[: len(indices)], indices, label)
    return take(reshape(x, (-1, *x.shape[len(indices) :])), flat, 0, label)


def flat_index(
    shape: Sequence[Extent], indices: Sequence[Node], label: str, *, wraps: bool = True
) -> Node:
    """As `numpy.ravel_multi_index`. With `wraps`, negative indices count from the end."""
    fixed, terms = np.zeros((), "int64"), []
    for dim, index in enumerate(indices):
        offsets = iota((shape[dim],), step=math.prod(shape[dim + 1 :]))
        if offsets.value is None or index.value is None:
            terms.append(take(offsets, index, 0, label, wraps=wraps))  # This checks its range.
        elif not wraps and (index.value < 0).any():
            raise Unsupported("it has a negative index")
        else:
            fixed = fixed + offsets.value[index.value]
    is_idle = terms and not fixed.ndim and not fixed
    return functools.reduce(
        functools.partial(apply, "add"), [constant(fixed)] * (not is_idle) + terms
    )


@converts("OneHot")
def one_hot(indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,), (off, on) = extents(depth), columns(values)
    column = reshape(cast(indices, "int64"), (*indices.shape, 1))
    hits = (apply("equal", column, iota((count,), -n)) for n in (0, count))
    return tensors.move_axis(apply("where", apply("or", *hits), on, off), -1, axis)


@converts("Hardmax")
def hardmax(x: Node, *, axis: int | None = None, opset: int) -> Node:
    rows = x
    if opset < 13:  # It took all the dimensions from `axis` on.
        rows, axis = flatten(x, axis=1 if axis is None else axis), None
    axis = -1 if axis is None else axis
    first = CONVERTERS["ArgMax"](rows, axis=axis, keepdims=0)
    hot = one_hot(first, sizes(rows.shape[axis]), constant([0, 1], x.dtype), axis=axis)
    return reshape(hot, x.shape)
