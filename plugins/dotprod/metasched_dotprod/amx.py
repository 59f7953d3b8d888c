"""Lowering a sum over a register tile to Intel's matrix instructions.

    for k, i, v:                                       load the totals into up to 2x2 tile registers
        totals[i, v] += dot(left[i, k], right[k, v])   for each 16 k: load left and right, multiply
                                                       store the totals

The loops stay as a second branch, for a ragged last tile, and for a process that Linux does not
grant the tile registers.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from metasched.rules import CpuTarget, Target, constant, divisors, find, is_call, substitute

from .instructions import SIDE, TILE_INSTRUCTIONS, WORD_BITS, TileInstruction, has_tiles

ON_TILES = "dotprod.on_tiles"
"""Annotates the innermost loop of a sum, with the mnemonic of one of `TILE_INSTRUCTIONS`."""

_WORD_BYTES = WORD_BITS // 8
_LEFT, _RIGHT = 4, 6  # The first register of each. The totals have those before.

# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) holds for all threads, and for a fork.
_PERMISSION = """
declare i32 @arch_prctl(i32, i64)
@dotprod.answer = linkonce_odr hidden global i32 1
define linkonce_odr hidden i32 @dotprod.refusal() alwaysinline nounwind {
  %known = load atomic i32, ptr @dotprod.answer acquire, align 4
  %is_new = icmp eq i32 %known, 1
  br i1 %is_new, label %ask, label %done
ask:
  %answer = call i32 @arch_prctl(i32 4131, i64 18)
  store atomic i32 %answer, ptr @dotprod.answer release, align 4
  ret i32 %answer
done:
  ret i32 %known
}
"""
_DECLARATIONS = """
declare void @llvm.x86.ldtilecfg(ptr)
declare void @llvm.x86.sttilecfg(ptr)
declare void @llvm.x86.tileloadd64(i8, ptr, i64)
declare void @llvm.x86.tilestored64(i8, ptr, i64)
"""


@dataclass(frozen=True)
class _Matrix:
    """An operand in memory."""

    load: Any
    """Its first element."""
    strides: tuple[Any, Any, Any]
    """In bytes: for a step of the sum, a row, and a vector."""

    def address(self, steps: Any = 0) -> Any:
        first = tirx.call_intrin("handle", "tirx.address_of", self.load)
        offset = self.strides[0] * steps
        return tirx.call_intrin("handle", "tirx.handle_add_byte_offset", first, offset)


@dataclass(frozen=True)
class _Tiles:
    """Which tile registers a product uses, and the functions in LLVM's language that do so."""

    row: TileInstruction
    down: int
    across: int
    height: int
    depth: int

    @property
    def name(self) -> str:
        return f"dotprod.{self.row.mnemonic}_{self.down}x{self.across}x{self.height}x{self.depth}"

    @functools.cached_property
    def _totals(self) -> list[tuple[int, int]]:
        return [(i, j) for i in range(self.down) for j in range(self.across)]

    @property
    def definitions(self) -> str:
        def moves(verb: str, base: str, places: Sequence[tuple[int, int, int]]) -> str:
            return "\n".join(
                f"""%{base}.down{n} = mul i64 %{base}.row, {i * self.height}
                %{base}.across{n} = mul i64 %{base}.vector, {j}
                %{base}.offset{n} = add i64 %{base}.down{n}, %{base}.across{n}
                %{base}{n} = getelementptr i8, ptr %{base}, i64 %{base}.offset{n}
                call void @llvm.x86.tile{verb}d64(i8 {n}, ptr %{base}{n}, i64 %{base}.row)"""
                for n, i, j in places
            )

        def function(name: str, matrices: str, *body: str) -> str:
            parameters = ", ".join(f"ptr %{x}, i64 %{x}.row, i64 %{x}.vector" for x in matrices)
            head = f"define linkonce_odr hidden i32 @{self.name}.{name}({parameters})"
            return "\n".join([f"{head} alwaysinline nounwind {{", *body, "ret i32 0 }"])

        totals = [(2 * i + j, i, j) for i, j in self._totals]
        lefts = moves("load", "a", [(_LEFT + i, i, 0) for i in range(self.down)])
        rights = moves("load", "b", [(_RIGHT + j, 0, j) for j in range(self.across)])
        product = f"void @llvm.x86.{self.row.mnemonic}"
        products = (
            f"call {product}(i8 {n}, i8 {_LEFT + i}, i8 {_RIGHT + j})" for n, i, j in totals
        )
        return "\n".join(
            [
                f"{_PERMISSION}{_DECLARATIONS}declare {product}(i8, i8, i8)",
                function("start", "c", self._configuring, moves("load", "c", totals)),
                function("step", "ab", lefts, rights, *products),
                function("finish", "c", moves("store", "c", totals)),
            ]
        )

    @property
    def _configuring(self) -> str:
        """To load a configuration is slow, so the thread keeps its last. Any code may change it."""
        shapes = {2 * i + j: (self.height, SIDE) for i, j in self._totals}
        shapes |= {_LEFT + i: (self.height, self.depth) for i in range(self.down)}
        shapes |= {_RIGHT + j: (self.depth, SIDE) for j in range(self.across)}
        table = bytearray([1]).ljust(64, b"\0")  # The palette, and then widths and heights.
        for register, (rows, words) in shapes.items():
            table[16 + 2 * register], table[48 + register] = words * _WORD_BYTES, rows
        wanted = int.from_bytes(table, "little")
        return f"""%table = alloca i512, align 64
            call void @llvm.x86.sttilecfg(ptr %table)
            %present = load volatile i512, ptr %table
            %is_right = icmp eq i512 %present, {wanted}
            br i1 %is_right, label %ready, label %configure
            configure:
            store volatile i512 {wanted}, ptr %table
            call void @llvm.x86.ldtilecfg(ptr %table)
            br label %ready
            ready:"""


