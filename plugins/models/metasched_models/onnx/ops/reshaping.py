"""Operators that change a tensor's shape, cut it or join it."""

import itertools
import math

from numpy.lib.array_utils import normalize_axis_tuple

from metasched.sizes import Extent, Size, Undecided, bounds, maximum

from ...graph import symbolic, tensors
from ...graph.constraints import require_at_most, require_equal
from ...graph.nodes import Node, Unsupported, constant, is_fixed
from ...graph.tensors import apply
from .table import CONVERTERS, Ints, converts, extents, ints, known

CONVERTERS |= {
    "Shape": lambda x, *, start=0, end=None: symbolic.sizes(x.shape[start:end]),
    "Size": lambda x: symbolic.sizes(x.size),
    "Expand": lambda x, shape: tensors.broadcast(x, extents(shape)),
    "Concat": lambda *parts, axis: tensors.concat(parts, axis),
    "Transpose": lambda x, *, perm=None: tensors.transpose(x, perm or range(x.rank)[::-1]),
    "SequenceConstruct": lambda *parts: list(parts),
    "SequenceLength": lambda parts: constant(len(parts), "int64"),
    "SequenceAt": lambda parts, position: parts[known(position).item()],
}


@converts("Reshape")
def reshape(x: Node, shape: Ints, *, allowzero: int = 0) -> Node:
    wanted = extents(shape)
    if allowzero:
        return tensors.reshape(x, wanted)
    for new, old in zip(wanted, x.shape, strict=False):
        # An open extent of 0 would copy the old one too, and a -1 would make up for that.
        if isinstance(new, Size) and -1 in wanted and not _is_zero_with(old, new):
            require_at_most(1, new)
    return tensors.reshape(x, [x.shape[dim] if n == 0 else n for dim, n in enumerate(wanted)])


def _is_zero_with(a: Extent, b: Size) -> bool:
    return isinstance(a, Size) and (a % b == 0 or b % a == 0)


@converts("Flatten")
def flatten(x: Node, *, axis: int = 1) -> Node:
    return tensors.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(x: Node, axes: Ints | None = None) -> Node:
    dims = normalize_axis_tuple(ints(axes), x.rank) or [
        dim for dim, extent in enumerate(x.shape) if _is_one(extent)
    ]
    for dim in dims:
        require_equal(x.shape[dim], 1)
    x = tensors.conformed(x, tuple(1 if dim in dims else n for dim, n in enumerate(x.shape)))
    return tensors.reshape(x, [n for dim, n in enumerate(x.shape) if dim not in dims])


def _is_one(extent: Extent) -> bool:
    if isinstance(extent, Size) and bounds(extent)[0] <= 1:  # The rank would depend on the call.
        raise Undecided(extent)
    return extent == 1


@converts("Unsqueeze")
def unsqueeze(x: Node, axes: Ints) -> Node:
    rank, old = x.rank + len(ints(axes)), iter(x.shape)
    dims = normalize_axis_tuple(ints(axes), rank)
    return tensors.reshape(x, [1 if dim in dims else next(old) for dim in range(rank)])


@converts("Slice")
def slice_(
    x: Node, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Node:
    slices, count = [slice(None)] * x.rank, len(extents(starts))
    parts = zip(extents(starts), extents(ends), ints(steps) or [1] * count, strict=True)
    for axis, (start, end, step) in zip(ints(axes) or range(count), parts, strict=True):
        is_known = is_fixed((start, x.shape[axis]))
        slices[axis] = slice(max(start, -x.shape[axis]) if is_known else start, end, step)
    return tensors.sliced(x, slices)


@converts("Split")
def split_(
    x: Node, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Node, ...]:
    if (sizes := extents(split)) and not is_fixed((*sizes, x.shape[axis])):
        require_equal(sum(sizes), x.shape[axis])
    return tuple(_pieces(x, axis, sizes or [(x.shape[axis] + outputs - 1) // outputs] * outputs))


@converts("SplitToSequence")
def split_to_sequence(
    x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Node]:
    sizes = extents(split) or [1]
    if split is None or not split.rank:
        sizes *= int(-(-x.shape[axis] // sizes[0]))
    pieces = _pieces(x, axis, sizes)
    return pieces if keepdims or split else [squeeze(piece, [axis]) for piece in pieces]


def _pieces(x: Node, axis: int, sizes: list[Extent]) -> list[Node]:
    borders = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [tensors.along(x, axis, slice(start, end)) for start, end in borders]


@converts("ConcatFromSequence")
def concat_from_sequence(parts: list[Node], *, axis: int, new_axis: int = 0) -> Node:
    return tensors.concat([unsqueeze(x, [axis]) if new_axis else x for x in parts], axis)


@converts("Pad")
def pad(
    x: Node,
    pads: Ints,
    value: Node | float | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Node:
    dims, given = ints(axes) or range(x.rank), extents(pads)
    before: list[Extent] = [0] * x.rank
    after = list(before)
    for dim, low, high in zip(dims, given[: len(dims)], given[len(dims) :], strict=True):
        before[dim], after[dim] = low, high
    if mode == "constant":
        if not isinstance(value, Node) or value.value is not None:
            return tensors.pad(x, before, after, 0 if value is None else known(value).item())
        is_data = tensors.pad(tensors.broadcast(constant(True), x.shape), before, after)
        return apply("where", is_data, tensors.pad(x, before, after), value)
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        x = tensors.along(x, axis, slice(maximum(-low, 0), x.shape[axis] - maximum(-high, 0)))
    for axis, amounts in enumerate(zip(before, after, strict=True)):
        low, high = (maximum(amount, 0) for amount in amounts)
        if (low, high) != (0, 0):
            at = symbolic.iota((low + x.shape[axis] + high,), -low, dtype="int32")
            x = tensors.take(x, _brought_inside(at, x.shape[axis], mode), axis)
    return x


def _brought_inside(at: Node, extent: Extent, mode: str) -> Node:
    require_at_most(1, extent)
    match mode:
        case "edge":
            return apply("min", apply("max", at, 0), extent - 1)
        case "wrap":
            return apply("mod", at, extent)
        case "reflect":
            period = maximum(2 * extent - 2, 1)
            wrapped = apply("mod", at, period)
            return apply("min", wrapped, apply("sub", period, wrapped))
    raise Unsupported(f"the mode '{mode}' is not supported")


@converts("Tile")
def tile(x: Node, repeats: Ints) -> Node:
    pairs = list(zip(extents(repeats), x.shape, strict=True))
    spaced = tensors.reshape(x, [n for extent in x.shape for n in (1, extent)])
    repeated = tensors.broadcast(spaced, [n for pair in pairs for n in pair])
    return tensors.reshape(repeated, map(math.prod, pairs))


@converts("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    split = (*block, depth) if mode == "DCR" else (depth, *block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = tensors.transpose(tensors.reshape(x, (batch, *split, height, width)), order)
    return tensors.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    require_equal(height, rows * blocksize)
    require_equal(width, columns * blocksize)
    split = tensors.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    moved = tensors.transpose(split, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return tensors.reshape(moved, (batch, channels * blocksize**2, rows, columns))


@converts("Trilu")
def triangle(x: Node, k: Ints = (0,), *, upper: int = 1) -> Node:
    (rows, columns), (offset,) = symbolic.grid(x.shape[-2:]), extents(k)
    sides = apply("add", rows, offset), columns
    return apply("where", apply("less_equal", *sides[:: 1 if upper else -1]), x, 0)
