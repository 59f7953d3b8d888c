"""The calls of CUDA's WMMA API, whose fragments are opaque."""

from functools import partial
from typing import Any

from tvm import tirx

from metasched.rules import Intrinsics

from .intrinsics import LAYOUTS, SHARED, Instruction, copy


class Wmma(Instruction):
    family = "wmma"
    scopes = ("wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")
    is_opaque = True

    @property
    def prefix(self) -> str:
        return "tensorcore."

    def intrinsics(self) -> Intrinsics:
        tiles = self.accumulator, self.accumulator._replace(scope=SHARED)
        return {**super().intrinsics(), self.store: partial(copy, *tiles, self.call_store)}

    def call_fill(self, c: Any) -> tirx.Stmt:
        zero = tirx.const(0, self.total)
        return tirx.Evaluate(tirx.tvm_fill_fragment(c.data, *self.shape, _fragment(c), zero))

    def call_load(self, side: int, layout: str, memory: Any, tile: Any) -> tirx.Stmt:
        transfer = self._transfer(tile, memory, "r")
        return tirx.Evaluate(tirx.tvm_load_matrix_sync(*transfer, layout))

    def call_store(self, tile: Any, memory: Any) -> tirx.Stmt:
        transfer = self._transfer(tile, memory, "w")
        return tirx.Evaluate(tirx.tvm_store_matrix_sync(*transfer, LAYOUTS[0]))

    def call_multiply(self, left: str, right: str, a: Any, b: Any, c: Any) -> tirx.Stmt:
        operands = (x for tile in (c, a, b, c) for x in (tile.data, _fragment(tile)))
        return tirx.Evaluate(tirx.tvm_mma_sync(*operands))

    def _transfer(self, tile: Any, memory: Any, access: str) -> tuple[Any, ...]:
        pointer = memory.access_ptr(access, ptr_type=str(memory.dtype))
        return tile.data, *self.shape, _fragment(tile), pointer, memory.strides[0]


def _fragment(tile: Any) -> Any:
    """Which fragment of its array `tile` is, counting along rows."""
    offset, width, (rows, columns) = tile.elem_offset, tile.strides[0], tile.shape
    return offset // width // rows * (width // columns) + offset % width // columns
