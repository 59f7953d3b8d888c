"""Moving transposes, reshapes and broadcasts past the operations that follow them.

    relu(transpose(conv))    ->    transpose(relu(conv))

That leaves each operation next to the one that it can be fused with, and each transpose next to
one that cancels it. It is how a whole network comes to be channels-last.
"""

import math
from collections.abc import Sequence

from ..graph import tensors
from ..graph.dimensions import broadcast_shapes, counterparts, inverse, permuted
from ..graph.nodes import (
    Axes,
    Broadcast,
    Concat,
    Map,
    MatMul,
    Node,
    Op,
    Pad,
    Reduce,
    Reshape,
    Shape,
    Slice,
    Take,
    Transpose,
    node,
    rewrite,
)
from .caches import is_appending


def sink_views(outputs: Sequence[Node]) -> list[Node]:
    return rewrite(outputs, lambda old, inputs: _sunk(old.op, inputs, old.shape, old.dtype))


def _sunk(op: Op, inputs: Sequence[Node], shape: Shape, dtype: str) -> Node:
    match op:
        case Reshape():
            return _with_batches_apart(inputs[0], shape) or tensors.reshape(inputs[0], shape)
        case Transpose(order):
            return tensors.transpose(inputs[0], order)
        case Map() if any(tensors.compact(x).shape != x.shape for x in inputs):
            small = list(map(tensors.compact, inputs))
            least = broadcast_shapes(*(x.shape for x in small))
            return tensors.broadcast(_sunk(op, small, least, dtype), shape)
        case MatMul() if shared := _by_shared_heads(*inputs):
            return tensors.reshape(shared, shape)
        case MatMul() if parted := _by_merged_batches(node(op, inputs, shape, dtype)):
            return tensors.reshape(parted, shape)
        case Concat() if is_appending(cache := node(op, inputs, shape, dtype)):
            return cache
    lead, moved = _lead(op, inputs, shape), None
    if lead and isinstance(lead.op, Transpose):
        moved = _before_transpose(op, inputs, shape, dtype, lead.op.order)
    elif lead and isinstance(lead.op, Reshape) and lead.inputs[0].inputs:
        # An input is reshaped for free. Further on, the reshape would part two kernels.
        moved = _before_reshape(op, inputs, shape, dtype, lead)
    return moved or node(op, inputs, shape, dtype)


def _by_merged_batches(product: Node) -> Node | None:
    """With the batch dimensions in which one of its operands is computed."""
    for x in product.inputs:
        merged = x.inputs[0] if isinstance(x.op, Transpose) else x
        source = merged.inputs[0] if merged.op == Reshape() else merged
        if source.inputs and source.shape[-2:] == merged.shape[-2:] and source.rank > 3:
            return _with_batches_apart(product, (*source.shape[:-2], *product.shape[-2:]))
    return None


def _with_batches_apart(product: Node, shape: Shape) -> Node | None:
    """PyTorch merges a matmul's batch dimensions, and parts them again afterwards."""
    is_batched = isinstance(product.op, MatMul) and product.rank == 3 < len(shape)
    if not is_batched or shape[-2:] != product.shape[-2:] or math.prod(shape) != product.size:
        return None
    for x in product.inputs:
        source = x.inputs[0] if isinstance(x.op, Transpose) else x
        if x.shape[0] != product.shape[0] or (source.inputs and source.op != Reshape()):
            return None
    operands = [tensors.reshape(x, (*shape[:-2], *x.shape[1:])) for x in product.inputs]
    return node(MatMul(), operands, shape, product.dtype)


def _by_shared_heads(left: Node, right: Node) -> Node | None:
    """Exporters repeat keys and values for each head that shares them. A matmul can broadcast."""
    swap = (*range(right.rank - 2), right.rank - 1, right.rank - 2)
    is_swapped = right.op == Transpose(swap)
    merged = right.inputs[0] if is_swapped else right
    if not isinstance(merged.op, Reshape) or left.shape[:-2] != right.shape[:-2]:
        return None
    (repeated,) = merged.inputs
    if not isinstance(repeated.op, Broadcast) or repeated.inputs[0].shape[-2:] != merged.shape[-2:]:
        return None
    shared = tensors.move_axis(repeated.inputs[0], -1, -2) if is_swapped else repeated.inputs[0]
    return tensors.matmul(tensors.reshape(left, (*repeated.shape[:-2], *left.shape[-2:])), shared)


def _lead(op: Op, inputs: Sequence[Node], shape: Shape) -> Node | None:
    """The operand whose layout the result should take: the last to be computed."""
    if isinstance(op, Map):
        inputs = [x for x in inputs if x.shape == shape]
    return (
        max(inputs, key=lambda x: x.depth, default=None)
        if isinstance(op, Map | Concat)
        else inputs[0]
    )


def _before_transpose(
    op: Op, inputs: Sequence[Node], shape: Shape, dtype: str, order: Axes
) -> Node | None:
    back = inverse(order)
    match op:
        case Map():
            pass
        case Reduce(reducer, axes):
            op = Reduce(reducer, tuple(sorted(order[axis] for axis in axes)))
        case Concat(axis):
            op = Concat(order[axis])
        case Slice(starts, steps):
            op = Slice(permuted(starts, back), permuted(steps, back))
        case Pad(before, strides, value):
            op = Pad(permuted(before, back), permuted(strides, back), value)
        case Take(axis, user, wraps) if inputs[1].rank == 1:
            operands = [inputs[0].inputs[0], inputs[1]]
            taken = node(Take(order[axis], user, wraps), operands, permuted(shape, back))
            return tensors.transpose(taken, order)
        case _:
            return None
    operands = [tensors.transpose(x, back) for x in inputs]
    return tensors.transpose(_sunk(op, operands, permuted(shape, back), dtype), order)


def _before_reshape(
    op: Op, inputs: Sequence[Node], shape: Shape, dtype: str, lead: Node
) -> Node | None:
    source = lead.inputs[0].shape

    def in_source(wanted: Shape) -> Shape | None:
        """What becomes of a shape that is the lead's with some extents of 1."""
        dims = counterparts([dim for dim, n in enumerate(wanted) if n != 1], lead.shape, source)
        return None if dims is None else tuple(n if d in dims else 1 for d, n in enumerate(source))

    if not source or not isinstance(op, Map | Reduce):
        return None
    result, *shapes = (in_source(wanted) for wanted in (shape, *(x.shape for x in inputs)))
    if result is None or None in shapes:
        return None
    if isinstance(op, Reduce):
        op = Reduce(op.reducer, tuple(d for d, n in enumerate(source) if n != result[d]))
    operands = [tensors.reshape(x, new or ()) for x, new in zip(inputs, shapes, strict=True)]
    return tensors.reshape(_sunk(op, operands, result, dtype), shape)
