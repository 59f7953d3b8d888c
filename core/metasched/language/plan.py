"""The plan for a block: how rules that know nothing of each other share one loop nest."""

import enum
import math
from collections import defaultdict
from dataclasses import dataclass, field

from metasched.language.recorder import Block, Loop


class Role(enum.Enum):
    """What a loop of a tiled block is for."""

    PARALLEL = enum.auto()
    """Outermost and independent: threads on a processor, thread blocks on a GPU."""
    VIRTUAL_THREAD = enum.auto()
    THREAD = enum.auto()
    PANEL = enum.auto()
    """Operands may be staged under these loops, for the loops inside to reuse."""
    OUTPUT = enum.auto()
    """Each iteration finishes a tile of the result. Accumulators and epilogues go here."""
    REDUCTION = enum.auto()
    ROW = enum.auto()
    """Runs over the rows of the register tile."""
    LANE = enum.auto()
    """Runs along the vectors of the register tile."""


@dataclass
class Plan:
    """How a block is to be tiled, for the other rules to read.

    `Schedule.claim` makes it in the plan phase. Its owner adds the roles in the tile phase.
    """

    owner: str
    tiles: list[tuple[int, ...]] = field(default_factory=list)
    """For each axis, its extent at each level, outermost first. The product may overshoot."""
    order: tuple[int, ...] = ()
    """The order of the axes within a level, outermost first."""
    vector_axis: int | None = None
    has_accumulator: bool = False
    """Whether the block now writes to a private buffer under its OUTPUT loop."""
    intrinsic: str | None = None
    """The intrinsic that will replace the lanes. It reads memory, so nothing may be inlined."""
    staged: list[Block] = field(default_factory=list)
    """Copies of operands that a rule has made and placed. Other rules leave them where they are."""
    roles: defaultdict[Role, list[Loop]] = field(default_factory=lambda: defaultdict(list))
    """The loops in each role, outermost first."""
    open_levels: dict[int, int] = field(default_factory=dict)
    """For each open axis, which of its `tiles` is only typical: that loop runs to the end."""
    steps: int | None = None
    """How many steps of the reduction to unroll by default, where its owner knows best."""
    intrinsic_threads: int | None = None
    """On a GPU, how many threads carry out `intrinsic`, along `threadIdx.x`. By default a warp."""

    def multiple(self, axis: int) -> int:
        """What the axis's extent must be a multiple of, for its tiles to need no predicate."""
        tiles = enumerate(self.tiles[axis])
        return math.prod(size for level, size in tiles if level != self.open_levels.get(axis))

    def padded_extent(self, axis: int) -> int:
        """The product of the axis's tile sizes, which may exceed its real extent."""
        return math.prod(self.tiles[axis])

    def innermost(self, role: Role) -> Loop | None:
        """The innermost loop that has this role, if there is one."""
        return self.roles[role][-1] if self.roles[role] else None
