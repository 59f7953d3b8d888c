"""Where kernels round more than the model says: its contractions get narrower operands.

`--precision bf16` gives them bfloat16 operands, and they still sum in float32:

    matmul(transpose(x), w)    ->    matmul(transpose(narrow(x)), narrow(w))

An operand is narrowed before its views, where that joins the kernel that computes it.
`--weights` quantises constant matrices in blocks. The rows that meet such a matrix become int8.
"""

import functools
from collections.abc import Sequence

import numpy as np

from metasched.backends import Weights

from ..graph.nodes import (
    Conv,
    Dequantise,
    MatMul,
    Node,
    Reshape,
    Take,
    View,
    node,
    once_for_each_node,
    rewrite,
)
from ..graph.tensors import apply, cast
from . import blockwise
from .ties import tied_tables

_BITS = {"int8": 8, "int4": 4}


def narrow_contractions(outputs: Sequence[Node]) -> list[Node]:
    @functools.cache
    def narrowed(x: Node) -> Node:
        if isinstance(x.op, View | Reshape):
            return node(x.op, [narrowed(x.inputs[0])], x.shape)
        return apply("narrow", x, dtype="bfloat16")

    def rule(old: Node, inputs: list[Node]) -> Node:
        is_packed = any(isinstance(x.op, Dequantise) for x in inputs)
        is_float32 = all(x.dtype == "float32" for x in inputs)
        if isinstance(old.op, MatMul | Conv) and is_float32 and not is_packed:
            inputs = list(map(narrowed, inputs))
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule)


def narrow_weights(outputs: Sequence[Node], kind: Weights) -> list[Node]:
    """Those of matmuls, and an embedding table that is the same matrix as one of them."""
    tables = tied_tables(outputs)

    def rule(old: Node, inputs: list[Node]) -> Node:
        if isinstance(old.op, MatMul) and (packed := _packed(inputs[1], kind)):
            return blockwise.matmul(cast(inputs[0], old.dtype), packed)
        is_tied = isinstance(old.op, Take) and inputs[0] in tables
        if is_tied and (packed := _packed(tables[inputs[0]], kind)):
            rows = node(old.op, [blockwise.transposed(packed), inputs[1]], old.shape)
            return cast(rows, old.dtype)
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule)


@once_for_each_node
def _packed(matrix: Node, kind: Weights) -> Node | None:
    value = matrix.value
    if value is None or matrix.rank != 2 or matrix.dtype not in ("float32", "float16"):
        return None
    if not np.isfinite(value).all():
        return None
    return blockwise.transposed(blockwise.narrowed(value.T, _BITS[kind]))


def round_activations(outputs: Sequence[Node]) -> list[Node]:
    def rule(old: Node, inputs: Sequence[Node]) -> Node:
        if isinstance(old.op, MatMul):
            inputs = blockwise.with_rounded_rows(*inputs)
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule)
