"""Tensors that are integers on a scale, and their products as products of those integers.

    sum((a - za) * (b - zb))    ->    sum(a * b) - za * sum(b - zb) - zb * sum(a)

Processors multiply uint8 by int8, so other bytes are moved by 128, together with their zero points.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ..graph import tensors
from ..graph.nodes import Conv, Dequantise, Map, MatMul, Node, Reshape, Unsupported, View, constant
from ..graph.tensors import apply, cast, reduce, reshape, widened
from . import blockwise

BYTES = ("uint8", "int8")
INTEGERS = (*BYTES, "uint16", "int16", "int32")
"""Other quantised types are supported only as constants."""
REDUCED_RANGE = 64
"""ONNX Runtime's quantiser keeps int8 weights this small, when given `reduce_range`."""


@dataclass(frozen=True)
class Quantised:
    """`(integers - zero) * scale`. The scale and the zero point broadcast."""

    integers: Node
    scale: Node
    zero: Node

    @property
    def is_uniform(self) -> bool:
        return self.scale.size == self.zero.size == 1

    def is_constant_along(self, *axes: int) -> bool:
        aligned = (tensors.with_rank(x, self.integers.rank) for x in (self.scale, self.zero))
        return all(x.shape[axis] == 1 for x in aligned for axis in axes)

    def moved(self, move: Callable[[Node], Node]) -> "Quantised":
        """Unless it is uniform, `move` must be a transpose."""
        scale, zero = (
            reshape(x, ()) if x.size == 1 else move(tensors.with_rank(x, self.integers.rank))
            for x in (self.scale, self.zero)
        )
        return Quantised(move(self.integers), scale, zero)


_origins: weakref.WeakKeyDictionary[Node, Quantised] = weakref.WeakKeyDictionary()


def origin(x: Node) -> Quantised | None:
    """The bytes that `x` was dequantised from, if it was."""
    return _origins.get(x)


def dequantise(given: Quantised) -> Node:
    if given.integers.op == Map("flip"):
        given = Quantised(_flip(given.integers), given.scale, _flip(given.zero))
    scale = widened(given.scale)
    steps = apply("sub", cast(given.integers, scale.dtype), cast(given.zero, scale.dtype))
    result = cast(apply("mul", steps, scale), given.scale.dtype)
    if given.integers.dtype in BYTES:
        _origins[result] = given
    return result


def quantise(x: Node, scale: Node, zero: Node) -> Node:
    """In the type of `zero`."""
    if zero.dtype == "int8" and x.value is None:  # A product will want it unsigned.
        return _flip(quantise(x, scale, _flip(zero)))
    before = origin(x)
    if before and _is_same(before.scale, scale) and _is_same(before.zero, zero):
        return before.integers
    return apply("quantise", x, scale, zero)


def transpose(x: Node) -> Node:
    """Of a matrix, which keeps its origin."""

    def move(matrix: Node) -> Node:
        return tensors.transpose(matrix, (1, 0))

    return dequantise(before.moved(move)) if (before := origin(x)) else move(x)


def matmul(a: Node, b: Node) -> Node:
    """Of floats, and on their integers where both have them and no scale varies along the sum."""
    if isinstance(b.op, Dequantise):
        return blockwise.matmul(a, b)
    left, right = origin(a), origin(b)
    if not left or not right or min(a.rank, b.rank) < 2:
        return tensors.matmul(a, b)
    if not left.is_constant_along(-1) or not right.is_constant_along(-2):
        return tensors.matmul(a, b)
    total = integer_matmul(left.integers, right.integers, left.zero, right.zero)
    return cast(rescaled(total, left.scale, right.scale), a.dtype)


def rescaled(total: Node, left_scale: Node, right_scale: Node) -> Node:
    scale = apply("mul", widened(left_scale), widened(right_scale))
    return apply("mul", cast(total, scale.dtype), scale)


def integer_matmul(a: Node, b: Node, a_zero: Node, b_zero: Node) -> Node:
    if a.rank == 1:
        total = integer_matmul(reshape(a, (1, -1)), b, a_zero, b_zero)
        return reshape(total, (*b.shape[:-2], *b.shape[1:][-1:]))
    if b.rank == 1:
        return reshape(integer_matmul(a, reshape(b, (-1, 1)), a_zero, b_zero), a.shape[:-1])
    (a, a_zero), (b, b_zero) = as_left(a, a_zero), as_right(b, b_zero)
    return less_zero_points(
        tensors.matmul(a, b),
        (a_zero, centred_sums(b, b_zero, [-2])),
        (b_zero, reduce("sum", a, [-1], "int32")),
    )


def less_zero_points(total: Node, *terms: tuple[Node, Node]) -> Node:
    """Each term is one operand's zero point, and sums of the other."""
    for zero, sums in terms:
        if zero.value is None or zero.value.any():
            # In this order, fusion takes in the product and leaves the sums to their own kernel.
            total = apply("add", apply("mul", sums, apply("mul", cast(zero, "int32"), -1)), total)
    return total


def as_left(x: Node, zero: Node) -> tuple[Node, Node]:
    _require_bytes(x, zero)
    return (x, zero) if x.dtype == "uint8" else (_flip(x), _flip(zero))


def as_right(x: Node, zero: Node) -> tuple[Node, Node]:
    """Weights lose their zero point, if they fit in int8 without it."""
    _require_bytes(x, zero)
    steps = apply("sub", cast(x, "int16"), cast(zero, "int16")).value
    if steps is not None and np.array_equal(steps, steps.astype("int8")):
        return constant(steps, "int8"), constant(0, "int8")
    return (x, zero) if x.dtype == "int8" else (_flip(x), _flip(zero))


def has_reduced_range(x: Node) -> bool:
    """Whether it is a product with int8 weights that are all within `REDUCED_RANGE`."""
    weights = x.inputs[1].value if isinstance(x.op, MatMul | Conv) else None
    if weights is None or weights.dtype != np.int8 or weights.size < 2:
        return False
    return bool(weights.min() >= -REDUCED_RANGE and weights.max() <= REDUCED_RANGE)


def centred_sums(x: Node, zero: Node, axes: Iterable[int]) -> Node:
    sums = reduce("sum", x, axes, "int32")
    count = math.prod(n for n, kept in zip(x.shape, sums.shape, strict=True) if n != kept)
    return apply("sub", sums, apply("mul", cast(zero, "int32"), count))


def parameters(nodes: Iterable[Node]) -> set[Node]:
    """The scales and zero points that these nodes use, in which like layers differ."""

    def is_steps(x: Node) -> bool:
        while isinstance(x.op, View | Reshape) or x.op in (Map("cast"), Map("sub")):
            x = x.inputs[0]
        return x.dtype in INTEGERS

    def has_any(x: Node) -> bool:
        is_scaling = x.op in (Map("sub"), Map("mul")) and is_steps(x.inputs[0])
        return is_scaling or x.op == Map("quantise")

    return {operand for x in filter(has_any, nodes) for operand in x.inputs[1:]}


def _flip(x: Node) -> Node:
    """From uint8 to int8 or back, in the same order."""
    if x.op == Map("flip"):
        return x.inputs[0]
    return apply("flip", x, dtype="int8" if x.dtype == "uint8" else "uint8")


def _is_same(a: Node, b: Node) -> bool:
    """Constants of one element are the same node if they are equal."""
    return a.size == b.size == 1 and reshape(a, ()) is reshape(b, ())


def _require_bytes(x: Node, zero: Node) -> None:
    if x.dtype not in BYTES or zero.dtype != x.dtype:
        raise Unsupported(f"{x} with the zero point {zero} is not supported")
