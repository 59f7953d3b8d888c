"""Rewriting a contraction, and the elementwise blocks after it, as the blocks of a matmul.

    left[b, i, k] = x[...] or 0 past the end     right[b, k, j] = f[...] or 0
    product[b, i, j] += left[b, i, k] * right[b, k, j]
    y[...] = epilogue(product[b, i, j], ...), unless that is past the end

Staging computes `left` and `right` as it fetches them, so a convolution's matrix is never stored.
A block that TMA can carry out gets its box as annotations. For the last one to be such a copy, the
epilogue is a block before it.

WMMA's operands have one type. For uint8 by int8 the depth is run through twice, since -floor(u / 2)
and -ceil(u / 2) both fit in an int8, and the sum is negated.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Axis, Block, Choice, Reject, Rewriter, Schedule, substitute

from .gemm import BATCH, COLUMNS, DEPTH, ROWS, Gemm
from .intrinsics import oriented
from .windows import strip

BOX, STEPS = "cuda.box", "cuda.box_steps"
STAGED = "tensorcore.staged"
"""Marks the block whose results leave through shared memory."""
Marks = dict[str, int | list[int]]


def rewrite(gemm: Gemm) -> None:
    sch = gemm.sch
    blocks = _Blocks(gemm, _epilogue(sch, gemm.block))
    for block in sch.rewrite(blocks.func()):
        for key, value in blocks.marks.get(str(block.node.name_hint), {}).items():
            sch.annotate(block, key, value)


def _marks(box: Sequence[int], steps: Sequence[int]) -> Marks:
    return {BOX: list(box), STEPS: list(steps)}


def _epilogue(sch: Schedule, block: Block) -> Block:
    """One block for all that is done to each sum alone. What follows gets a kernel of its own."""
    result = sch.cache_write(block, 0, "global")
    count = math.prod(map(sch.extent, sch.loops(result)))
    with contextlib.suppress(Reject):
        while not sch.is_output(result) and len(after := sch.consumers(result)) == 1:
            if not (info := sch.info(after[0])) or info.iterations != count:
                break
            sch.reverse_compute_inline(after[0])
    if not sch.axis_loops(result):
        raise Reject("the epilogue has results for only some of the sums")
    return result


class _Blocks:
    def __init__(self, gemm: Gemm, epilogue: Block) -> None:
        self.marks: dict[str, Marks] = {}
        """The annotations for the new blocks, by their names."""
        self._gemm, self._epilogue = gemm, epilogue.node
        self._rewriter = Rewriter(gemm.sch.func, epilogue.node)
        self._sums = gemm.block.node.body.buffer
        self._name = str(gemm.product.info.node.name_hint)
        self._total = gemm.instruction.total
        self._has_laps = tuple(x.dtype for x in gemm.operands) != gemm.instruction.operands

    def func(self) -> tirx.PrimFunc:
        (left, right), total = self._gemm.layouts, self._total
        a, b = self._operand(0), self._operand(1)
        axes = self._axes([BATCH, ROWS, COLUMNS, DEPTH])
        axes[DEPTH] = replace(axes[DEPTH], is_reduction=True)
        n, i, j, k = (axis.var for axis in axes)
        c = self._matrix("tiles", [BATCH, ROWS, COLUMNS], total)
        x, y = a[(n, *oriented(left, i, k))], b[(n, *oriented(right, k, j))]
        zero, term = tirx.const(0, total), x.astype(total) * y.astype(total)
        update, init = (tirx.BufferStore(c, v, [n, i, j]) for v in (c[n, i, j] + term, zero))
        self._rewriter.block(self._name, axes, update, init)
        self._finish(c)
        return self._rewriter.finish()

    def _operand(self, side: int) -> ir.Var:
        gemm, dtype = self._gemm, self._gemm.instruction.operands[side]
        name, groups = ("left", "right")[side], (BATCH, *gemm.sides(side))
        axes = self._axes(groups)
        position, window = tuple(axis.var for axis in axes), gemm.windows[side]
        values = self._values(at := dict(zip(groups, position, strict=True)))
        value = substitute(window.element if window else gemm.operands[side].value, values)
        if gemm.operands[side].dtype != dtype:
            lap = values[gemm.groups[DEPTH].axes[0].var].astype(self._total)
            value = (0 - ((value.astype(self._total) + lap) >> 1)).astype(dtype)
        if tests := [window.is_inside(values)] if window else self._tests(at):
            value = tirx.if_then_else(tirx.all(*tests), value, tirx.const(0, dtype))
        matrix = self._matrix(name, groups, dtype)
        marks = _marks(window.box, window.steps) if window else {}
        self._block(name, axes, tirx.BufferStore(matrix, value, position), marks)
        if window or not gemm.instruction.reads_shared or not gemm.is_constant(side):
            return matrix
        # That matrix is made ahead of time, and any tile is a box of it.
        rows, columns = (gemm.groups[group].tile for group in groups[1:])
        tile = self._matrix(name := f"{name}_tile", groups, dtype)
        marks = _marks((1, rows, strip(columns, matrix.dtype.bits // 8)), (1, 1, 1))
        self._block(name, axes, tirx.BufferStore(tile, matrix[position], position), marks)
        return tile

    def _finish(self, c: ir.Var) -> None:
        gemm, groups, index = self._gemm, (BATCH, ROWS, COLUMNS), self._rewriter.index
        variables = (axis.var for axis in self._epilogue.iter_vars)
        own = dict(zip(variables, gemm.product.info.write.indices, strict=True))
        store, axes = substitute(self._epilogue.body, own), self._axes(groups)
        position = tuple(axis.var for axis in axes)
        values = self._values(at := dict(zip(groups, position, strict=True)))
        total = 0 - c[position] if self._has_laps else c[position]
        summed = (ir.TensorLoad, lambda x: total if x.source.same_as(self._sums) else x)
        value, tests = tvm_ffi.structural_map(store.value, summed), self._tests(at)
        marks: Marks = {}

        window = gemm.window(store.buffer[tuple(store.indices)], groups[1:], groups[1:])
        if window and gemm.sch.sample("staged_store", Choice([True, False], [7, 1])):
            # Padding reads the epilogue's other operands at their ends, which takes no branch.
            cut = (axis for group in groups for axis in gemm.groups[group].overhanging)
            ends = {x.var: tirx.min(values[x.var], index(x.extent) - 1) for x in cut}
            finished = self._matrix("finished", groups, str(store.buffer.dtype))
            copy = tirx.BufferStore(finished, substitute(value, values | ends), position)
            self._block("finished", axes, copy, {STAGED: 1})
            value, tests = finished[position], [window.is_inside(values)]
            marks = _marks(window.box, window.steps)
        result = substitute(tirx.BufferStore(store.buffer, value, store.indices), values)
        guarded = tirx.IfThenElse(tirx.all(*tests), result, None) if tests else result
        self._block("result", axes, guarded, marks)

    def _block(self, name: str, axes: Sequence[Axis], body: Any, marks: Marks) -> None:
        name = self._rewriter.unused_name(f"{self._name}_{name}")
        self._rewriter.block(name, axes, body)
        self.marks[name] = marks

    def _matrix(self, name: str, groups: Sequence[int], dtype: str) -> ir.Var:
        shape = [self._gemm.groups[group].padded for group in groups]
        return self._rewriter.buffer(f"{self._name}_{name}", shape, dtype)

    def _axes(self, groups: Sequence[int]) -> list[Axis]:
        return [self._rewriter.axis("bijk"[n], self._gemm.groups[n].padded) for n in groups]

    def _values(self, at: dict[int, Any]) -> dict[ir.Var, Any]:
        """The original axes' values, given a position in each of some groups."""
        index = self._rewriter.index
        values = {axis.var: index(0) for axis in self._gemm.product.info.axes}
        for group, position in at.items():
            values |= self._gemm.groups[group].values(position, index)
        return values

    def _tests(self, at: dict[int, Any]) -> list[Any]:
        groups, index = self._gemm.groups, self._rewriter.index
        return [test for n, position in at.items() for test in groups[n].tests(position, index)]
