"""The call of Hopper's `wgmma`, in which four warps multiply tiles that are in shared memory.

It returns before it has finished. The back end's pipeline adds the fences and the waits.
"""

from typing import Any

from tvm import tirx

from .intrinsics import LAYOUTS, SHARED, Instruction
from .lanes import FRAGMENT, HALVES
from .ptx import REGISTERS, TYPES, call

_MULTIPLY = """
__forceinline__ __device__ void {name}({total}* upper, {total}* lower, uint64_t a, uint64_t b) {{
  asm volatile("wgmma.mma_async.sync.aligned.{ptx} {{{places}}}, {others};"
      : {sums}
      : "l"(a), "l"(b));
}}
"""


class Wgmma(Instruction):
    family = "wgmma"
    scopes = (SHARED, SHARED, FRAGMENT)

    @property
    def prefix(self) -> str:
        return f"{super().prefix}n{self.shape[1]}_"

    def call_multiply(self, left: str, right: str, a: Any, b: Any, c: Any) -> tirx.Stmt:
        (m, n, k), kind = self.shape, REGISTERS[self.total]["kind"]
        sums = [
            f'"+{kind}"({half}[{pair + element}])'
            for pair in range(0, n // self.lanes.pieces, 2)
            for half in ("upper", "lower")
            for element in HALVES
        ]
        others = [f"%{len(sums)}", f"%{len(sums) + 1}", 1]  # The descriptors, and "add to the sum".
        if self.transposes:  # Each operand's sign, and whether it is transposed.
            others += [1, 1, int(left != LAYOUTS[0]), int(right != LAYOUTS[1])]
        fields = {
            "ptx": ".".join([f"m{m}n{n}k{k}", *(TYPES[x] for x in (self.total, *self.operands))]),
            "places": ", ".join(f"%{number}" for number in range(len(sums))),
            "others": ", ".join(map(str, others)),
            "sums": ", ".join(sums),
            **REGISTERS[self.total],
        }

        def multiply(thread: Any) -> tirx.Stmt:
            rows = (self.lanes.pointer(c, thread, half, 0) for half in HALVES)
            name = self.multiply(left, right).partition(".")[2]
            return call(name, _MULTIPLY, *rows, _descriptor(a), _descriptor(b), **fields)

        return self.lanes.on_each(multiply)


def _descriptor(tile: Any) -> Any:
    start = tile.access_ptr("r", ptr_type=str(tile.dtype))
    return tirx.call_pure_extern("uint64", "cuda.matrix_descriptor", start)
