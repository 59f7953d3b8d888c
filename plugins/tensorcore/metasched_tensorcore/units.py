"""`mma.sync` and wgmma on whole matrices, for a rule that fuses products with other stages."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, sym, tirx

from metasched.rules import Factor, GpuTarget, MatrixUnit, constant

from .instructions import INSTRUCTIONS, capability
from .intrinsics import LAYOUTS, SHARED
from .lanes import HALVES
from .mma import QUARTERS, Mma, load_quarters
from .ptx import call
from .rewriting import BOX, STEPS
from .wgmma import Wgmma, descriptor
from .windows import MAX_BOX, MAX_RANK, strip

_SIDE, _WARP, _GROUP = MatrixUnit.SIDE, 32, 128
_ROW_ALIGNMENT = 8  # TMA's 16 bytes.
_PROXY_FENCE = """
__forceinline__ __device__ void {name}() {{
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}}
"""


def units(dtype: str, target: GpuTarget) -> list[MatrixUnit]:
    rows = [x for x in INSTRUCTIONS if x.operands == (dtype, dtype) and x.total == "float32"]
    rows = [x for x in rows if capability(target) in x.capabilities]
    found: list[MatrixUnit] = [_Wgmma("wgmma", 4, 4096, x) for x in rows if isinstance(x, Wgmma)]
    rate = 2400 if found else 1024
    return [*found[:1], *(_Mma("mma", 1, rate, x) for x in rows if isinstance(x, Mma))]


@dataclass(frozen=True)
class _Mma(MatrixUnit):
    instruction: Mma

    def filled(self, nest: tirx.For, box: tuple[int, ...] | None) -> tirx.Stmt:
        return _annotated(nest, {"cuda.swizzle": 1})

    def takes_box(self, tensor: ir.Var, box: tuple[int, ...]) -> bool:
        return False

    def product(
        self, thread: Any, sums: ir.Var, left: Factor, right: Factor, *, adds: bool, waits: bool
    ) -> tirx.Stmt:
        slabs, across = (int(n) // k for n, k in zip(sums.shape, (2, 4), strict=True))
        is_held, a, b = left.buffer.scope() != SHARED, _words(4 * slabs), _words(4)

        def lefts(slab: Any, step: Any) -> list[Any]:
            if is_held:
                return _quarters(left.buffer, slab, step)
            return [tirx.address_of(a[4 * slab + n]) for n in range(4)]

        def load_left(slab: Any, step: Any) -> tirx.Stmt:
            row = slab * (_side(left) // slabs) + thread // _WARP * _SIDE
            return _load(thread, left, lefts(slab, step), row, step)

        def column(step: Any, n: Any) -> tirx.Stmt:
            rights = [tirx.address_of(b[n]) for n in range(4)]

            def halves(slab: Any) -> tirx.Stmt:
                own, multiply = _quarters(sums, slab, n), self.instruction.multiply_half
                each = (multiply(own[2 * j :][:2], lefts(slab, step), rights[j::2]) for j in HALVES)
                return tirx.stmt_seq(*each)

            loaded = _load(thread, right, rights, n * _SIDE, step)
            return tirx.stmt_seq(tirx.AllocBuffer(b), loaded, _unrolled(thread, slabs, halves))

        def steps(step: Any) -> tirx.Stmt:
            columns = _unrolled(thread, across, lambda n: column(step, n))
            if is_held:
                return columns
            loads = _unrolled(thread, slabs, lambda slab: load_left(slab, step))
            return tirx.stmt_seq(tirx.AllocBuffer(a), loads, columns)

        products = _unrolled(thread, _depth(right) // _SIDE, steps)
        return products if adds else tirx.stmt_seq(_zeroed(thread, sums), products)


@dataclass(frozen=True)
class _Wgmma(MatrixUnit):
    instruction: Wgmma

    def filled(self, nest: tirx.For, box: tuple[int, ...] | None) -> tirx.Stmt:
        if box is None:
            fence = call("publish_tile", _PROXY_FENCE)
            return tirx.stmt_seq(_annotated(nest, {"cuda.swizzle": 1}), fence)
        strips = [*box[:-1], strip(box[-1], 2)]
        return _annotated(nest, {"cuda.swizzle": 1, BOX: strips, STEPS: [1] * len(box)})

    def takes_box(self, tensor: ir.Var, box: tuple[int, ...]) -> bool:
        is_aligned = sym.Analyzer().can_prove(tensor.shape[-1] % _ROW_ALIGNMENT == 0)
        rank = sum(constant(size) != 1 for size in tensor.shape)
        return is_aligned and box[-1] > 1 and rank <= MAX_RANK and max(box[:-1]) <= MAX_BOX

    def product(
        self, thread: Any, sums: ir.Var, left: Factor, right: Factor, *, adds: bool, waits: bool
    ) -> tirx.Stmt:
        slabs, columns, (m, _, k) = int(sums.shape[0]) // 2, _side(right), self.instruction.shape
        instruction = replace(self.instruction, shape=(m, columns, k))
        layouts = LAYOUTS[left.has_depth_first], LAYOUTS[not right.has_depth_first]

        def one(slab: Any, step: int) -> tirx.Stmt:
            if left.buffer.scope() == SHARED:
                row = slab * (_side(left) // slabs) + thread // _GROUP * m
                a = descriptor(_pointer(left, row, step * _SIDE))
            else:
                a = _quarters(left.buffer, slab, step)
            rows = [tirx.address_of(sums[2 * slab + half, 0]) for half in HALVES]
            b = descriptor(_pointer(right, 0, step * _SIDE))
            return instruction.multiply_rows(*layouts, rows, a, b, adds=adds or step > 0)

        steps = itertools.product(range(_depth(right) // _SIDE), range(slabs))
        products = tirx.stmt_seq(*(one(slab, step) for step, slab in steps))
        once = _unrolled(thread, 1, lambda _: products)
        return _annotated(once, {"cuda.await_products": int(adds)}) if waits else products


def _side(factor: Factor) -> int:
    return int(factor.buffer.shape[factor.has_depth_first])


def _depth(factor: Factor) -> int:
    return int(factor.buffer.shape[not factor.has_depth_first])


def _pointer(factor: Factor, side: Any, depth: Any) -> Any:
    tile, (row, column) = factor.buffer, (side, depth)[:: -1 if factor.has_depth_first else 1]
    offset = row * tile.shape[1] + column
    return tile.access_ptr("r", ptr_type=str(tile.dtype), offset=offset, extent=_SIDE // 2)


def _quarters(held: ir.Var, down: Any, across: Any) -> list[Any]:
    """Where a thread has its pair of each quarter of a square."""
    return [tirx.address_of(held[2 * down + i, 4 * across + 2 * j]) for i, j in QUARTERS]


def _load(thread: Any, factor: Factor, quarters: Sequence[Any], side: Any, step: Any) -> tirx.Stmt:
    """Each eight lanes point to the rows of one quarter, which are the depth's if that is first."""
    row, (down, across) = thread % 8, (thread // n % 2 * 8 for n in (8, 16))
    down, across = (down, across + row) if factor.has_depth_first else (down + row, across)
    pointer = _pointer(factor, side + down, step * _SIDE + across)
    return load_quarters(quarters, pointer, transposes=factor.has_depth_first)


def _words(count: int) -> ir.Var:
    return tirx.decl_buffer([count], "uint32", "fragment", scope="local", layout=None)


def _zeroed(thread: Any, sums: ir.Var) -> tirx.Stmt:
    (rows, columns), zero = map(int, sums.shape), tirx.const(0, sums.dtype)
    return _unrolled(
        thread, rows * columns, lambda n: tirx.BufferStore(sums, zero, [n // columns, n % columns])
    )


def _unrolled(like: Any, count: int, body: Callable[[Any], tirx.Stmt]) -> tirx.For:
    """Its variable has the type of `like`."""
    var, (zero, extent) = ir.Var("n", like.ty), (tirx.const(n, like.ty) for n in (0, count))
    return tirx.For(var, zero, extent, tirx.ForKind.UNROLLED, body(var))


def _annotated(loop: tirx.For, marks: dict[str, Any]) -> tirx.For:
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, None, marks)
