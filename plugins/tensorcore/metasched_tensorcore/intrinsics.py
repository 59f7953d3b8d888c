"""What every matrix instruction has: the loops that its calls replace, under stable names."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tvm import ir, s_tir, tirx

from metasched.rules import Intrinsics

from .lanes import Lanes

SHARED = "shared.dyn"
LAYOUTS = ("row_major", "col_major")

Intrinsic = tuple[tirx.PrimFunc, tirx.PrimFunc]


def oriented(layout: str, row: Any, column: Any) -> tuple[Any, Any]:
    """The indices of an element of a matrix that is stored in `layout`."""
    return (row, column) if layout == "row_major" else (column, row)


class Tile(NamedTuple):
    dtype: str
    scope: str
    shape: tuple[int, int]


@dataclass(frozen=True)
class Instruction(ABC):
    """Adds the product of m x k and k x n tiles of its `operands` to one of `total`."""

    operands: tuple[str, str]
    total: str
    shape: tuple[int, int, int]
    """m, n and k."""
    lanes: Lanes
    capabilities: range
    """The compute capabilities that have it, if they multiply its operands' types at all."""

    family: ClassVar[str]
    scopes: ClassVar[tuple[str, str, str]]
    """Of the left, the right and the accumulator's tiles."""
    is_opaque: ClassVar[bool] = False
    """Whether it hides which lane touches which element."""

    @property
    def prefix(self) -> str:
        """Of its intrinsics' names, which stored traces hold."""
        return f"tensorcore.{self.family}_"

    @property
    def transposes(self) -> bool:
        """Whether it can take a tile whose contiguous axis is not the depth."""
        return self.is_opaque or np.dtype(self.operands[0]).itemsize == 2

    @property
    def reads_shared(self) -> bool:
        """Whether it takes its operands where they are staged, and not from fragments."""
        return self.scopes[0] == SHARED

    @property
    def fill(self) -> str:
        return f"{self.prefix}fill_{self.total}"

    @property
    def store(self) -> str:
        """Only opaque fragments have this one."""
        return f"{self.prefix}store_{self.total}"

    def load(self, side: int, layout: str) -> str:
        return f"{self.prefix}load_{'ab'[side]}_{self.operands[side]}_{layout}"

    def multiply(self, left: str, right: str) -> str:
        return f"{self.prefix}multiply_{'_'.join(dict.fromkeys(self.operands))}_{left}_{right}"

    def operand(self, side: int, layout: str) -> Tile:
        m, n, k = self.shape
        shape = oriented(layout, *((k, n) if side else (m, k)))
        return Tile(self.operands[side], self.scopes[side], shape)

    @property
    def accumulator(self) -> Tile:
        return Tile(self.total, self.scopes[2], self.shape[:2])

    def intrinsics(self) -> Intrinsics:
        """By name. The layouts that it cannot take are left out."""
        sides = [LAYOUTS, LAYOUTS] if self.transposes else [LAYOUTS[:1], LAYOUTS[1:]]
        found: dict[str, Callable[[], Intrinsic]] = {self.fill: self._fill}
        for orders in itertools.product(*sides):
            found[self.multiply(*orders)] = partial(self._multiply, *orders)
            for side, layout in enumerate(() if self.reads_shared else orders):
                found[self.load(side, layout)] = partial(self._load, side, layout)
        return found

    def call_fill(self, c: Any) -> tirx.Stmt:
        return self.lanes.zeroed(c)

    def call_load(self, side: int, layout: str, memory: Any, tile: Any) -> tirx.Stmt:
        raise NotImplementedError

    @abstractmethod
    def call_multiply(self, left: str, right: str, a: Any, b: Any, c: Any) -> tirx.Stmt: ...

    def _fill(self) -> Intrinsic:
        zero = tirx.const(0, self.total)
        return _intrinsic([self.accumulator], lambda c, i, j: zero, self.call_fill)

    def _load(self, side: int, layout: str) -> Intrinsic:
        tile = self.operand(side, layout)
        return copy(tile._replace(scope=SHARED), tile, partial(self.call_load, side, layout))

    def _multiply(self, left: str, right: str) -> Intrinsic:
        def step(a: Any, b: Any, c: Any, i: Any, j: Any, k: Any) -> Any:
            x, y = a[oriented(left, i, k)], b[oriented(right, k, j)]
            return c[i, j] + x.astype(self.total) * y.astype(self.total)

        tiles = [self.operand(0, left), self.operand(1, right), self.accumulator]
        return _intrinsic(tiles, step, partial(self.call_multiply, left, right), self.shape[2])


def copy(source: Tile, target: Tile, call: Callable[..., tirx.Stmt]) -> Intrinsic:
    return _intrinsic([source, target], lambda tile, _, i, j: tile[i, j], call)


def _intrinsic(
    tiles: Sequence[Tile], value: Callable[..., Any], call: Callable[..., tirx.Stmt], depth: int = 0
) -> Intrinsic:
    """The last of the `tiles` is written. With a `depth`, it is a sum over a third axis."""
    axes = [(extent, tirx.IterVar.DataPar) for extent in tiles[-1].shape]
    axes += [(depth, tirx.IterVar.CommReduce)] * bool(depth)

    def function(body: Callable[..., tirx.Stmt], *, strided: bool) -> tirx.PrimFunc:
        buffers = [_buffer(tile, strided=strided) for tile in tiles]
        *inputs, output = (tirx.BufferRegion(b, [ir.Range(0, n) for n in b.shape]) for b in buffers)
        root = s_tir.SBlock([], [output] * bool(depth) + inputs, [output], "root", body(*buffers))
        return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root))

    def loops(*buffers: Any) -> tirx.Stmt:
        iter_vars = [tirx.IterVar(ir.Range(0, n), ir.Var("v", "int32"), kind) for n, kind in axes]
        index = [axis.var for axis in iter_vars]
        update = tirx.BufferStore(buffers[-1], value(*buffers, *index), index[:2])
        bare = s_tir.SBlock(iter_vars, [], [], "tile", update)
        regions = s_tir.analysis.get_sblock_read_write_region(bare, {b: b for b in buffers})
        counters = [ir.Var("i", "int32") for _ in axes]
        nest = s_tir.SBlockRealize(
            counters, True, s_tir.SBlock(iter_vars, *regions, "tile", update)
        )
        for axis in (1, 0, 2)[: len(axes)]:  # Tiling leaves the depth outermost.
            nest = tirx.For(counters[axis], 0, axes[axis][0], tirx.ForKind.SERIAL, nest)
        return nest

    return function(loops, strided=False), function(call, strided=True)


def _buffer(tile: Tile, *, strided: bool) -> ir.Var:
    dtype, scope, shape = tile
    strides = [ir.Var("stride", "int32") for _ in range(2)] if strided else None
    return tirx.decl_buffer(
        shape, dtype, "tile", strides=strides, scope=scope, offset_factor=16, layout=None
    )
