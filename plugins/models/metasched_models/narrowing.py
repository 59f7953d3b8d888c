"""`--precision bf16`: contractions take bfloat16 operands, and still sum in float32.

    matmul(transpose(x), w)    ->    matmul(transpose(narrow(x)), narrow(w))

An operand is narrowed before its views, where that joins the kernel that computes it.
"""

import functools
from collections.abc import Sequence

from .graph import Conv, MatMul, Node, Reshape, View, node, rewrite
from .tensors import apply


def narrow_contractions(outputs: Sequence[Node]) -> list[Node]:
    @functools.cache
    def narrowed(x: Node) -> Node:
        if isinstance(x.op, View | Reshape):
            return node(x.op, [narrowed(x.inputs[0])], x.shape)
        return apply("narrow", x, dtype="bfloat16")

    def rule(old: Node, inputs: list[Node]) -> Node:
        if isinstance(old.op, MatMul | Conv) and old.dtype == "float32":
            inputs = list(map(narrowed, inputs))
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule)
