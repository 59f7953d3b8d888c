"""From scheduled functions to the plain loops and vectors that LLVM is given."""

import functools
import math
from collections.abc import Sequence

import tvm_ffi
from tvm import ir, s_tir, tirx

from metasched.backends import Lowering, exact_arithmetic, without_barriers
from metasched.rules import CpuTarget, constant, substitute

from .arithmetic import hide_named_vectors, spell_out_for_llvm
from .bfloat import store_as_bits
from .chunks import collapse_parallel_loops, cut_into_chunks
from .clamps import unclamp_interiors
from .features import resolve_feature_tests
from .long_sums import block_long_sums
from .masks import mask_guarded_lanes
from .peeling import peel_last_vectors
from .shrinking import with_buffers_shrunk
from .targets import for_llvm
from .transposing import transpose_in_registers

_STACK_BYTES = 32 << 10


def lower(
    module: ir.IRModule,
    target: CpuTarget,
    lowerings: Sequence[Lowering] = (),
    is_trusting: bool = False,
) -> ir.IRModule:
    llvm = for_llvm(target)
    module = ir.IRModule({name: _unaligned(func) for name, func in module.functions.items()})
    module = tirx.transform.BindTarget(llvm.with_host(llvm))(module)
    module = tirx.transform.Apply(lambda func: resolve_feature_tests(func, target))(module)
    module = _flattening()(module)
    for lowering in lowerings:
        module = ir.IRModule({name: lowering(f, target) for name, f in module.functions.items()})
    module = _finishing()(module)
    module = tirx.transform.Apply(cut_into_chunks)(module)
    return tirx.transform.SkipAssert()(module) if is_trusting else module


@functools.cache
def _flattening() -> ir.transform.Pass:
    """From blocks to loops over flat buffers, by those of TVM's passes that concern a processor.

    StorageRewrite is left out: it merges small buffers, which LLVM then cannot keep in registers.
    """
    blocks, loops = s_tir.transform, tirx.transform
    return ir.transform.Sequential(
        [
            loops.Apply(exact_arithmetic),
            loops.Apply(spell_out_for_llvm),
            blocks.CanonicalizeLoop(),
            blocks.LowerInitBlock(),
            blocks.PlanAndUpdateBufferAllocationLocation(),
            blocks.ConvertBlocksToOpaque(),
            loops.Apply(with_buffers_shrunk),
            blocks.LowerMatchBuffer(),
            blocks.StmtSimplify(),
            blocks.LowerOpaqueBlock(),
            loops.FlattenBuffer(),
            loops.Apply(store_as_bits),
            loops.BF16ComputeLegalize(),
            loops.NarrowDataType(32),
            blocks.LoopPartition(),
        ]
    )


@functools.cache
def _finishing() -> ir.transform.Pass:
    """From loops to vectors, with masking added, and to functions that can be called."""
    blocks, loops = s_tir.transform, tirx.transform
    return ir.transform.Sequential(
        [
            loops.Apply(transpose_in_registers),
            loops.Apply(peel_last_vectors),
            loops.Apply(unclamp_interiors),
            loops.Apply(block_long_sums),
            loops.Apply(mask_guarded_lanes),
            loops.VectorizeLoop(True),
            loops.Apply(_small_buffers_on_the_stack),
            loops.UnrollLoop(),
            loops.StmtSimplify(),
            blocks.RewriteUnsafeSelect(),
            loops.Apply(collapse_parallel_loops),
            loops.FP8ComputeLegalize(),
            loops.MakePackedAPI(),
            loops.FP8StorageLegalize(),
            loops.BF16StorageLegalize(),
            loops.LowerTVMBuiltin(),
            loops.LowerIntrin(),
            loops.Apply(without_barriers),
            loops.Apply(hide_named_vectors),
        ]
    )


def _small_buffers_on_the_stack(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """There they cost nothing to allocate, and LLVM can turn them into registers."""

    def place(allocation: tirx.AllocBuffer) -> tirx.AllocBuffer:
        buffer = allocation.buffer
        elements = math.prod(constant(extent) or math.inf for extent in buffer.shape)
        if elements * buffer.dtype.itemsize > _STACK_BYTES:
            return allocation
        stays = {"disable_lower_builtin": tirx.const(1, "bool")}
        return tirx.AllocBuffer(buffer, {**allocation.annotations, **stays})

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.AllocBuffer, place)))


def _unaligned(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Withdraw TVM's promise that arguments start on 64 bytes, which few NumPy arrays do.

    Unaligned vector moves cost nothing on aligned data, and far less than a copy on the rest.
    """
    relaxed = {
        param: tirx.decl_buffer(
            param.shape,
            param.dtype,
            param.name,
            data_alignment=max(1, param.dtype.bits // 8),
            layout=None,
        )
        for param in func.params
        if tirx.is_buffer_var(param)
    }
    return substitute(func, relaxed)
