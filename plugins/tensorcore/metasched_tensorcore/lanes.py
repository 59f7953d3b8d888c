"""Which of an instruction's threads holds which elements of a tile in registers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from metasched.rules import Block, Loop, Schedule

FRAGMENT = "warp.fragment"
"""The back end's scope for such tiles. A thread's elements of a row lie side by side."""
HALVES = (0, 1)


@dataclass(frozen=True)
class Lanes:
    """A warp has two halves of `rows` rows each. A row is cut into pieces of two elements, or of
    four bytes if that is more. Lane `pieces * g + t` holds row `g` of each half, and of every
    `pieces` pieces there the one numbered `t`.
    """

    warps: int
    rows: int = 8
    pieces: int = 4

    @property
    def threads(self) -> int:
        return self.warps * self.rows * self.pieces

    def on_each(self, statement: Callable[[Any], tirx.Stmt]) -> tirx.Stmt:
        """A loop that gives `statement` the number of each thread."""
        thread = ir.Var("thread", "int32")
        axis = tirx.IterVar(None, ir.Var("x", "int32"), tirx.IterVar.ThreadIndex, "threadIdx.x")
        kind = tirx.ForKind.THREAD_BINDING
        return tirx.For(thread, 0, self.threads, kind, statement(thread), axis)

    def pointer(self, tile: Any, thread: Any, half: int, piece: int) -> Any:
        return tirx.address_of(tile[self._start(tile, thread, half, piece)])

    def zeroed(self, sums: Any) -> tirx.Stmt:
        piece, zero = ir.Var("piece", "int32"), tirx.const(0, sums.dtype)

        def own(thread: Any) -> tirx.Stmt:
            starts = (self._start(sums, thread, half, piece) for half in HALVES)
            stores = (tirx.BufferStore(sums, zero, [i, j + n]) for i, j in starts for n in HALVES)
            count = sums.shape[1] // (2 * self.pieces)
            return tirx.For(piece, 0, count, tirx.ForKind.SERIAL, tirx.stmt_seq(*stores))

        return self.on_each(own)

    def deal(self, sch: Schedule, block: Block) -> Loop:
        """Have each thread run the pairs of `block`'s last two loops that it holds."""
        rows, columns = sch.loops(block)[-2:]
        _, warp, half, row = sch.split(rows, [None, self.warps, len(HALVES), self.rows])
        across, piece, _ = sch.split(columns, [None, self.pieces, 2])
        sch.reorder(across, half, warp, row, piece)
        sch.bind(thread := sch.fuse(warp, row, piece), "threadIdx.x")
        return thread

    def _start(self, tile: Any, thread: Any, half: int, piece: Any) -> tuple[Any, Any]:
        """Where one of the thread's pieces begins."""
        warp, lane = thread // (size := self.rows * self.pieces), thread % size
        row = (warp * len(HALVES) + half) * self.rows + lane // self.pieces
        return row, (piece * self.pieces + lane % self.pieces) * max(2, 32 // tile.dtype.bits)