def multiply_on_tiles(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """Expects flattened buffers."""
    if not isinstance(target, CpuTarget) or not has_tiles(target):
        return func
    lowered = (tirx.For, lambda loop: _on_tiles(loop) if ON_TILES in loop.annotations else loop)
    return func.with_body(tvm_ffi.structural_map(func.body, lowered))


def _on_tiles(loop: tirx.For) -> tirx.Stmt:
    """It stays as it is unless its operands are plain matrices."""
    loops, body = [], loop
    while isinstance(body, tirx.For | tirx.AttrStmt):
        loops += [body] * isinstance(body, tirx.For)
        body = body.body
    if not isinstance(body, tirx.BufferStore) or not is_call(body.value, "call_pure_extern"):
        return loop
    loads = [find(x, ir.TensorLoad)[0] for x in body.value.args[1:]]
    starts, is_inside = _unclamped([x.indices[0].base for x in loads], loops)
    slopes = [sym.detect_linear_equation(x, [each.loop_var for each in loops]) for x in starts]
    if not all(slopes) or not all(constant(each.extent) for each in loops):
        return loop
    # The sum does not move the totals, a row the right operand, nor a vector the left.
    axes = [_axis(loops, slopes, still) for still in (0, 2, 1)]
    (steps, rows, vectors), strides = zip(*axes, strict=True)
    down = -(-rows // SIDE)
    is_whole = steps * rows * vectors == math.prod(constant(x.extent) or 0 for x in loops)
    if not is_whole or down > 2 or rows % down or vectors > 2:
        return loop
    origin = {each.loop_var: each.min for each in loops}
    totals, left, right = (
        _Matrix(
            tirx.BufferLoad(load.source, [substitute(start, origin)]),
            tuple((x[n] * load.source.dtype.itemsize).astype("int64") for x in strides),
        )
        for n, (load, start) in enumerate(zip(loads, starts, strict=True))
    )
    if constant(left.strides[0]) != _WORD_BYTES:
        return loop
    depth = max(size for size in divisors(steps) if size <= SIDE)
    row = next(x for x in TILE_INSTRUCTIONS if x.mnemonic == loop.annotations[ON_TILES])
    tiles = _Tiles(row, down, vectors, rows // down, depth)

    def call(name: str, *arguments: Any) -> tirx.Stmt:
        return tirx.Evaluate(tirx.call_extern("int32", f"{tiles.name}.{name}", *arguments))

    turn, whole = ir.Var("turn", "int64"), (totals.address(), *totals.strides[1:])
    lefts = left.address(turn * depth), *left.strides[1:]
    rights = right.address(turn * depth), right.strides[0], right.strides[2]
    first, turns = (tirx.const(n, "int64") for n in (0, steps // depth))
    summing = tirx.For(turn, first, turns, tirx.ForKind.SERIAL, call("step", *lefts, *rights))
    native = tirx.stmt_seq(call("start", *whole), summing, call("finish", *whole))
    is_granted = tirx.call_extern("int32", "dotprod.refusal") == 0
    either = tirx.IfThenElse(tirx.all(*is_inside, is_granted), native, loop)
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(tiles.definitions), either)


def _unclamped(indices: list[Any], loops: Sequence[tirx.For]) -> tuple[list[Any], list[Any]]:
    """Without the limits that keep a ragged tile in its operand, and when those do not bind."""
    last, conditions = {x.loop_var: x.min + x.extent - 1 for x in loops}, []

    def unclamp(clamp: tirx.Min) -> Any:
        slopes = list(map(constant, sym.detect_linear_equation(clamp.a, list(last))))[:-1]
        is_rising = any(slopes) and all(slope is not None and slope >= 0 for slope in slopes)
        if not is_rising or not last.keys().isdisjoint(find(clamp.b, ir.Var)):
            return clamp
        conditions.append(substitute(clamp.a, last) <= clamp.b)
        return clamp.a

    return [tvm_ffi.structural_map(x, (tirx.Min, unclamp)) for x in indices], conditions


def _axis(loops: Sequence[tirx.For], slopes: Sequence[Any], still: int) -> tuple[int, list[Any]]:
    """The loops that leave one operand still, as far as they are one: its extent and strides."""
    own = [n for n in range(len(loops)) if constant(slopes[still][n]) == 0]
    strides = [each[own[-1]] if own else tirx.const(0, "int64") for each in slopes]
    extent, analyzer = 1, sym.Analyzer()
    for n in reversed(own):
        pairs = zip(slopes, strides, strict=True)
        if all(analyzer.can_prove_equal(each[n], stride * extent) for each, stride in pairs):
            extent *= constant(loops[n].extent) or 0
    return extent, strides
