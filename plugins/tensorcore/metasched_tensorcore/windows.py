"""Recognising a tile as a box of a tensor, with zeros outside the tensor. TMA can copy those."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from metasched.backends import barrier
from metasched.rules import constant, evaluate, find, is_call, substitute

from .groups import Group, Index

_ALIGNMENT = 16  # In bytes, of each row's start.
_STRIPS = (32, 64, 128)  # The bytes in a swizzled row.
MAX_RANK, MAX_BOX, _MAX_STEP = 5, 256, 8


@dataclass(frozen=True)
class Window:
    element: ir.TensorLoad
    box: tuple[int, ...]
    """For each of the tensor's dimensions. The last is as wide as one strip of the tile."""
    steps: tuple[int, ...]

    @classmethod
    def of(
        cls, value: Any, rows: Group, columns: Group, exact: Sequence[Group], index: Index
    ) -> "Window | None":
        """For a tile of `value`. An `exact` group's padding must be outside the tensor."""
        tests, zero = list[Any](), tirx.const(0, value.ty.dtype)
        while is_call(value, "if_then_else") and tvm_ffi.structural_equal(value.args[2], zero):
            tests, value = [*tests, value.args[0]], value.args[1]
        if not isinstance(value, ir.TensorLoad) or find(value.indices, ir.TensorLoad):
            return None
        tests += [axis.var < index(axis.extent) for group in exact for axis in group.overhanging]
        itemsize, across = value.source.dtype.bits // 8, _moving(columns)
        if not (rows.is_boxed and columns.is_boxed and len(across) == 1 and itemsize in (1, 2, 4)):
            return None
        width = strip(columns.tile, itemsize)
        if width * itemsize not in _STRIPS or not _holds_inside(value, tests):
            return None
        return _window(value, _moving(rows) | dict.fromkeys(across, width), _ALIGNMENT // itemsize)

    def is_inside(self, values: Mapping[ir.Var, Any]) -> Any:
        """Hidden from TVM, which might simplify the indices that it guards."""
        return barrier(tirx.all(*substitute(_bounds(self.element), values)))


def strip(columns: int, itemsize: int) -> int:
    """The columns in each strip of a swizzled tile."""
    return math.gcd(columns * itemsize, _STRIPS[-1]) // itemsize


def _moving(group: Group) -> dict[ir.Var, int]:
    return {axis.var: n for axis, n in zip(group.axes, group.box, strict=True) if n > 1}


def _bounds(element: ir.TensorLoad) -> list[Any]:
    pairs = zip(element.indices, element.source.shape, strict=True)
    return [test for at, size in pairs for test in (at >= 0, at < size)]


def _holds_inside(element: ir.TensorLoad, tests: Sequence[Any]) -> bool:
    analyzer = sym.Analyzer()
    with contextlib.ExitStack() as known:
        for bound in _bounds(element):
            known.enter_context(analyzer.constraint_scope(analyzer.simplify(bound)))
        return all(map(analyzer.can_prove, tests))


def _window(element: ir.TensorLoad, tile: dict[ir.Var, int], alignment: int) -> Window | None:
    """Each axis of the `tile` must take even steps along a dimension of its own, in order."""
    analyzer, shape = sym.Analyzer(), element.source.shape
    corner = {var: ir.Var("corner", var.ty) * n for var, n in tile.items()}
    offsets = {var: ir.Var("offset", var.ty) for var in tile}
    for var, offset in offsets.items():
        analyzer.bind(offset, ir.Range(*(tirx.IntImm(var.ty, n) for n in (0, tile[var]))))
    anywhere = {var: corner[var] + offsets[var] for var in tile}
    box, steps, order = [], [], list[ir.Var]()
    for at in element.indices:
        moves = {var: evaluate(at, {var: 1}) - evaluate(at, {}) for var in tile}
        var = max(moves, key=moves.__getitem__)
        step = int(moves[var])
        moved = substitute(at, anywhere) - substitute(at, corner)
        if not analyzer.can_prove_equal(moved, offsets[var] * step):
            return None
        order += [var] * bool(step)
        box.append(tile[var] if step else 1)
        steps.append(step or 1)
    starts = shape[-1], substitute(element.indices[-1], corner)
    rank = sum(constant(size) != 1 or n > 1 for size, n in zip(shape, box, strict=True))
    is_legal = (
        list(map(id, order)) == list(map(id, tile))
        and (box[-1] > 1 and steps[-1] == 1 and rank <= MAX_RANK)
        and all(0 < s <= _MAX_STEP and n * s <= MAX_BOX for n, s in zip(box, steps, strict=True))
        and all(analyzer.can_prove(start % alignment == 0) for start in starts)
    )
    return Window(element, tuple(box), tuple(steps)) if is_legal else None
