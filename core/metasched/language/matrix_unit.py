"""How one rule offers a GPU's matrix instructions to another, which lays out a kernel itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tvm import ir, tirx


class Factor(NamedTuple):
    """An operand of a `MatrixUnit`: a matrix in the scope `shared.dyn`, or a thread's share."""

    buffer: ir.Var
    has_depth_first: bool = False
    """Whether the sum runs along its first dimension, which it can only in shared memory."""


@dataclass(frozen=True)
class MatrixUnit(ABC):
    """Multiplies matrices of 16-bit floats, whose sides are multiples of `SIDE`, into float32.

    A matrix in registers is dealt to a block's warps in turn, `SIDE` rows to each. Lane `4 * g + t`
    holds the rows `g` and `g + 8` of those, and of every 8 columns `2 * t` and the next. Each
    thread keeps its elements in order, as a small `local` matrix.
    """

    SIDE: ClassVar[int] = 16

    name: str
    warps: int
    """How many carry out one instruction. A block has a multiple of them."""
    rate: int
    """Roughly, the products that a multiprocessor sums in a cycle."""

    @abstractmethod
    def filled(self, nest: tirx.For, box: tuple[int, ...] | None) -> tirx.Stmt:
        """`nest`, which fills a factor in shared memory, as this unit needs it.

        With a `box`, `nest` has a plain loop for each of the factor's dimensions, and copies a box
        of a tensor that has those extents.
        """

    @abstractmethod
    def takes_box(self, tensor: ir.Var, box: tuple[int, ...]) -> bool:
        """Whether a loop that is fetched ahead may give `filled` this box."""

    @abstractmethod
    def product(
        self, thread: Any, sums: ir.Var, left: Factor, right: Factor, *, adds: bool, waits: bool
    ) -> tirx.Stmt:
        """Set the `sums`, or with `adds` add to them. `thread` is the number within the block.

        Without `waits`, they may be unfinished until the loop that fetches ahead has ended.
        """
