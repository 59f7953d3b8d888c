"""Passes over a kernel's registers and shared memory, for what TVM's schedules cannot express.

They run once the blocks are gone and each buffer has its final size. A rule asks for them with:

    the scope `warp.fragment`       for a matrix that is spread over the threads' registers
    `GpuTarget.VECTOR_ACCESSES`     on a loop, to load and store its elements as vectors
    `cuda.swizzle` on a loop        to swizzle the shared tile that the loop fills or empties
    `cuda.matrix_descriptor(p)`     an external call, for what wgmma must know of such a tile
    `cuda.box` on a loop            to have TMA make the loop's copy
    `cuda.async_stages` on a loop   to fetch that many iterations' tiles at once
    `cuda.await_products` on a loop to wait for the wgmma in it; 1 if they add to their sums

The 8-bit tiles that WMMA loads are always rearranged, so that they are aligned.
"""

from tvm import ir, tirx

from .boxes import stored_in_bulk, with_tensor_maps
from .fragments import dealt_to_threads
from .pipeline import pipelined
from .products import awaited
from .shared_layouts import swizzled, with_aligned_tiles
from .vectors import with_vector_accesses

PASSES = (
    with_vector_accesses,
    dealt_to_threads,
    with_aligned_tiles,
    swizzled,
    pipelined,
    awaited,
    stored_in_bulk,
    with_tensor_maps,
)


def arranged(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = func.body
    for apply in PASSES:
        body = apply(body)
    if body.same_as(func.body):
        return func
    # The vectoriser comes next, and must see that the new offsets of a vector are consecutive.
    return tirx.transform.StmtSimplify()(ir.IRModule({"main": func.with_body(body)}))["main"]
