"""Operators that change a tensor's shape, cut it or join it."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from metasched.sizes import Extent, Size, maximum, minimum

from ...graph import tensors
from ...graph.constraints import require_at_most
from ...graph.nodes import Node
from ...graph.symbolic import grid, iota, sizes
from ...graph.tensors import along, apply, broadcast, concat, reshape, take, transpose
from ...onnx.ops import reshaping as shared
from .table import Operand, axes_of, converts, filled, replaced, typed, without

converts("sym_size.int")(lambda x, dim: x.shape[dim])
converts("_local_scalar_dense item")(
    lambda x: typed(reshape(x, ()), "float64") if x.is_float else NotImplemented
)
converts("sym_numel")(lambda x: x.size)
converts("reshape view_copy.default prims.reshape")(reshape)
converts("t t_copy")(lambda x: transpose(x, range(x.rank)[::-1]))
converts("triu")(lambda x, k: shared.triangle(x, typed(k, "int64"), upper=1))
converts("tril")(lambda x, k: shared.triangle(x, typed(k, "int64"), upper=0))


@converts("permute permute_copy prims.transpose")
def permute(x: Node, order: Sequence[int]) -> Node:
    return transpose(x, (dim % x.rank for dim in order))


@converts("transpose transpose_copy")
def swap(x: Node, a: int, b: int) -> Node:
    order = list(range(x.rank))
    if order:
        order[a], order[b] = order[b], order[a]
    return transpose(x, order)


@converts("unsqueeze unsqueeze_copy")
def unsqueeze(x: Node, dim: int) -> Node:
    dim %= x.rank + 1
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@converts("squeeze squeeze_copy prims.squeeze")
def squeeze(x: Node, dims: int | Sequence[int] | None = None) -> Node:
    """An open dimension stays, as it did when the graph was traced."""
    axes = [] if dims is not None and dims != 0 and not dims else axes_of(x, dims)
    return without(x, [dim for dim in axes if x.shape[dim] == 1])


@converts("expand expand_copy")
def expand(x: Node, shape: Sequence[Extent]) -> Node:
    return broadcast(x, [1 if n == -1 else n for n in shape])


@converts("prims.broadcast_in_dim")
def broadcast_in(x: Node, shape: Sequence[Extent], dims: Sequence[int]) -> Node:
    extents = dict(zip(dims, x.shape, strict=True))
    return broadcast(reshape(x, [extents.get(dim, 1) for dim in range(len(shape))]), shape)


@converts("prims.split_dim")
def split_dimension(x: Node, dim: int, outer: Extent) -> Node:
    return reshape(x, replaced(x.shape, dim, outer, x.shape[dim] // outer))


@converts("flatten.using_ints prims.collapse_view prims.collapse")
def flatten(x: Node, first: int, last: int) -> Node:
    shape = x.shape or (1,)
    first, end = first % len(shape), last % len(shape) + 1
    return reshape(x, (*shape[:first], math.prod(shape[first:end]), *shape[end:]))


@converts("slice slice_copy")
def cut(x: Node, dim: int, start: "Extent | None", end: "Extent | None", step: int) -> Node:
    return along(x, dim, slice(start, end, step))


def position(index: Extent, extent: Extent) -> Extent:
    """Counted from the start. An open index is required not to be negative."""
    index = index + extent if not isinstance(index, Size) and index < 0 else index
    require_at_most(0, index)
    require_at_most(index + 1, extent)
    return index


@converts("select select_copy")
def select(x: Node, dim: int, index: Extent) -> Node:
    dim %= x.rank
    starts = replaced([0] * x.rank, dim, position(index, x.shape[dim]))
    return without(tensors.window(x, starts, (1,) * x.rank, replaced(x.shape, dim, 1)), [dim])


@converts("split_with_sizes split_with_sizes_copy split.sizes")
def split_into(x: Node, lengths: Sequence[Extent], dim: int) -> list[Node]:
    borders = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [along(x, dim, slice(start, end)) for start, end in borders]


@converts("split.Tensor split_copy")
def split(x: Node, size: Extent, dim: int) -> Any:
    count = (x.shape[dim] + size - 1) // size if size != 0 else 1
    return NotImplemented if isinstance(count, Size) else split_into(x, [size] * max(count, 1), dim)


@converts("cat prims.cat")
def join(parts: Sequence[Node], dim: int, *, dtype: str) -> Node:
    """A vector of no elements joins anything."""
    kept = [x for x in parts if x.shape != (0,)] or parts
    if all(x.size == 0 for x in kept):
        length = sum(x.shape[dim] for x in kept)
        return filled(replaced(kept[0].shape, dim % kept[0].rank, length), 0, dtype)
    return concat([typed(x, dtype) for x in kept], dim)


@converts("flip prims.rev")
def flip(x: Node, dims: Sequence[int]) -> Node:
    axes = axes_of(x, dims) if dims else []
    return tensors.sliced(x, [slice(None, None, -1 if d in axes else 1) for d in range(x.rank)])


@converts("repeat")
def repeat(x: Node, counts: Sequence[Extent]) -> Node:
    return shared.tile(tensors.with_rank(x, len(counts)), sizes(list(counts)))


def _pad(mode: str, x: Node, amounts: Sequence[Extent], value: Operand = 0) -> Node:
    """The amounts are in pairs, from the last dimension backwards."""
    axes = range(x.rank - 1, x.rank - 1 - len(amounts) // 2, -1)
    margins = sizes([*amounts[::2], *amounts[1::2]])
    return shared.pad(x, margins, typed(value, x.dtype), axes, mode=mode) if axes else x


def pad_outwards(mode: str, x: Node, amounts: Sequence[Extent]) -> Any:
    """A negative amount cuts only what the padding has not yet read."""
    cuts = any(isinstance(n, int) and n < 0 for n in amounts)
    return NotImplemented if cuts else _pad(mode, x, amounts)


converts("constant_pad_nd")(partial(_pad, "constant"))
for _rank in "123":
    converts(f"reflection_pad{_rank}d")(partial(pad_outwards, "reflect"))
    converts(f"replication_pad{_rank}d")(partial(pad_outwards, "edge"))


@converts("diagonal diagonal_copy")
def diagonal(x: Node, offset: int, first: int, second: int) -> Node:
    pair = axes_of(x, (first, second))
    others = [dim for dim in range(x.rank) if dim not in pair]
    *batch, rows, columns = (matrices := transpose(x, [*others, *pair])).shape
    row, column = max(-offset, 0), max(offset, 0)
    count = maximum(minimum(rows - row, columns - column), 0)
    if count == 0:
        return filled((*batch, 0), 0, x.dtype)
    places = iota((count,), row * columns + column, columns + 1)
    return take(reshape(matrices, (*batch, rows * columns)), places, -1)


def strided_places(shape: Sequence[Extent], strides: Sequence[Extent], offset: Extent) -> Node:
    places = typed(offset, "int64")
    for index, stride in zip(grid(tuple(shape)), strides, strict=True):
        places = apply("add", places, apply("mul", index, stride))
    return places


@converts("as_strided as_strided_copy prims.as_strided")
def as_strided(x: Node, *layout: Any, label: str) -> Node:
    """`strides` has made `x` contiguous."""
    return take(reshape(x, [x.size]), strided_places(*layout), 0, label)
