"""Reductions as TE stages. A long float32 sum is taken in blocks.

Each addition rounds by a share of the running total, so a million terms added in a row can be 1%
off. Summing blocks of terms, and then the blocks' sums, keeps every total near its terms. This is
part of the program, and not of a schedule, so that no search can trade it for speed.

A sum over an open extent has no such blocks, and is taken in float64 where it may be long. Matmuls
and softmaxes are the exception, since attention would be much slower.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from metasched.sizes import bounds

from ..graph.nodes import (
    Conv,
    Dequantise,
    Map,
    MatMul,
    Node,
    Reduce,
    Reducer,
    Shape,
    is_fixed,
    nominal,
)
from . import scalars
from .elements import Element, Index, Variables, stored

Term = Callable[[Index, Index], Any]
"""From the index of a result, and that of one of its terms."""

_ROW_BLOCK = 4096  # Schedules sum along a row in vector lanes, which are blocks of their own.
_PRODUCT_BLOCK = 256
_COLUMN_BLOCK = 32
_PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="prod")


def reduction(
    node: Node,
    reducer: Reducer,
    extents: Shape,
    term: Term,
    sizes: Variables,
    *,
    is_grouped: bool = False,
) -> Element:
    """Blocks would keep a group's sum from being fused with the pairs that it adds up."""
    name = reducer if isinstance(node.op, Reduce) else type(node.op).__name__.lower()
    dtype = scalars.arithmetic_type(node.dtype)
    block = _block_length(node, extents)
    is_drifting = reducer == "sum" and dtype == "float32" and not is_grouped
    if is_drifting and not is_fixed(extents) and bounds(math.prod(extents))[1] > 2 * block:
        is_attention = isinstance(node.op, MatMul) or node.inputs[0].op == Map("exp")
        dtype = dtype if is_attention else "float64"

    def wide(index: Index, k: Index) -> Any:
        return scalars.converted(term(index, k), dtype)

    shape, lengths = sizes.shape(node.shape), sizes.shape(extents)
    # A product with packed weights is for rules to sum by its own blocks.
    if is_drifting and is_fixed(extents) and not isinstance(node.inputs[-1].op, Dequantise):
        total = _in_blocks(shape, lengths, wide, name, block, _is_along_rows(node))
    else:
        total = _in_a_row(shape, lengths, wide, name, _reducer(reducer, node.is_float))
    return total if dtype == node.dtype else lambda index: total(index).astype(node.dtype)


def _is_along_rows(node: Node) -> bool:
    return isinstance(node.op, Reduce) and math.prod(node.shape[node.op.axes[-1] :]) == 1


def _block_length(node: Node, extents: Shape) -> int:
    terms = math.prod(map(nominal, extents))
    is_product = isinstance(node.op, MatMul | Conv)
    if _is_along_rows(node) or (is_product and terms <= 2 * _ROW_BLOCK):
        return _ROW_BLOCK
    # The blocks' sums are stored, and should be few beside the operands.
    thrifty = 8 * node.nominal_size * terms // sum(operand.nominal_size for operand in node.inputs)
    return min(max(_PRODUCT_BLOCK if is_product else _COLUMN_BLOCK, thrifty), _ROW_BLOCK)


def _in_blocks(
    shape: Index, extents: Sequence[int], term: Term, name: str, block: int, is_along_rows: bool
) -> Element:
    if math.prod(extents) <= 2 * block:
        return _in_a_row(shape, extents, term, name, te.sum)
    cut = next(dim for dim in range(len(extents)) if math.prod(extents[dim + 1 :]) <= block)
    outer, inner = extents[:cut], extents[cut + 1 :]
    most = block // math.prod(inner)
    step = next((n for n in range(most, most // 4, -1) if extents[cut] % n == 0), most)
    count, rest = divmod(extents[cut], step)
    blocks = (*outer, count)

    def placed(index: Index, at: Index) -> Index:
        """The blocks go where they leave rows, or else the last dimension, contiguous."""
        return (*index, *at) if is_along_rows else (*at, *index)

    def in_block(place: Index, k: Index) -> Any:
        split = len(shape) if is_along_rows else len(blocks)
        index, at = (place[:split], place[split:])[:: 1 if is_along_rows else -1]
        return term(index, [*at[:-1], at[-1] * step + k[0], *k[1:]])

    def left_over(index: Index, k: Index) -> Any:
        return term(index, [*k[:cut], count * step + k[cut], *k[cut + 1 :]])

    partial = _in_a_row(placed(shape, blocks), [step, *inner], in_block, name, te.sum)
    above = block if is_along_rows else _COLUMN_BLOCK
    whole = _in_blocks(
        shape, blocks, lambda index, at: partial(placed(index, at)), "sum", above, is_along_rows
    )
    if not rest:
        return whole
    tail = _in_blocks(shape, [*outer, rest, *inner], left_over, name, block, is_along_rows)
    return lambda index: whole(index) + tail(index)


def _in_a_row(
    shape: Index, extents: Index, term: Term, name: str, combine: Callable[..., Any]
) -> Element:
    k = [te.reduce_axis((0, extent), f"k{n}") for n, extent in enumerate(extents)]
    return stored(shape, lambda index: combine(term(index, k), k), name)


def _reducer(reducer: Reducer, is_float: bool) -> Callable[..., Any]:
    if reducer in ("max", "min") and is_float:
        pick, start = (tirx.Max, -math.inf) if reducer == "max" else (tirx.Min, math.inf)
        return te.comm_reducer(lambda a, b: pick(a, b), lambda t: tirx.const(start, t), reducer)
    return {"sum": te.sum, "prod": _PRODUCT, "min": te.min, "max": te.max, "peak": te.max}[reducer]
