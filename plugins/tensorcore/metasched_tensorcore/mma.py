"""The calls of PTX's `ldmatrix` and `mma.sync`.

Each tile is two by two quarters, and a lane holds one piece of each: a register of an operand, or
two of the accumulator. `ldmatrix` loads four quarters, and `mma.sync` multiplies four by two.
"""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from .intrinsics import LAYOUTS, Instruction, oriented
from .lanes import FRAGMENT, HALVES
from .ptx import REGISTERS, TYPES, call

QUARTERS = [(row, column) for column in HALVES for row in HALVES]

_LOAD = """
__forceinline__ __device__ void {name}(void* r0, void* r1, void* r2, void* r3, void* row) {{
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
      : "=r"(*(unsigned*)r0), "=r"(*(unsigned*)r1), "=r"(*(unsigned*)r2), "=r"(*(unsigned*)r3)
      : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
}}
"""
_MULTIPLY = """
__forceinline__ __device__ void {name}(
    {total}* upper, {total}* lower, void* a0, void* a1, void* a2, void* a3, void* b0, void* b1) {{
  asm volatile("mma.sync.aligned.{ptx} "
      "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+{kind}"(upper[0]), "+{kind}"(upper[1]), "+{kind}"(lower[0]), "+{kind}"(lower[1])
      : "r"(*(unsigned*)a0), "r"(*(unsigned*)a1), "r"(*(unsigned*)a2), "r"(*(unsigned*)a3),
        "r"(*(unsigned*)b0), "r"(*(unsigned*)b1));
}}
"""


class Mma(Instruction):
    family = "mma"
    scopes = (FRAGMENT,) * 3

    def call_load(self, side: int, layout: str, memory: Any, tile: Any) -> tirx.Stmt:
        # A piece runs along the depth, so a quarter that is stored the other way is transposed.
        transposes, (rows, columns) = layout != LAYOUTS[side], memory.shape

        def load(lane: Any) -> tirx.Stmt:
            # Each eight lanes point to the rows of one quarter.
            offset = lane % rows * memory.strides[0] + lane // rows * (width := columns // 2)
            row = memory.access_ptr("r", ptr_type=str(memory.dtype), offset=offset, extent=width)
            registers = [self.lanes.pointer(tile, lane, *quarter) for quarter in QUARTERS]
            return load_quarters(registers, row, transposes=transposes)

        return self.lanes.on_each(load)

    def call_multiply(self, left: str, right: str, a: Any, b: Any, c: Any) -> tirx.Stmt:
        pointer = self.lanes.pointer

        def half(lane: Any, j: int) -> tirx.Stmt:
            sums = [pointer(c, lane, i, j) for i in HALVES]
            lefts = [pointer(a, lane, *oriented(left, i, k)) for i, k in QUARTERS]
            rights = [pointer(b, lane, *oriented(right, k, j)) for k in HALVES]
            return self.multiply_half(sums, lefts, rights)

        return self.lanes.on_each(lambda lane: tirx.stmt_seq(*(half(lane, j) for j in HALVES)))

    def multiply_half(
        self, sums: Sequence[Any], lefts: Sequence[Any], rights: Sequence[Any]
    ) -> tirx.Stmt:
        """From pointers to a lane's pieces of two, four and two quarters."""
        m, n, k = self.shape
        types = ".".join(TYPES[dtype] for dtype in (self.total, *self.operands, self.total))
        fields = {"ptx": f"m{m}n{n // 2}k{k}.row.col.{types}", **REGISTERS[self.total]}
        return call("_".join(["mma", *self.operands]), _MULTIPLY, *sums, *lefts, *rights, **fields)


def load_quarters(registers: Sequence[Any], row: Any, *, transposes: bool) -> tirx.Stmt:
    trans = ".trans" * transposes
    return call(f"ldmatrix{trans}".replace(".", "_"), _LOAD, *registers, row, trans=trans)
