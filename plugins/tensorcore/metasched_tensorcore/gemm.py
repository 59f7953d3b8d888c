"""Any contraction as a batched matmul of whole tiles.

    y[n, h, w, o] += x[n, h + r, w + s, c] * f[r, s, c, o]

has the rows (n, h, w), the columns (o) and the depth (r, s, c).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm import ir

from metasched.rules import (
    Axis,
    Block,
    Contraction,
    OpenExtent,
    Operand,
    Rewriter,
    Schedule,
    is_call,
    substitute,
)

from .groups import Group
from .intrinsics import LAYOUTS, Instruction, oriented
from .windows import Window

BATCH, ROWS, COLUMNS, DEPTH = range(4)
WITHOUT_TMA = 1.6
"""About how much longer a kernel takes if its threads fetch the operands."""


@dataclass(frozen=True, eq=False)
class Gemm:
    sch: Schedule
    block: Block
    product: Contraction
    instruction: Instruction
    groups: tuple[Group, ...]
    """The batch, the rows, the columns and the depth."""

    @classmethod
    def of(
        cls, sch: Schedule, block: Block, instruction: Instruction, tile: Sequence[int]
    ) -> "Gemm":
        """For a thread block's rows, columns and depth. In boxes, if that pays for TMA."""
        product = Contraction.of(sch.info(block))
        assert product
        axes = [[product.info.axes[axis] for axis in group] for group in product.groups]
        if (product.left.dtype, product.right.dtype) != instruction.operands:
            axes[DEPTH].insert(0, Axis(ir.Var("lap", axes[DEPTH][0].var.ty), 2, True))
        flat = cls(sch, block, product, instruction, tuple(map(Group.flat, axes, (1, *tile))))
        if not instruction.reads_shared or all(group.is_boxed for group in flat.groups):
            return flat
        boxed = flat._in_boxes()
        return boxed if boxed.is_fed_by_tma and boxed.work <= WITHOUT_TMA * flat.work else flat

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.product.left, self.product.right

    @property
    def counts(self) -> list[int]:
        """The tiles along each group, typically."""
        return [math.ceil(group.padded / group.tile) for group in self.groups]

    @property
    def open_levels(self) -> dict[int, int]:
        """As a plan has them: the outermost loop of an open axis runs to its end."""
        return {n: 0 for n, group in enumerate(self.groups) if isinstance(group.size, OpenExtent)}

    @property
    def work(self) -> int:
        return math.prod(int(group.padded) for group in self.groups)

    @cached_property
    def layouts(self) -> tuple[str, str]:
        """If it can, each operand keeps its order in memory, so that it is fetched in vectors."""
        if not self.instruction.transposes:
            return LAYOUTS
        left = self.product.left.is_contiguous_along(self.product.rows)
        right = self.product.right.is_contiguous_along(self.product.depth)
        return "col_major" if left else "row_major", "col_major" if right else "row_major"

    def sides(self, side: int) -> tuple[int, int]:
        """The groups along the rows and the columns of an operand, as it is staged."""
        return oriented(self.layouts[side], *((DEPTH, COLUMNS) if side else (ROWS, DEPTH)))

    def is_constant(self, side: int) -> bool:
        return all(self.sch.is_constant(read.buffer) for read in self.operands[side].reads)

    @cached_property
    def windows(self) -> list[Window | None]:
        """For each operand, if TMA is to fetch it from where it lies."""
        return [
            self.window(self._unpadded(operand.value), self.sides(side), [DEPTH])
            for side, operand in enumerate(self.operands)
        ]

    @property
    def is_fed_by_tma(self) -> bool:
        """A constant that is no window is packed into one."""
        return all(window or self.is_constant(side) for side, window in enumerate(self.windows))

    def window(self, value: Any, sides: Sequence[int], exact: Sequence[int]) -> Window | None:
        if not self.instruction.reads_shared:
            return None
        rows, columns = (self.groups[side] for side in sides)
        index = Rewriter(self.sch.func, self.block.node).index
        return Window.of(value, rows, columns, [self.groups[n] for n in exact], index)

    def _unpadded(self, value: Any) -> Any:
        """With the definition of a padded tensor in place of a load from it."""
        for info in filter(None, map(self.sch.info, self.sch.producers(self.block))):
            is_source = isinstance(value, ir.TensorLoad) and value.source.same_as(info.write.buffer)
            is_plain = all(isinstance(at, ir.Var) for at in info.write.indices)
            padded = info.node.body.value
            if is_source and is_plain and not info.is_reduction and is_call(padded, "if_then_else"):
                return substitute(padded, dict(zip(info.write.indices, value.indices, strict=True)))
        return value

    def _in_boxes(self) -> "Gemm":
        """A tile's rows may be any box. Its columns must be a run in memory."""
        axes, (batch, rows, *others) = self.product.info.axes, self.groups
        runs = {
            x.var for n, x in enumerate(axes) for y in self.operands if y.is_contiguous_along((n,))
        }
        others = [x.along(max(reversed(x.axes), key=lambda axis: axis.var in runs)) for x in others]
        return replace(self, groups=(batch, rows.in_boxes(), *others))
