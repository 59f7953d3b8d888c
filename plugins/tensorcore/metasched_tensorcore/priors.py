"""What the rule asks of a family's priors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from metasched.rules import Block, Contraction, GpuTarget, Plan, Schedule

from .intrinsics import Instruction

Pair = tuple[int, ...]


class Tiles(NamedTuple):
    instruction: Instruction
    warp: Pair
    """The instructions' tiles that one warp or warpgroup has, down and across."""
    warps: Pair
    steps: int
    """The instructions along the depth of one stage."""


class Pipeline(NamedTuple):
    row_padding: int | None
    """In bytes. None for tiles that are swizzled."""
    is_async: bool
    depth: int
    """How many stages are in shared memory at once."""


class Priors(ABC):
    def __init__(self, sch: Schedule, block: Block, rows: Sequence[Instruction]) -> None:
        """`rows` are the instructions to choose among."""
        product = Contraction.of(sch.info(block))
        assert product and isinstance(sch.target, GpuTarget)
        self.sch, self.block, self.rows = sch, block, rows
        self.target, self.sizes = sch.target, product.sizes

    @abstractmethod
    def draw(self) -> Tiles: ...

    @abstractmethod
    def draw_pipeline(self, plan: Plan) -> Pipeline: ...
