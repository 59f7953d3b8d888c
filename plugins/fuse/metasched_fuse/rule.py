"""Planning a group of blocks as one loop nest."""

import dataclasses
import math

from tvm import tirx

from metasched import Workload
from metasched.rules import (
    Block,
    Choice,
    CpuTarget,
    OpenExtent,
    Reject,
    Rewriter,
    Rule,
    Schedule,
    Space,
)

from . import groups
from .groups import Group
from .programs import programs
from .sizes import Sizes, tilings
from .splicing import splice
from .stages import Stage
from .streaming import streamed

_MAX_WASTE = 2.5
_LONG = 64
_ONLINE_ERROR = 5e-7


class FuseStages(Rule):
    """Compute a stencil pipeline, attention or another pairwise sum one tile at a time.

        h = across(x)        for each tile of y, in parallel:
        y = down(h)     ->       h_tile = across(x[tile and its margin])
                                 y[tile] = down(h_tile)

    Each producer is inlined, computed for a tile, or kept whole. Long reductions run in chunks,
    a softmax among them by the online algorithm. The space's other rules schedule the tile.
    """

    name = "fuse-stages"

    def rewrite(self, sch: Schedule) -> None:
        if not isinstance(sch.target, CpuTarget) or len(sch.blocks()) < 2:
            return
        declined: set[Block] = set()
        for block in reversed(sch.blocks()):
            if block.node is not None and block not in declined:
                members = groups.group_of(sch, block)
                if self._wants(sch, tuple(members), block, sch.target):
                    self._fuse(sch, members, block, sch.target)
                else:
                    declined.update(members.values())

    def _wants(self, sch: Schedule, group: Group, root: Block, target: CpuTarget) -> bool:
        if not groups.is_stencil(group) and not groups.is_pairwise(group):
            return False
        stream = streamed(groups.placed_by_default(group))
        usual = tilings(stream, target)
        if usual.cost(usual.default) == math.inf:
            sch.decline("a tile would need all of an open axis")
            return False
        is_large = 4 * sum(stage.size for stage in group[:-1]) > target.l1_bytes
        pays = groups.outweighs_its_boundary(group) and is_large and usual.waste < _MAX_WASTE
        if isinstance(stream.length, OpenExtent) and stream.is_online:
            # Only chunks keep the memory linear in the length. A short one is mostly padding.
            pays = stream.length >= _LONG
        return sch.sample(f"{root.label}.use", Choice([True, False], [8, 1] if pays else [1, 2]))

    def _fuse(
        self, sch: Schedule, members: dict[Stage, Block], root: Block, target: CpuTarget
    ) -> None:
        group = tuple(members)
        for stage in group[-2::-1]:
            if choice := groups.placements(group, stage.buffer):
                placement = sch.sample(f"{members[stage].label}.place", choice)
                group = groups.placed(group, stage.buffer, placement)
        stream = streamed(group)
        options = tilings(stream, target)
        sizes: Sizes = ()
        for position in range(len(options.default)):
            sizes += (sch.sample(f"{root.label}.size{position}", options.choice(sizes)),)
        if options.cost(sizes) == math.inf:
            raise Reject("a tile would need all of an open axis")
        if stream.is_online:
            sch.declare_error(_ONLINE_ERROR)

        one_thread = dataclasses.replace(target, threads=1)
        others = Space("tile", target.kind, tuple(x for x in sch.rules if x.name != self.name))

        def schedule(name: str, workload: Workload) -> tirx.PrimFunc:
            part = sch.part(f"{root.label}.{name}", workload, one_thread)
            for turn in others.turns(part):
                turn.take(part)
            return part.func

        sources = frozenset().union(*(stage.sources for stage in group))
        constants = frozenset(filter(sch.is_constant, sources))
        rewriter = Rewriter(sch.func, root.node)
        splice(rewriter, programs(stream, sizes, constants), schedule, target.threads)
        sch.rewrite(rewriter.finish())
