"""ONNX Runtime's operators on weights that are quantised in blocks."""

import math

import numpy as np

from metasched import Array

from ...graph.nodes import Axes, Node, Unsupported, once_for_each_node
from ...graph.tensors import apply, take
from ...passes import blockwise
from .table import converts, known

_INT8_ACCURACY = 4
_NARROW_TYPES = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    x: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Node:
    if bits not in blockwise.BITS or weight_prepacked or not packed.size:
        raise Unsupported(f"only weights of {blockwise.BITS} bits, as the standard packs, compile")
    if groups and not np.array_equal(known(groups)[:K], np.arange(K) // block_size):
        raise Unsupported("blocks that g_idx has reordered are not supported")
    rounds = accuracy_level == _INT8_ACCURACY
    product = blockwise.matmul(x, _matrix(packed, scales, zeros, (K, N), block_size, bits, rounds))
    return apply("add", product, bias) if bias else product


@once_for_each_node
def _matrix(
    packed: Node, scales: Node, zeros: Node | None, shape: Axes, block: int, bits: int, rounds: bool
) -> Node:
    depth, columns = shape
    codes = blockwise.unpacked(known(packed).reshape(columns, -1), bits)[:, :depth]
    by_block = known(scales).reshape(columns, math.ceil(depth / block))
    points = _zero_points(zeros, bits, by_block)
    rows = blockwise.weights(codes, bits, block, by_block, points, rounds=rounds)
    return blockwise.transposed(rows)


@converts("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
    label: str,
) -> Node:
    if data.dtype != "uint8":
        table = dequantised(data, scales, zeros, quantize_axis, block_size)
    elif data.rank == 2 and quantize_axis % 2 == 1:
        codes, by_block = blockwise.unpacked(known(data), bits), known(scales)
        points = _zero_points(zeros, bits, by_block)
        table = blockwise.weights(codes, bits, block_size, by_block, points)
    else:
        table = None
    if table is None:
        raise Unsupported("only a matrix of integers is supported")
    return take(table, indices, gather_axis, label)


def dequantised(
    x: Node, scales: Node, zeros: Node | None, axis: int, block_size: int
) -> Node | None:
    """A constant matrix of the standard's types, still packed. Plain bytes need no packing."""
    bits = _NARROW_TYPES.get(x.dtype, 8 * (x.dtype in ("int8", "uint8") and block_size > 0))
    is_known = all(each is None or each.value is not None for each in (x, scales, zeros))
    if not bits or x.rank != 2 or not is_known or scales.dtype not in ("float32", "float16"):
        return None
    # A scale for each row or column is a block that runs the whole length of the other axis.
    axis = axis % 2 if block_size else 0 if scales.size == 1 else 1 - axis % 2
    rows, length = x.fixed_shape[1 - axis], x.fixed_shape[axis]

    def along_rows(values: Array) -> Array:
        if values.ndim == 2 and values.size > 1:
            return values if axis else values.T
        return np.broadcast_to(values.reshape(-1, 1), (rows, math.ceil(length / block)))

    def unsigned(values: Array) -> Array:
        return along_rows(values.astype("int8").view("uint8") + np.uint8(middle))

    block, middle = block_size or length, 0 if x.dtype.startswith("u") else 2 ** (bits - 1)
    points = unsigned(known(zeros) if zeros else np.zeros(()))
    matrix = blockwise.weights(unsigned(known(x)), bits, block, along_rows(known(scales)), points)
    return matrix if axis else blockwise.transposed(matrix)


def _zero_points(given: Node | None, bits: int, scales: Array) -> Array:
    if given is None:
        return np.array(2 ** (bits - 1), "uint8")
    rows = known(given).reshape(len(scales), -1)
    return rows if given.is_float else blockwise.unpacked(rows, bits)[:, : scales.shape[1]]
