"""Planning a group of blocks as one loop nest."""

from metasched.rules import Block, Choice, CpuTarget, OpenExtent, Rewriter, Rule, Schedule, Target

from . import groups
from .cycles import cpu_tilings
from .gpu import planning
from .groups import Group
from .sizes import NO_TILE
from .stages import Stage
from .streaming import Stream, streamed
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
    a softmax among them by the online algorithm. On a processor, the space's other rules schedule
    the tile. On a GPU, a block of threads has it in registers and shared memory.
    """

    name = "fuse-stages"

    def rewrite(self, sch: Schedule) -> None:
        declined: set[Block] = set()
        for block in reversed(sch.blocks()):
            if block.node is None or block in declined:
                continue
            members = self._group_ending_in(sch, block)
            if self._wants(sch, tuple(members), block):
                self._fuse(sch, members, block)
            else:
                declined.update(members.values())

    def _takes(self, producer: Stage, root: Stage) -> bool:
        return True

    def _is_of_interest(self, group: Group, *, on_cpu: bool) -> bool:
        if not on_cpu and (groups.has_siblings(group) or groups.has_distances(group)):
            return True
        # A GPU tiles a product better alone, whatever view of it follows.
        is_alone = not on_cpu and [x.is_product for x in group if x.over] == [True]
        return groups.is_pairwise(group) or (groups.is_stencil(group) and not is_alone)

    def _pays_on_gpu(self, sch: Schedule, group: Group, stream: Stream) -> bool | None:
        return planning.pays(sch, group, stream)

    def _group_ending_in(self, sch: Schedule, block: Block) -> dict[Stage, Block]:
        """Outputs that share a producer and an axis form one group, which ends in the last."""
        outputs = [each for each in sch.blocks() if sch.is_output(each) and sch.info(each)]
        if len(outputs) > 1 and outputs[-1] is block:
            members = groups.group_of(sch, outputs, self._takes)
            group, on_gpu = tuple(members), not isinstance(sch.target, CpuTarget)
            is_one = groups.is_shared(group) or (on_gpu and groups.has_siblings(group))
            if is_one and _stream(sch, group).cuts:
                return members
        return groups.group_of(sch, [block], self._takes)

    def _wants(self, sch: Schedule, group: Group, root: Block) -> bool:
        on_cpu = isinstance(sch.target, CpuTarget)
        if not self._is_of_interest(group, on_cpu=on_cpu):
            return False
        stream = _stream(sch, groups.placed_by_default(group))
        pays = _pays(group, stream, sch.target) if on_cpu else self._pays_on_gpu(sch, group, stream)
        if pays is None:
            sch.decline(NO_TILE)
            return False
        if isinstance(stream.length, OpenExtent) and stream.is_online:
            # Only chunks keep the memory linear in the length. A short one is mostly padding.
            pays = stream.length >= _LONG or (pays and not on_cpu)
        weights, fallbacks = [8, 1] if pays else [1, 2], [False] * (pays and not on_cpu)
        return sch.sample(f"{root.label}.use", Choice([True, False], weights, fallbacks=fallbacks))

    def _fuse(self, sch: Schedule, members: dict[Stage, Block], root: Block) -> None:
        group = tuple(members)
        results = [members[stage].node for stage in reversed(group) if stage.is_result]
        for stage in reversed(groups.producers_in(group)):
            if choice := groups.placements(group, stage.buffer, may_be_whole=len(results) == 1):
                placement = sch.sample(f"{members[stage].label}.place", choice)
                group = groups.placed(group, stage.buffer, placement)
        stream, rewriter = _stream(sch, group), Rewriter(sch.func, *results)
        if stream.is_online:
            sch.declare_error(_ONLINE_ERROR)
        compute_by_tiles(sch, self.name, root.label, stream, rewriter)
        sch.rewrite(rewriter.finish())


class FuseRows(FuseStages):
    """On a GPU, make one kernel of a norm, a softmax or another reduction along one axis.

    Rows stay in registers. The elementwise work around joins in, such as a residual that is a
    result too, or the sum of a split product's parts. A long row is shared among thread blocks.
    """

    name = "fuse-rows"

    def _takes(self, producer: Stage, root: Stage) -> bool:
        return not producer.over or (producer.size <= root.size and not producer.is_product)

    def _is_of_interest(self, group: Group, *, on_cpu: bool) -> bool:
        return not on_cpu and (groups.has_statistics(group) or groups.is_long_reduction(group))

    def _pays_on_gpu(self, sch: Schedule, group: Group, stream: Stream) -> bool | None:
        return planning.usual_tilings(sch, stream).is_possible or None


def _stream(sch: Schedule, group: Group) -> Stream:
    return streamed(group) if isinstance(sch.target, CpuTarget) else planning.streamed_once(group)


def _pays(group: Group, stream: Stream, target: Target) -> bool | None:
    """On a processor. None if there is no tile at all."""
    assert isinstance(target, CpuTarget)
    if not (usual := cpu_tilings(stream, target)).is_possible:
        return None
    is_large = 4 * sum(stage.size for stage in groups.producers_in(group)) > target.l1_bytes
    return groups.outweighs_its_boundary(group) and is_large and usual.waste < _MAX_WASTE
