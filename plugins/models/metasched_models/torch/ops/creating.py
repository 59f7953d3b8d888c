"""Operators that make a tensor from sizes. PyTorch itself evaluates the others, for fixed sizes."""

from collections.abc import Sequence
from typing import Any

from metasched.sizes import Extent, Size, maximum

from ...graph.nodes import Node, is_fixed
from ...graph.symbolic import iota
from .table import Operand, converts, filled, typed

_EMPTY = "_efficientzerotensor empty empty_strided empty_permuted"
_EMPTY += " prims.empty prims.empty_strided prims.empty_permuted"
_EMPTY_LIKE, _NEW_EMPTY = "empty_like", "new_empty new_empty_strided"
UNINITIALISED = {
    name if "." in name else f"aten.{name}"
    for name in f"{_EMPTY} {_EMPTY_LIKE} {_NEW_EMPTY}".split()
}
"""Their results' memory holds anything, or does not exist."""


@converts("full prims.full")
def full(shape: Sequence[Extent], value: Operand, *, dtype: str) -> Node:
    return filled(shape, value, dtype)


@converts("full_like fill prims.full_like prims.fill")
def full_like(x: Node, value: Operand, *, dtype: str) -> Node:
    return filled(x.shape, value, dtype)


@converts("new_full")
def new_full(x: Node, shape: Sequence[Extent], value: Operand, *, dtype: str) -> Node:
    return filled(shape, value, dtype)


@converts("scalar_tensor prims.scalar_tensor")
def scalar_tensor(value: Operand, *, dtype: str) -> Node:
    return typed(value, dtype)


def _register(value: int, plain: str, like: str, new: str) -> None:
    converts(plain)(lambda shape, *layout, dtype: filled(shape, value, dtype))
    converts(like)(lambda x, *, dtype: filled(x.shape, value, dtype))
    converts(new)(lambda x, shape, *layout, dtype: filled(shape, value, dtype))


_register(0, f"zeros {_EMPTY}", f"zeros_like zero {_EMPTY_LIKE}", f"new_zeros {_NEW_EMPTY}")
_register(1, "ones", "ones_like", "new_ones")


@converts("arange")
def arange(*limits: Any) -> Any:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    if is_fixed(limits) or not all(isinstance(n, int | Size) for n in limits):
        return NotImplemented
    span = end - start if int(step) > 0 else start - end
    return iota(((maximum(span, 0) + abs(step) - 1) // abs(step),), start, step)


@converts("prims.iota")
def count(length: Extent, *, start: Extent, step: Extent) -> Node:
    return iota((length,), start, step)
