"""Matrix products. Those of 16-bit floats are rounded once, after the bias."""

from typing import Any

from ...graph import tensors
from ...graph.nodes import Node
from ...graph.tensors import apply, broadcast, cast, reduce, transpose
from .table import Operand, converts, operand, unrounded


def product(a: Node, b: Node) -> Node:
    return unrounded(tensors.matmul(a, b))


converts("mm.default bmm.default mv dot vdot matmul")(tensors.matmul)
converts("_int_mm")(lambda a, b: tensors.matmul(cast(a, "int32"), cast(b, "int32")))


@converts("linear")
def linear(x: Node, weights: Node, bias: Node | None) -> Node:
    matrix = transpose(weights, range(weights.rank)[::-1])
    return _plus(bias, product(x, matrix), 1, 1) if bias else tensors.matmul(x, matrix)


@converts("addmm.default baddbmm.default addmv")
def add_product(x: Node, a: Node, b: Node, *, beta: Operand, alpha: Operand) -> Node:
    return _plus(x, product(a, b), beta, alpha)


@converts("addbmm")
def add_products(x: Node, a: Node, b: Node, *, beta: Operand, alpha: Operand) -> Node:
    total = reduce("sum", product(a, b), [0])
    return _plus(x, tensors.reshape(total, total.shape[1:]), beta, alpha)


def _plus(x: Node, total: Node, beta: Any, alpha: Any) -> Node:
    """With a `beta` of 0, `x` is not read, and is often uninitialised."""

    def scaled(y: Node, by: Operand) -> Node:
        return y if by == 1 else apply("mul", y, operand(by, y.dtype))

    if beta == 0:
        return broadcast(scaled(total, alpha), x.shape)
    return apply("add", scaled(total, alpha), scaled(operand(x, total.dtype), beta))
