"""Several axes as one side of a matrix, such as a convolution's pixels."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir

from metasched.rules import Axis, OpenExtent, divisors, rounded_up

_LONGEST_VECTOR = 16

Index = Callable[[int], Any]
"""Gives a number, or an open extent, as an expression."""


@dataclass(frozen=True)
class Group:
    """Its positions run through the axes box by box. With a box of ones, that is row by row."""

    axes: tuple[Axis, ...]
    """Those that move. If none does, one that does not."""
    tile: int
    """How many positions a thread block has at once."""
    box: tuple[int, ...]

    @classmethod
    def flat(cls, axes: Sequence[Axis], tile: int) -> "Group":
        moving = tuple(axis for axis in axes if axis.extent > 1) or tuple(axes[-1:])
        if len(moving) < 2:
            return cls(moving, tile, (tile,) * len(moving))
        # The order is the same with any run that divides. TVM then sees that vectors are whole.
        run = 1 if moving[-1].is_open else math.gcd(moving[-1].extent, tile, _LONGEST_VECTOR)
        return cls(moving, tile, (*[1] * (len(moving) - 1), run))

    def in_boxes(self) -> "Group":
        """With the tile as the box that overhangs least, and of those the longest in memory."""
        boxes = itertools.product(divisors(self.tile), repeat=len(self.axes))
        options = (replace(self, box=box) for box in boxes if math.prod(box) == self.tile)
        return min(options, key=lambda group: int(group.padded))

    def along(self, axis: Axis) -> "Group":
        """With the whole tile on one of the axes."""
        box = (self.tile if other.var.same_as(axis.var) else 1 for other in self.axes)
        return replace(self, box=tuple(box))

    @property
    def is_boxed(self) -> bool:
        return math.prod(self.box) == self.tile

    @property
    def size(self) -> int:
        """Its positions, with those that overhang. This and `padded` may be an `OpenExtent`."""
        pairs = zip(self.axes, self.box, strict=True)
        return times([rounded_up(axis.extent, n) if n > 1 else axis.extent for axis, n in pairs])

    @property
    def padded(self) -> int:
        return self.size if self.is_boxed else rounded_up(self.size, self.tile)

    @property
    def overhanging(self) -> list[Axis]:
        """The axes that a tile may run past the end of."""
        if not self.is_boxed:
            return [self.axes[0]] if _is_cut(self.size, self.tile) else []
        return [
            axis for axis, n in zip(self.axes, self.box, strict=True) if _is_cut(axis.extent, n)
        ]

    def values(self, position: Any, index: Index) -> dict[ir.Var, Any]:
        """Those of the axes at `position`."""
        if len(self.axes) == 1:
            return {self.axes[0].var: position}
        volume, pairs = math.prod(self.box), list(zip(self.axes, self.box, strict=True))
        counts = [(index(axis.extent) + (n - 1)) // n for axis, n in pairs]
        corners, offsets = _digits(position // volume, counts), _digits(position % volume, self.box)
        return {
            axis.var: corner * n + offset if n > 1 else corner
            for (axis, n), corner, offset in zip(pairs, corners, offsets, strict=True)
        }

    def tests(self, position: Any, index: Index) -> list[Any]:
        """They all hold unless `position` is padding."""
        if not self.is_boxed:
            return [position < index(self.size) for _ in self.overhanging]
        values = self.values(position, index)
        return [values[axis.var] < index(axis.extent) for axis in self.overhanging]


def times(extents: Sequence[int]) -> int:
    """Their product, which is open if one of them is."""
    opened = [extent for extent in extents if isinstance(extent, OpenExtent)]
    fixed = math.prod(extent for extent in extents if not isinstance(extent, OpenExtent))
    if not opened:
        return fixed
    expr = math.prod(extent.expr for extent in opened) * fixed
    return OpenExtent(expr, math.prod(extent.typical for extent in opened) * fixed)


def _is_cut(extent: int, tile: int) -> bool:
    return tile > 1 and (isinstance(extent, OpenExtent) or extent % tile > 0)


def _digits(number: Any, bases: Sequence[Any]) -> list[Any]:
    """The most significant first, which has no limit."""
    shifted = [number // math.prod(bases[n + 1 :]) for n in range(len(bases))]
    return [digit % bases[n] if n else digit for n, digit in enumerate(shifted)]
