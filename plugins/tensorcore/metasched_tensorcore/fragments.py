"""Moving tiles into shared memory and fragments, and the sums out of them."""

from metasched.rules import Block, GpuTarget, Loop, Plan, Role, Schedule

from .intrinsics import SHARED, Instruction, Tile
from .rewriting import BOX, STAGED, STEPS


def stage(sch: Schedule, block: Block, stages: Loop, row_padding: int | None) -> None:
    """Fetch each stage's operands into shared memory: swizzled, if they have no `row_padding`."""
    for fetch in filter(_is_box, sch.producers(block)):
        sch.set_scope(fetch, 0, SHARED)
        sch.compute_at(fetch, stages, preserve_unit_loops=True)
        _in_bulk(sch, fetch)
    sch.rule("stage-shared", scope=SHARED, row_padding=row_padding or 0).place(sch, block)
    for fetch in sch.producers(block) if row_padding is None else ():
        sch.annotate(sch.own_loops(fetch)[0], "cuda.swizzle", 1)


def load(sch: Schedule, block: Block, side: int, steps: Loop, tile: Tile, intrinsic: str) -> None:
    copy = sch.cache_read(block, side, tile.scope)
    sch.compute_at(copy, steps)
    _tensorize_copy(sch, copy, tile, intrinsic)


def accumulate(sch: Schedule, block: Block, plan: Plan, instruction: Instruction) -> None:
    """Have `block` sum in fragments, and each warp finish its own sums."""
    (warp,), (finished,) = plan.roles[Role.THREAD], sch.consumers(block)
    if instruction.is_opaque:
        _through_shared_memory(sch, block, finished, warp, instruction)
        return
    sch.set_scope(block, 0, instruction.accumulator.scope)
    sch.reverse_compute_at(finished, warp)
    instruction.lanes.deal(sch, finished)
    sch.annotate(sch.loops(finished)[-1], GpuTarget.VECTOR_ACCESSES, 1)
    if STAGED in finished.node.annotations:
        (result,) = sch.consumers(finished)
        sch.set_scope(finished, 0, SHARED)
        sch.reverse_compute_at(result, plan.roles[Role.PARALLEL][0], preserve_unit_loops=True)
        sch.annotate(_in_bulk(sch, result), "cuda.swizzle", 1)


def _is_box(block: Block) -> bool:
    return BOX in block.node.annotations


def _in_bulk(sch: Schedule, copy: Block) -> Loop:
    """The back end looks for a box on the copy's outermost loop."""
    loop = sch.own_loops(copy)[0]
    for key in (BOX, STEPS):
        sch.annotate(loop, key, list(map(int, copy.node.annotations[key])))
    return loop


def _through_shared_memory(
    sch: Schedule, block: Block, result: Block, warp: Loop, instruction: Instruction
) -> None:
    sch.set_scope(block, 0, SHARED)
    store = sch.cache_write(block, 0, instruction.accumulator.scope)
    sch.reverse_compute_at(store, warp)
    sch.reverse_compute_at(result, warp, preserve_unit_loops=True)
    _, lane = sch.split(sch.fuse(*sch.own_loops(result)), [None, instruction.lanes.threads])
    sch.bind(lane, "threadIdx.x")
    _tensorize_copy(sch, store, instruction.accumulator, instruction.store)


def _tensorize_copy(sch: Schedule, copy: Block, tile: Tile, intrinsic: str) -> None:
    loops = zip(sch.loops(copy)[-2:], tile.shape, strict=True)
    (_, row), (columns, column) = (sch.split(loop, [None, size]) for loop, size in loops)
    sch.reorder(columns, row, column)
    sch.tensorize(row, intrinsic)
