"""Planning a group of blocks as one loop nest."""

import math

from metasched.rules import Block, Choice, CpuTarget, OpenExtent, Rewriter, Rule, Schedule

from . import groups
from .groups import Group
from .sizes import tilings
from .stages import Stage
from .streaming import streamed
from .tiling import compute_by_tiles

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
            if block.node is None or block in declined:
                continue
            members = _group_ending_in(sch, block)
            if self._wants(sch, tuple(members), block, sch.target):
                self._fuse(sch, members, block)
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
        is_large = 4 * sum(stage.size for stage in groups.producers_in(group)) > target.l1_bytes
        pays = groups.outweighs_its_boundary(group) and is_large and usual.waste < _MAX_WASTE
        if isinstance(stream.length, OpenExtent) and stream.is_online:
            # Only chunks keep the memory linear in the length. A short one is mostly padding.
            pays = stream.length >= _LONG
        return sch.sample(f"{root.label}.use", Choice([True, False], [8, 1] if pays else [1, 2]))

    def _fuse(self, sch: Schedule, members: dict[Stage, Block], root: Block) -> None:
        group = tuple(members)
        results = [members[stage].node for stage in reversed(group) if stage.is_result]
        for stage in reversed(groups.producers_in(group)):
            if choice := groups.placements(group, stage.buffer, may_be_whole=len(results) == 1):
                placement = sch.sample(f"{members[stage].label}.place", choice)
                group = groups.placed(group, stage.buffer, placement)
        stream, rewriter = streamed(group), Rewriter(sch.func, *results)
        if stream.is_online:
            sch.declare_error(_ONLINE_ERROR)
        compute_by_tiles(sch, self.name, root.label, stream, rewriter)
        sch.rewrite(rewriter.finish())


def _group_ending_in(sch: Schedule, block: Block) -> dict[Stage, Block]:
    """Outputs that share a producer and an axis form one group, which ends in the last of them."""
    outputs = [each for each in sch.blocks() if sch.is_output(each) and sch.info(each)]
    if len(outputs) > 1 and outputs[-1] is block:
        members = groups.group_of(sch, outputs)
        if groups.is_shared(group := tuple(members)) and streamed(group).cuts:
            return members
    return groups.group_of(sch, [block])
