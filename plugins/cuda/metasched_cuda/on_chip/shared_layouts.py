"""Rearranging a tile within the shared memory that it has."""

import functools
import math
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from metasched.rules import constant, find, is_call

from .offsets import flat, itemsize, moved, pointee, span, strides

SWIZZLE = "cuda.swizzle"
_CHUNK_BYTES = 16  # The widest access, and a row of `ldmatrix`.
_LINE_CHUNKS = 8  # So many cover the 32 banks.
_SIDE = 16
_WMMA_ALIGNMENT = 32

_DESCRIPTOR = "cuda.matrix_descriptor"
_DESCRIBE = """
__forceinline__ __device__ uint64_t describe_matrix(void* start, uint64_t layout) {
  return layout | ((unsigned)__cvta_generic_to_shared(start) & 0x3FFFF) >> 4;
}
"""
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}  # By the bytes in a strip's row.


def swizzled(body: tirx.Stmt) -> tirx.Stmt:
    """Cut each tile into strips of at most 128 bytes, and permute the chunks of a strip's rows.

    Eight rows then have a column's chunks in different banks. TMA and wgmma use the same layout.
    """
    copies = [loop for loop in find(body, tirx.For) if SWIZZLE in loop.annotations]
    sides = [x.buffer for x in find(copies, tirx.BufferStore)]
    sides += [x.source for x in find(copies, ir.TensorLoad)]
    for tile in dict.fromkeys(x for x in sides if x.scope().startswith("shared")):
        body = tvm_ffi.structural_map(body, (ir.Call, functools.partial(_described, tile)))
        body = moved(body, tile, flat(tile, span(tile)), functools.partial(_swizzle, tile))
    return body


def has_descriptors(body: tirx.Stmt) -> bool:
    """Whether wgmma reads a tile that has been swizzled."""
    return any(text.value == _DESCRIBE for text in find(body, ir.StringImm))


def _strip(tile: ir.Var) -> tuple[int, int]:
    """The rows of one, and the chunks in each."""
    columns = int(strides(tile)[-2])
    return span(tile) // columns, math.gcd(columns * itemsize(tile) // _CHUNK_BYTES, _LINE_CHUNKS)


def _swizzle(tile: ir.Var, offset: Any) -> Any:
    columns, width, (rows, chunks) = strides(tile)[-2], _CHUNK_BYTES // itemsize(tile), _strip(tile)
    # Pairs first, or TVM fails to see that the two elements of one are in the same chunk.
    row, chunk = offset // columns, offset // 2 % (columns // 2) // (width // 2)
    # Short rows start in different banks anyway, until they have gone round a whole line.
    key = row // (_LINE_CHUNKS // chunks) % chunks
    place = (chunk // chunks * rows + row) * chunks + (chunk % chunks ^ key)
    return place * width + offset % width


def _described(tile: ir.Var, call: ir.Call) -> Any:
    """A descriptor has the distances between strips and between groups of 8 rows, in chunks."""
    if not is_call(call, "call_pure_extern") or call.args[0].value != _DESCRIPTOR:
        return call
    if not tile.same_as(pointee(call.args[1])):
        return call
    rows, chunks = _strip(tile)
    layout = rows * chunks << 16 | 8 * chunks << 32 | _SWIZZLE_CODES[chunks * _CHUNK_BYTES] << 62
    arguments = call.args[1], tirx.const(layout, "uint64")
    return cuda_func_call(
        "describe_matrix", *arguments, source_code=_DESCRIBE, return_type="uint64"
    )


def with_aligned_tiles(body: tirx.Stmt) -> tirx.Stmt:
    """Store each 16x16 tile of bytes that WMMA loads as one run.

    WMMA needs a pointer to a multiple of 32 bytes. Side by side, every other tile would miss that.
    """
    buffers = dict.fromkeys(_byte_tiles(call) for call in find(body, ir.Call))

    def with_stride(call: ir.Call) -> Any:
        if _byte_tiles(call) is None:
            return call
        *others, _, layout = call.args
        return tirx.tvm_load_matrix_sync(*others, _SIDE, layout)

    for buffer in (x for x in buffers if x is not None):
        body = tvm_ffi.structural_map(body, (ir.Call, with_stride))
        body = moved(body, buffer, flat(buffer, span(buffer)), functools.partial(_in_tile, buffer))
    return body


def _byte_tiles(call: ir.Call) -> ir.Var | None:
    """The shared buffer of whole 8-bit tiles, if `call` is WMMA's load from one."""
    if not is_call(call, "tvm_load_matrix_sync") or (buffer := pointee(call.args[5])) is None:
        return None
    if not buffer.scope().startswith("shared") or itemsize(buffer) != 1 or len(buffer.shape) < 2:
        return None
    is_square = all(constant(side) == _SIDE for side in call.args[1:4])
    return buffer if is_square and not any(int(n) % _SIDE for n in buffer.shape[-2:]) else None


def _in_tile(buffer: ir.Var, offset: Any) -> Any:
    stride, across = int(strides(buffer)[-2]), int(buffer.shape[-1]) // _SIDE
    row, column = offset // stride, offset % stride
    # The rows' padding goes between the tiles, where it spreads a row's stores over the banks.
    gap = min(stride * _SIDE // across - _SIDE**2, _LINE_CHUNKS * _CHUNK_BYTES // min(across, 4))
    pitch = _SIDE**2 + gap // _WMMA_ALIGNMENT * _WMMA_ALIGNMENT
    start = row // _SIDE * _SIDE * stride + column // _SIDE * pitch
    return start + row % _SIDE * _SIDE + column % _SIDE
