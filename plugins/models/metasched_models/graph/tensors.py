"""Making nodes, much as NumPy makes arrays. Views of constants fold, and views of views merge."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from metasched.sizes import Extent, Size, bounds, maximum

from ..kernels import scalars
from . import interpreter, symbolic
from .constraints import can_equal, is_at_most_one, require_at_most
from .dimensions import broadcast_shapes, groups, inverse, permuted, reshaped, simpler, sliced_range
from .nodes import (
    Axes,
    Broadcast,
    Concat,
    Dequantise,
    Generated,
    Iota,
    Map,
    MatMul,
    Node,
    Pad,
    Reduce,
    Reducer,
    Reshape,
    Scatter,
    Segments,
    Shape,
    Slice,
    Take,
    Transpose,
    Unsupported,
    constant,
    identity,
    is_fixed,
    node,
    open_sizes,
)


def reshape(x: Node, shape: Iterable[Extent]) -> Node:
    """One extent may be -1."""
    shape = tuple(shape)
    if shape == x.shape or (shape := reshaped(x.shape, shape)) == x.shape:
        return x
    if x.value is not None and is_fixed(shape):
        return constant(x.value.reshape(shape))
    if isinstance(x.op, Reshape):
        return reshape(x.inputs[0], shape)
    return _reshape_first(x, shape) or symbolic.folded(node(Reshape(), [x], shape))


def _reshape_first(x: Node, shape: Shape) -> Node | None:
    """Reshape the source of a view and view that, since a reshaped view has to be stored."""
    if x.size == 0 or not isinstance(x.op, Transpose | Slice | Broadcast):
        return None
    pairs = groups(x.shape, shape)
    if isinstance(x.op, Broadcast):
        (source,) = x.inputs
        is_known = source.value is not None or isinstance(source.op, Generated)
        if not is_known or any(len(old) != 1 or len(new) != 1 for old, new in pairs):
            return None
        extents = {new: source.shape[old] for (old,), (new,) in pairs}
        return broadcast(reshape(source, [extents.get(d, 1) for d in range(len(shape))]), shape)
    if isinstance(x.op, Transpose):
        order, (source,) = x.op.order, x.inputs
        kept = sorted(order[dim] for old, _ in pairs for dim in old)
        runs = [[kept.index(order[dim]) for dim in old] for old, _ in pairs]
        if any(run != list(range(run[0], run[0] + len(run))) for run in runs):
            return None
        moved = iter(dim for _, (_, new) in sorted(zip(runs, pairs, strict=True)) for dim in new)
        layout = [next(moved) if extent != 1 else dim for dim, extent in enumerate(shape)]
        return transpose(reshape(source, permuted(shape, layout)), inverse(layout))
    if isinstance(x.op, Slice) and set(x.op.steps) == {1}:
        (source,) = x.inputs
        cut = [dim for dim in range(x.rank) if x.shape[dim] != source.shape[dim]]
        new = next((new for old, new in pairs if old == cut and len(cut) == 1), None)
        if new is None:
            return None
        inner, start = math.prod(shape[dim] for dim in new[1:]), x.op.starts[cut[0]]
        if is_fixed([inner]) and start % inner == 0 and source.shape[cut[0]] % inner == 0:
            whole = reshape(source, _with(shape, new[0], source.shape[cut[0]] // inner))
            return _run(whole, new[0], start // inner, 1, shape[new[0]])
    return None


def _with(values: Sequence[Extent], axis: int, value: Extent) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def by_channel(values: Node, like: Node) -> Node:
    """So that they broadcast along the second dimension of `like`."""
    return reshape(values, (-1, *[1] * (like.rank - 2)))


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = tuple(order)
    np.empty([1] * x.rank).transpose(order)  # Raises unless it is a permutation.
    shape = permuted(x.shape, order)
    if x.value is not None:
        return constant(x.value.transpose(order))
    if isinstance(x.op, Dequantise) and order == (1, 0):
        operands = [transpose(each, order) for each in x.inputs]
        return node(dataclasses.replace(x.op, axis=1 - x.op.axis), operands, shape, x.dtype)
    if isinstance(x.op, Transpose):
        return transpose(x.inputs[0], permuted(x.op.order, order))
    moved = [dim for dim in order if x.shape[dim] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return symbolic.folded(node(Transpose(order), [x], shape))


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [dim for dim in range(x.rank) if dim != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return transpose(x, order)


def sliced(x: Node, slices: Sequence[slice]) -> Node:
    ranges = [sliced_range(extent, part) for extent, part in zip(x.shape, slices, strict=True)]
    return window(x, *zip(*ranges, strict=True)) if ranges else x


def window(x: Node, starts: Shape, steps: Axes, shape: Shape) -> Node:
    """A slice that is known to lie within `x`."""
    if shape == x.shape and all(start == 0 for start in starts):
        return x
    if x.value is not None and is_fixed((*starts, *shape)):
        return constant(interpreter.strided(x.value, starts, steps, shape))
    return symbolic.folded(node(Slice(starts, steps), [symbolic.as_iota(x) or x], shape))


def _run(x: Node, axis: int, start: Extent, step: int, count: Extent) -> Node:
    steps = tuple(step if dim == axis else 1 for dim in range(x.rank))
    return window(x, _with([0] * x.rank, axis, start), steps, _with(x.shape, axis, count))


def conformed(x: Node, shape: Shape) -> Node:
    """With other forms of its open extents, to which they are required to be equal."""
    return window(x, (0,) * x.rank, (1,) * x.rank, shape)


def _aligned(x: Node, shape: Shape) -> Node:
    """Ready to broadcast to `shape`, which `broadcast_shapes` gave."""
    x = with_rank(x, len(shape))
    pairs = zip(x.shape, shape, strict=True)
    return conformed(x, tuple(1 if a != b and is_at_most_one(a) else b for a, b in pairs))


def along(x: Node, axis: int, part: slice) -> Node:
    return sliced(x, [part if dim == axis % x.rank else slice(None) for dim in range(x.rank)])


def broadcast(x: Node, shape: Iterable[Extent]) -> Node:
    shape = broadcast_shapes(x.shape, tuple(shape))
    for extent in shape:
        require_at_most(0, extent)
    if x.value is not None and is_fixed(shape):
        return constant(np.broadcast_to(x.value, symbolic.fixed(shape)))
    x = _aligned(x.inputs[0] if isinstance(x.op, Broadcast) else x, shape)
    return x if x.shape == shape else symbolic.folded(node(Broadcast(), [x], shape))


def compact(x: Node) -> Node:
    """Without the dimensions along which it only repeats itself."""
    if x.value is not None and x.size and 0 in x.value.strides:
        return constant(x.value[tuple(slice(None if step else 1) for step in x.value.strides)])
    return x.inputs[0] if isinstance(x.op, Broadcast) and x.inputs[0].size != 0 else x


def pad(
    x: Node,
    before: Sequence[Extent],
    after: Sequence[Extent],
    value: float = 0,
    strides: Sequence[int] | None = None,
) -> Node:
    """Negative amounts cut. `strides` spread the elements apart."""
    strides = strides or [1] * x.rank
    amounts = zip(x.shape, before, after, strides, strict=True)
    shape = tuple(low + (n - 1) * stride + 1 + high for n, low, high, stride in amounts)
    for extent in shape:
        require_at_most(0, extent)
    if x.size == 0:
        return broadcast(constant(value, x.dtype), shape)
    if shape == x.shape and set(before) <= {0} and set(strides) <= {1}:
        return x
    return _folded(node(Pad(tuple(before), tuple(strides), value), [x], shape))


def concat(parts: Sequence[Node], axis: int) -> Node:
    axis, parts = axis % parts[0].rank, [part for part in parts if part.size != 0] or parts
    sides = [_with(part.shape, axis, 1) for part in parts]
    columns = list(zip(*sides, strict=False))
    is_alike = len({(part.rank, part.dtype) for part in parts}) == 1
    if not is_alike or not all(can_equal(first, n) for first, *rest in columns for n in rest):
        raise Unsupported(f"cannot join {list(parts)} along axis {axis}")
    side = [functools.reduce(simpler, column) for column in columns]
    parts = [conformed(part, _with(side, axis, part.shape[axis])) for part in parts]
    shape = _with(side, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else symbolic.folded(node(Concat(axis), parts, shape))


def take(x: Node, indices: Node, axis: int, user: str = "", *, wraps: bool = True) -> Node:
    axis, extent = axis % x.rank, x.shape[axis]
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.size != 0 and extent == 0:
        raise Unsupported(f"it looks up elements of {x}, which has none")
    if isinstance(indices.op, Broadcast) and isinstance(indices.inputs[0].op, Generated):
        return broadcast(take(x, indices.inputs[0], axis, user, wraps=wraps), shape)
    if run := _progression(indices, extent):
        return reshape(_run(x, axis, *run, indices.size), shape)
    indices = with_rank(indices, max(indices.rank, 1))
    taken = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return reshape(symbolic.folded(node(Take(axis, user, wraps), [x, indices], taken)), shape)


def _progression(indices: Node, extent: Extent) -> tuple[Extent, int] | None:
    """The start and the step of indices that are a slice. Known ones have to be in range."""
    if isinstance(indices.op, Generated):
        op = indices.op
        start, step = (op.start, op.step) if isinstance(op, Iota) else (op.values[0], 1)
        is_run = (isinstance(op, Iota) or indices.size == 1) and bounds(start)[0] >= 0
        if not is_run or isinstance(step, Size) or step < 1:
            return None
        require_at_most(start + (indices.size - 1) * step + 1, extent)
        return start, step
    if indices.value is None or not indices.size:
        return None
    known = indices.value.reshape(-1)
    if isinstance(extent, Size):
        require_at_most(max(int(known.max()) + 1, -int(known.min())), extent)
        if known.min() < 0 <= known.max():
            return None
    else:
        known = np.arange(extent)[known]  # Raises if any is out of range.
    step = int(known[1]) - int(known[0]) if known.size > 1 else 1
    start = int(known[0]) + (extent if known[0] < 0 else 0)
    return (start, step) if step > 0 and (np.diff(known) == step).all() else None


def number(value: float | Size, dtype: str) -> Node:
    return cast(symbolic.sizes(value), dtype) if isinstance(value, Size) else constant(value, dtype)


def apply(function: str, *operands: Node | float | Size, dtype: str | None = None) -> Node:
    """Numbers, and by default the result, take the type of the last tensor among the operands."""
    like = next(x for x in reversed(operands) if isinstance(x, Node))
    nodes = [x if isinstance(x, Node) else number(x, like.dtype) for x in operands]
    return _map(
        function, nodes, dtype or ("bool" if function in scalars.PREDICATES else like.dtype)
    )


def cast(x: Node, dtype: str) -> Node:
    if x.value is not None:
        with np.errstate(all="ignore"):
            return constant(x.value.astype(dtype))
    is_size = x.is_float and dtype in symbolic.INDEX_TYPES
    if is_size and (whole := symbolic.whole_numbers(x, truncated=True)) is not None:
        return symbolic.sizes(whole, dtype)
    return x if x.dtype == dtype else _map("cast", [x], dtype)


def widened(x: Node) -> Node:
    """In the type that its arithmetic is done in."""
    return cast(x, scalars.arithmetic_type(x.dtype))


def _map(function: str, operands: Sequence[Node], dtype: str) -> Node:
    shape = broadcast_shapes(*(x.shape for x in operands))
    aligned = [_aligned(x, shape or (1,)) for x in operands]
    return reshape(_folded(node(Map(function), aligned, shape or (1,), dtype)), shape)


def _folded(x: Node) -> Node:
    values = [operand.value for operand in x.inputs if operand.value is not None]
    is_known = values and len(values) == len(x.inputs) and not open_sizes(x)
    return constant(interpreter.evaluate(x, values)) if is_known else symbolic.folded(x)


def reduce(reducer: Reducer, x: Node, axes: Iterable[int], dtype: str | None = None) -> Node:
    """The reduced dimensions stay, with extent 1."""
    dtype = dtype or x.dtype
    long = tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] != 1}))
    shape = [1 if dim in long else extent for dim, extent in enumerate(x.shape)]
    if x.size == 0:
        return broadcast(constant(identity(reducer, dtype), dtype), shape)
    return _folded(node(Reduce(reducer, long), [x], shape, dtype)) if long else cast(x, dtype)


def scatter(x: Node, places: Node, terms: Node, axis: int, function: str | None) -> Node:
    """As `Scatter` describes. `terms` has the shape of `x`, but along `axis`."""
    if terms.size == 0 or x.size == 0:
        return x
    terms = conformed(terms, _with(x.shape, axis, terms.shape[axis]))
    places = _aligned(places, terms.shape)
    if terms.shape[axis] == 1:  # Each element can see whether the one term is its own.
        own = symbolic.iota(_with([1] * x.rank, axis, x.shape[axis]), dtype=places.dtype)
        new = apply(function, x, terms) if function else terms
        return apply("where", apply("equal", own, places), new, x)
    return _folded(node(Scatter(axis, function), [x, places, terms], x.shape))


def reduce_segments(reducer: Reducer, terms: Node, starts: Node, ends: Node) -> Node:
    shape = (*starts.shape, *terms.shape[1:])
    if terms.size == 0:
        return broadcast(constant(identity(reducer, terms.dtype), terms.dtype), shape)
    return node(Segments(reducer), [terms, starts, ends], shape)


def mean(x: Node, axes: Iterable[int]) -> Node:
    total = reduce("sum", widened(x), axes, None if x.is_float or "64" in x.dtype else "int64")
    count = math.prod(n for n, kept in zip(x.shape, total.shape, strict=True) if n != kept)
    # ONNX Runtime's mean of nothing is 0.
    return cast(apply("div", total, maximum(count, 1)), x.dtype)


def product_type(a: Node, b: Node) -> str:
    if (a.dtype, b.dtype) == ("uint8", "int8"):
        return "int32"
    if a.dtype != b.dtype:
        raise Unsupported(f"cannot multiply {a} by {b}")
    return a.dtype


def matmul(a: Node, b: Node) -> Node:
    """As `numpy.matmul`. Against a single matrix, the batches of `a` count as more rows."""
    inner = b.rank - min(2, b.rank)
    if not can_equal(a.shape[-1], b.shape[inner]):
        raise Unsupported(f"cannot multiply {a} by {b}")
    dtype, depth = product_type(a, b), simpler(a.shape[-1], b.shape[inner])
    a, b = conformed(a, (*a.shape[:-1], depth)), conformed(b, _with(b.shape, inner, depth))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[inner + 1 :])
    if a.size == 0 or b.size == 0:
        return broadcast(constant(0, dtype), shape)
    if b.rank <= 2:
        rows, matrix = reshape(a, (-1, depth)), reshape(b, (depth, -1))
        product = node(MatMul(), [rows, matrix], (rows.shape[0], matrix.shape[1]), dtype)
        return reshape(product, shape)
    left, right = (_aligned(x, (*batch, *(1, *x.shape)[-2:])) for x in (a, b))
    product = node(MatMul(), [left, right], (*batch, left.shape[-2], right.shape[-1]), dtype)
    return reshape(product, shape)
