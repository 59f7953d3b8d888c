"""Operators that make a tensor from sizes."""

import math

import numpy as np

from metasched import Array
from metasched.sizes import maximum

from ...graph.nodes import Node, Unsupported, constant
from ...graph.symbolic import INDEX_TYPES, grid, iota, whole_numbers
from ...graph.tensors import apply, broadcast, cast, widened
from .table import Ints, converts, element_type, extents, known, refuse_open


@converts("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Array | None = None) -> Node:
    return broadcast(
        constant(np.float32(0) if value is None else value.reshape(())), extents(shape)
    )


@converts("EyeLike")
def eye_like(x: Node, *, dtype: int = 0, k: int = 0) -> Node:
    rows, columns = grid(x.shape)
    element = element_type(dtype).name if dtype else x.dtype
    return cast(apply("equal", apply("add", rows, k), columns), element)


@converts("Range")
def range_(start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    if start.value is None or limit.value is None:
        return _open_range(start, limit, delta)
    first, end, step = (known(widened(x)).reshape(()) for x in (start, limit, delta))
    if not step:
        raise Unsupported("its step is zero")
    count = max(0, math.ceil((end.item() - first.item()) / step.item()))
    steps = np.full(count, step)
    steps[:1] = first  # ONNX Runtime adds the steps up, which rounds otherwise than multiplying.
    return cast(constant(np.cumsum(steps, dtype=step.dtype)), start.dtype)


def _open_range(*operands: Node) -> Node:
    """Of whole numbers, which add up exactly even as floats."""
    found = [whole_numbers(x) for x in operands]
    first, end, step = (
        (known(x) if whole is None else whole).item()
        for x, whole in zip(operands, found, strict=True)
    )
    if any(whole is None for whole in found):
        refuse_open(next(x for x in operands if x.value is None))
    if not (step := int(step)):
        raise Unsupported("its step is zero")
    span, dtype = end - first if step > 0 else first - end, operands[0].dtype
    count = (maximum(span, 0) + abs(step) - 1) // abs(step)
    return cast(iota((count,), first, step, dtype if dtype in INDEX_TYPES else "int64"), dtype)
