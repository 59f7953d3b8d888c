"""The call of Hopper's `wgmma`, in which four warps multiply tiles that are in shared memory.

It returns before it has finished. The back end's pipeline adds the fences and the waits.
"""

from typing import Any

from tvm import tirx

from .intrinsics import LAYOUTS, SHARED, Instruction
from .lanes import FRAGMENT, HALVES
from .ptx import REGISTERS, TYPES, call

_MULTIPLY = """
__forceinline__ __device__ void {name}({total}* upper, {total}* lower, {parameters}, uint64_t b) {{
  asm volatile("wgmma.mma_async.sync.aligned.{ptx} {{{places}}}, {others};"
      : {sums}
      : {left}, "l"(b));
}}
"""
_IN_SHARED = {"parameters": "uint64_t a", "left": '"l"(a)'}
_IN_REGISTERS = {
    "parameters": ", ".join(f"void* a{n}" for n in range(4)),
    "left": ", ".join(f'"r"(*(unsigned*)a{n})' for n in range(4)),
}


class Wgmma(Instruction):
    family = "wgmma"
    scopes = (SHARED, SHARED, FRAGMENT)

    @property
    def prefix(self) -> str:
        return f"{super().prefix}n{self.shape[1]}_"

    def call_multiply(self, left: str, right: str, a: Any, b: Any, c: Any) -> tirx.Stmt:
        def multiply(thread: Any) -> tirx.Stmt:
            rows = [self.lanes.pointer(c, thread, half, 0) for half in HALVES]
            starts = (tile.access_ptr("r", ptr_type=str(tile.dtype)) for tile in (a, b))
            return self.multiply_rows(left, right, rows, *map(descriptor, starts))

        return self.lanes.on_each(multiply)

    def multiply_rows(
        self, left: str, right: str, rows: list[Any], a: Any, b: Any, *, adds: bool = True
    ) -> tirx.Stmt:
        """`rows` point to a thread's sums. `a` is a descriptor, or a list of its four registers."""
        (m, n, k), kind, is_held = self.shape, REGISTERS[self.total]["kind"], isinstance(a, list)
        sums = [
            f'"{"+" if adds else "="}{kind}"({half}[{pair + element}])'
            for pair in range(0, n // self.lanes.pieces, 2)
            for half in ("upper", "lower")
            for element in HALVES
        ]
        *lefts, last = (f"%{len(sums) + number}" for number in range(5 if is_held else 2))
        others = [f"{{{', '.join(lefts)}}}" if is_held else lefts[0], last, int(adds)]
        if self.transposes:  # Each operand's sign, and whether one in shared memory is transposed.
            others += [1, 1, *[int(left != LAYOUTS[0])] * (not is_held), int(right != LAYOUTS[1])]
        fields = {
            "ptx": ".".join([f"m{m}n{n}k{k}", *(TYPES[x] for x in (self.total, *self.operands))]),
            "places": ", ".join(f"%{number}" for number in range(len(sums))),
            "others": ", ".join(map(str, others)),
            "sums": ", ".join(sums),
            **(_IN_REGISTERS if is_held else _IN_SHARED),
            **REGISTERS[self.total],
        }
        name = (
            self.multiply(left, right).partition(".")[2] + "_held" * is_held + "_first" * (not adds)
        )
        return call(name, _MULTIPLY, *rows, *(a if is_held else [a]), b, **fields)


def descriptor(start: Any) -> Any:
    return tirx.call_pure_extern("uint64", "cuda.matrix_descriptor", start)
