"""Packing operands into the order in which the register tiles read them."""

import math
from typing import Any

from metasched.rules import (
    Access,
    Block,
    BlockInfo,
    Choice,
    CpuTarget,
    Loop,
    Plan,
    Role,
    Rule,
    Schedule,
    divisors,
)

from .copies import absorb_producers, absorbable
from .next_panel import NEXT_PANEL
from .prefetch_lowering import NEXT_ROWS

_WORTH_A_COPY = 48  # Uses of each element, from which a copy at run time should pay.
_COPY_IS_FREE = 256
_HARDLY_REUSED = 8
_FEW_REPEATS = 3  # A copy of the whole goes through memory, and costs as much as so many.
_FROM_AFAR = 256 << 10  # Bytes of an operand that is unlikely to be in a core's own caches.


class PackOperands(Rule):
    """Copy an operand into panels as wide as the register tile, each contiguous.

        b[k, j]    ->    packed[j // 64, k, j % 64]

    A constant is packed ahead of time. Anything else is packed whole, by panels, or not at all.
    """

    name = "pack-operands"

    def place(self, sch: Schedule, block: Block) -> None:
        plan, original = sch.plan_of(block), sch.info(block)
        if not plan or not original or plan.vector_axis is None or not plan.roles[Role.LANE]:
            return
        width = None
        for position in range(len(original.reads)):
            info = sch.info(block)
            assert info is not None
            read, tile = info.reads[position], plan.tiles[plan.vector_axis][-1]
            dim = read.dim_of(plan.vector_axis)
            if dim is None or read.shape[dim] % tile or not _is_read_one_way(sch, info, read, plan):
                continue
            if read.is_gather and not sch.is_constant(read.buffer):
                continue  # The copy would hold all that might be looked up.
            where = sch.sample(f"operand{position}", _places(sch, block, info, read, plan, tile))
            if where == "in place":
                continue
            if _streams(sch, info, read) and isinstance(sch.target, CpuTarget):
                widths = _widths(tile, sch.target.lanes(info.write.dtype))
                width = width or sch.sample(f"width{position}", widths)
            copy = _pack(sch, block, info, read, dim, width or tile)
            plan.staged.append(copy)
            if where == "panel":
                sch.compute_at(copy, _panel_loop(sch, block, plan, read))
                if info.reuse(read) <= _HARDLY_REUSED and info.axes[plan.vector_axis].is_open:
                    _fetch_next_rows(sch, copy, info, read, plan, position)
                elif math.prod(read.shape) * read.itemsize >= _FROM_AFAR:
                    _fetch_next_panel(sch, copy, position)


def _is_read_one_way(sch: Schedule, info: BlockInfo, read: Access, plan: Plan) -> bool:
    """Once, or as a constant of which each step takes a few neighbouring rows."""
    reads, axis = info.reads_of(read.buffer), plan.vector_axis or 0
    are_alike = len({(each.dim_of(axis), each.dim_axes) for each in reads}) == 1
    return len(reads) == 1 or (are_alike and sch.is_constant(read.buffer))


def _streams(sch: Schedule, info: BlockInfo, read: Access) -> bool:
    """Whether it is read once, or is a weight that a model's kernel for one row may share."""
    return info.reuse(read) < 2 or (sch.whole.is_cold and sch.is_constant(read.buffer))


def _places(
    sch: Schedule, block: Block, info: BlockInfo, read: Access, plan: Plan, width: int
) -> Choice[str]:
    axis = plan.vector_axis or 0
    is_strided = read.stride(axis) != 1
    is_packed = not is_strided and info.axes[axis].extent == width and axis not in plan.open_levels
    if sch.is_constant(read.buffer):
        return Choice(["in place"] if is_packed else ["whole"])
    slides = any(len(axes) > 1 for axes in read.dim_axes)  # A window: neighbours share its lines.
    if (info.reuse(read) < 2 or slides) and not is_strided:
        return Choice(["in place"])
    # Packing costs nothing where it takes the place of another copy.
    is_copied = any(x.node.writes[0].source.same_as(read.buffer) for x in absorbable(sch, block))
    pays = is_strided or (not is_packed and (is_copied or info.reuse(read) >= _WORTH_A_COPY))
    # A panel is packed again for each block of rows, and the threads may share those out.
    repeats = _repeats(sch, block, plan, read)
    is_repeated = repeats > _FEW_REPEATS and info.reuse(read) < _COPY_IS_FREE * repeats
    weights = [2, 1, 6] if not pays else [1, 6, 2] if is_repeated else [6, 2, 1]
    return Choice(["panel", "whole", "in place"], weights)


def _repeats(sch: Schedule, block: Block, plan: Plan, read: Access) -> int:
    """How often each panel would be packed, at typical sizes."""
    axes = sch.loop_axes(block)
    around = list(axes)[: list(axes).index(_panel_loop(sch, block, plan, read)) + 1]
    return math.prod(sch.extent(loop) for loop in around if not axes[loop] & read.axes)


def _widths(tile_width: int, lanes: int) -> Choice[int]:
    """An operand that is read once comes from memory, where several streams are faster than one."""
    narrower = [width for width in divisors(tile_width) if width % lanes == 0]
    return Choice(narrower or [tile_width])


def _pack(
    sch: Schedule, block: Block, info: BlockInfo, read: Access, dim: int, width: int
) -> Block:
    copy = sch.cache_read(block, info.read_index(read.buffer), "global")
    absorb_producers(sch, copy)

    others = [d for d in range(len(read.shape)) if d != dim]
    summed = [d for d in others if read.dim_axes[d].intersection(info.reduction_axes)]
    outer = [d for d in others if d not in summed]

    def in_panels(*i: Any) -> list[Any]:
        return [*(i[d] for d in outer), i[dim] // width, *(i[d] for d in summed), i[dim] % width]

    def along_source(*i: Any) -> list[Any]:
        return [*(i[d] for d in others), i[dim] // width, i[dim] % width]

    sch.transform_layout(copy, ("write", 0), in_panels)
    is_contiguous = math.prod(read.shape[dim + 1 :]) == 1
    sch.transform_block_layout(copy, along_source if is_contiguous else in_panels)
    return copy


def _fetch_next_panel(sch: Schedule, copy: Block, position: int) -> None:
    """Otherwise the copy waits for memory, and then memory idles while the panel is used."""
    loops = sch.own_loops(copy)
    if loops and sch.sample(f"prefetch{position}", Choice([True, False], [4, 1])):
        sch.annotate(loops[0], NEXT_PANEL, 1)


def _fetch_next_rows(
    sch: Schedule, copy: Block, info: BlockInfo, read: Access, plan: Plan, position: int
) -> None:
    """Turning over the rows of a cache reads them in an order that no processor foresees."""
    axis, loops = plan.vector_axis or 0, sch.own_loops(copy)
    runs = [info.axes[a].extent for a in info.reduction_axes if read.stride(a) == 1]
    if runs and loops and sch.sample(f"prefetch{position}", Choice([True, False], [4, 1])):
        rows, stride = plan.tiles[axis][-1], read.stride(axis) * read.itemsize
        sch.annotate(loops[0], NEXT_ROWS, [rows, stride, runs[0] * read.itemsize])


def _panel_loop(sch: Schedule, block: Block, plan: Plan, read: Access) -> Loop:
    """The innermost of the panel loops that moves the operand."""
    axes = sch.loop_axes(block)
    panel_loops = plan.roles[Role.PANEL]
    return next((loop for loop in reversed(panel_loops) if axes[loop] & read.axes), panel_loops[0])
