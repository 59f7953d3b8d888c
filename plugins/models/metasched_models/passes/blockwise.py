"""Matrices that are quantised in blocks. They stay packed, and each kernel unpacks what it reads.

Codes are unsigned, and lie side by side in 32-bit words. In a word of 4-bit codes, the low halves
of the four bytes hold the first four, and the high halves the next. So one mask makes four
neighbours ready for a dot-product instruction.
"""

import math

import numpy as np

from metasched import Array

from ..graph import tensors
from ..graph.nodes import WORD, Dequantise, Node, constant, node
from ..graph.tensors import apply, cast, reduce, reshape

BITS = (2, 4, 8)

_ROUNDED_TOGETHER = 32
"""Activations that share a scale, and weights that do with `--weights`."""
_LEAST_BLOCK = 16


def weights(
    codes: Array, bits: int, block: int, scales: Array, zeros: Array, *, rounds: bool = False
) -> Node:
    """From a byte for each code, with blocks along the rows. One zero point may serve all."""
    rows, length = codes.shape
    per_word = 32 // bits
    padding = -length % math.lcm(per_word, min(block, _ROUNDED_TOGETHER))
    padded = np.ascontiguousarray(np.pad(codes, ((0, 0), (0, padding))))
    planes = padded.reshape(rows, -1, 8 // bits, 4).view(WORD)
    words = sum(planes[:, :, plane, 0] << (bits * plane) for plane in range(8 // bits))
    zeros = zeros.reshape(-1)[:1].reshape(1, 1) if (zeros == zeros.flat[0]).all() else zeros
    operands = list(map(constant, (words, scales, zeros)))
    return node(Dequantise(1, block, bits, rounds), operands, codes.shape, scales.dtype.name)


def unpacked(packed: Array, bits: int) -> Array:
    """A byte for each code, from bytes that hold neighbours, the first in the lowest bits."""
    planes = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(planes, -1).reshape(*packed.shape[:-1], -1)


def narrowed(matrix: Array, bits: int) -> Node:
    """Floats as codes, with blocks along the rows. A block's largest gets the lowest code."""
    rows, length = matrix.shape
    padded = np.pad(matrix.astype("float32", order="C"), ((0, 0), (0, -length % _ROUNDED_TOGETHER)))
    blocks, middle = padded.reshape(rows, -1, _ROUNDED_TOGETHER), 2 ** (bits - 1)
    low, high = blocks.min(-1), blocks.max(-1)
    scales = np.where(high > -low, high, low) / np.float32(-middle)
    blocks /= np.where(scales == 0, 1, scales)[..., None]
    codes = (np.rint(blocks, blocks) + middle).clip(0, 2**bits - 1).astype("uint8")
    codes, zeros = codes.reshape(rows, -1)[:, :length], np.array(middle, "uint8")
    return weights(codes, bits, _ROUNDED_TOGETHER, scales, zeros, rounds=True)


def transposed(x: Node) -> Node:
    return tensors.transpose(x, (1, 0))


def matmul(a: Node, b: Node) -> Node:
    """In float32, whatever the type of the scales."""
    product = tensors.matmul(cast(a, "float32"), node(b.op, b.inputs, b.shape, "float32"))
    return cast(product, a.dtype)


def with_rounded_rows(rows: Node, matrix: Node) -> tuple[Node, Node]:
    """The operands of a matmul, with the left one rounded to int8 if the right one allows it."""
    op = matrix.op
    if not isinstance(op, Dequantise) or not op.rounds_activations or op.axis != 0:
        return rows, matrix
    (count, depth), block = rows.shape, min(op.block, _ROUNDED_TOGETHER)
    if block < _LEAST_BLOCK:
        return rows, matrix
    extra = -depth % block
    padded = tensors.pad(rows, (0, 0), (0, extra))
    blocks = reshape(padded, (count, (depth + extra) // block, block))
    peaks = reduce("peak", apply("abs", blocks), [2])
    # No codes can stand for an infinity. A scale of NaN says so, however the sum is taken.
    scales = apply("add", apply("mul", peaks, 1 / 127), apply("sub", peaks, peaks))
    codes = apply("quantise", blocks, scales, constant(0, "int8"))
    operands = (
        reshape(codes, padded.shape),
        reshape(scales, blocks.shape[:2]),
        constant([[0]], "i1"),
    )
    return (
        node(Dequantise(1, block, 8), operands, padded.shape, rows.dtype),
        node(op, matrix.inputs, (depth + extra, matrix.shape[1]), matrix.dtype),
    )
