"""Run a generated .cu file on the CPU, checking every access. It shows correctness, never speed.

g++ compiles the file against the stand-ins for CUDA's headers in include/. Its sanitizers put a
call before each memory access, and runtime/ answers those calls in place of their own libraries.
Shared arrays and inline PTX become calls too, and nothing else in the source changes.
The result has the same C API as nvcc's build, so `Library` drives both.

A fault raises `DeviceFault`, which names the kernel and the thread. Its `kind` is one of:

    data-race           two threads touch one address with no barrier between them, and one
                        writes; two writes of the same value are allowed
    unawaited-copy      an access to where a cp.async or TMA writes, before the wait for its group
                        or its mbarrier; or a block that ends with a TMA copy in flight
    unawaited-sum       an access to the sums of a wgmma, before the wait for its group
    buffer-in-use       a write to what a wgmma or a TMA copy reads, before the wait for it
    missing-fence       wgmma or TMA reads what a thread wrote, with no fence.proxy.async between;
                        or a wgmma lacks its wgmma.fence
    deadlock            a wait for an mbarrier's phase that never ends, or too many arrivals
    out-of-bounds       in global memory, shared memory or a local array
    uninitialised-read  of shared memory (global and local memory start out as garbage instead)
    misaligned          a vector access, a cp.async, a row of ldmatrix, WMMA's pointer or stride,
                        an mbarrier, either end of a TMA copy, or wgmma's descriptor
    divergence          a barrier, shuffle or matrix operation that only some of its threads reach
    invalid-tensor-map  a TMA copy by a map of another rank, or by one that was not encoded;
                        cuTensorMapEncodeTiled refuses what the driver documents that it refuses
    illegal-instruction wgmma on any architecture but sm_90a, TMA before sm_90, or a bad operand
    not-emulated        a tensor map or a descriptor whose effect was never recorded on a GPU
    launch-limit        too many threads or blocks, or too much shared memory
    division-by-zero    of integers
    trap                a call of __trap

Start reading at runtime/threads.cc, which runs a block, runtime/order.cc, which knows what has
been waited for, and runtime/memory.cc, which finds races.

Not emulated: inline PTX other than ptx.py lists, atomics, clusters, floats narrower than 16 bits
outside wgmma, and WMMA other than 16x16x16 into float or int. Floating-point results can differ
from a GPU's in the last bits, and a float outside an integer type's range does not saturate when
cast to it. Launches never overlap, so a missing griddepcontrol.wait goes unseen, and so does a
write to the registers that hold A for a wgmma in flight. mbarrier.try_wait blocks until it can
succeed. Global memory that several threads have read may be written only after __syncthreads.
"""

from .compiler import bank_conflicts, borrow, compile_library, load, require_compiler

__all__ = ["bank_conflicts", "borrow", "compile_library", "load", "require_compiler"]
