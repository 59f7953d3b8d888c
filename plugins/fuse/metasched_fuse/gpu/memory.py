"""A block's buffers: each thread's registers, shared memory, and the barriers between its uses."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from metasched.rules import find, rounded_up

from ..sizes import itemsize
from .layout import VECTOR_BYTES

DYNAMIC = "shared.dyn"


@dataclass(frozen=True, eq=False)
class SharedTile:
    buffer: ir.Var
    strides: tuple[int, ...]

    def offset(self, indices: Sequence[Any]) -> Any:
        return sum(index * stride for index, stride in zip(indices, self.strides, strict=True))


class Memory:
    def __init__(self, dtype: Any, scope: str) -> None:
        self._dtype, self._scope = dtype, scope
        self.buffers: list[ir.Var] = []
        self._written: set[ir.Var] = set()
        self._read: set[ir.Var] = set()
        """The shared buffers that have been touched since the last barrier."""

    def declare(self, like: Any, shape: Sequence[int], scope: str, dtype: Any = None) -> ir.Var:
        extents = [tirx.const(n, self._dtype) for n in shape or [1]]
        name = f"{like.name}_{scope.partition('.')[0]}"
        buffer = tirx.decl_buffer(extents, dtype or like.dtype, name, scope=scope, layout=None)
        self.buffers.append(buffer)
        return buffer

    def tile(self, like: ir.Var, shape: Sequence[int]) -> SharedTile:
        padded = padded_shape(shape, itemsize(like))
        strides = tuple(math.prod(padded[dim + 1 :]) for dim in range(len(padded)))
        size = rounded_up(math.prod(padded), VECTOR_BYTES)  # So that the next one is aligned.
        return SharedTile(self.declare(like, [size], self._scope), strides)

    def in_order(self, statements: Iterable[tirx.Stmt]) -> list[tirx.Stmt]:
        """With a barrier before each that has to wait for other threads."""
        ordered = []
        for statement in statements:
            touched = {x for x in find(statement, ir.Var) if x in self._shared}
            written = touched.intersection(x.buffer for x in find(statement, tirx.BufferStore))
            if touched & self._written or written & self._read:
                ordered += self.barrier()
            self._written |= written
            self._read |= touched - written
            ordered.append(statement)
        return ordered

    def barrier(self) -> list[tirx.Stmt]:
        """Unless nothing has been touched since the last."""
        is_needed = bool(self._written or self._read)
        self._written, self._read = set(), set()
        return [tirx.Evaluate(tirx.op.tvm_storage_sync("shared"))] * is_needed

    @property
    def _shared(self) -> set[ir.Var]:
        return {buffer for buffer in self.buffers if buffer.scope() != "local"}


def with_allocations(buffers: Sequence[ir.Var], parts: Sequence[tirx.Stmt]) -> tirx.Stmt:
    """Each is mentioned before and after.

    Otherwise TVM would cut it down to what it sees in use, and let others share its memory.
    """

    def mention(buffer: ir.Var, *, is_last: bool) -> tirx.Stmt:
        if buffer.scope() != "local":
            return tirx.Evaluate(buffer.access_ptr(0, ptr_type=str(buffer.dtype)))
        return tirx.Evaluate(
            tirx.address_of(buffer[tuple((n - 1) * is_last for n in buffer.shape)])
        )

    before, after = ([mention(x, is_last=end) for x in buffers] for end in (False, True))
    return tirx.stmt_seq(*map(tirx.AllocBuffer, buffers), *before, *parts, *after)


def padded_shape(shape: Sequence[int], size: int) -> list[int]:
    """Rows take an odd number of vectors, so that a column of them spans the banks."""
    *rows, last = shape
    is_even = rows and last * size % (2 * VECTOR_BYTES) == 0
    return [*rows, last + VECTOR_BYTES // size if is_even else last]
