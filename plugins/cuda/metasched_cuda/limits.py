"""The validator: what a kernel needs, against what the architecture has."""

import math
from collections import Counter
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, tirx

from metasched.rules import GpuTarget, Reject, Rule, Schedule, constant, find

from .open_buffers import ready_to_shrink

_MAX_VIRTUAL_THREADS = 16  # Each is a copy of the code.
_MAX_EXTENTS = {
    "blockIdx.x": 2**31 - 1,
    "blockIdx.y": 65535,
    "blockIdx.z": 65535,
    "threadIdx.z": 64,
}
_OTHER_REGISTERS = 16


class GpuLimits(Rule):
    """Refuse a kernel that needs more threads, shared memory or registers than a block may have.

    The registers are a lower bound. nvcc's own count decides, when the program is built.
    """

    name = "gpu-limits"

    def validate(self, sch: Schedule) -> None:
        if isinstance(sch.target, GpuTarget):
            for kernel in _kernels(_with_final_buffers(sch.func).body):
                _check(kernel, sch.target)


def _check(kernel: tirx.For, target: GpuTarget) -> None:
    extents = _thread_extents(kernel)
    threads, virtual = (
        math.prod(extent for axis, extent in extents.items() if axis.startswith(kind))
        for kind in ("threadIdx", "vthread")
    )
    memory: Counter[str] = Counter()
    for block in find(kernel, s_tir.SBlock):
        for buffer in block.alloc_buffers:
            memory[buffer.scope()] += _nbytes(buffer)
    fragments = sum(size for scope, size in memory.items() if scope.startswith("wmma"))
    registers = (memory["local"] * virtual + fragments // target.warp_size) // 4 + _OTHER_REGISTERS
    shared = memory["shared"] + memory["shared.dyn"]
    needs = [
        ("threads in a block", threads, target.max_block_threads),
        ("virtual threads", virtual, _MAX_VIRTUAL_THREADS),
        ("bytes of static shared memory", memory["shared"], target.max_static_shared_bytes),
        ("bytes of shared memory", shared, target.max_shared_bytes),
        ("registers for a thread", registers, target.thread_registers(threads)),
        *((f"values of {axis}", extents.get(axis, 1), n) for axis, n in _MAX_EXTENTS.items()),
    ]
    for what, needed, limit in needs:
        if needed > limit:
            raise Reject(f"over {limit} {what}")


def _with_final_buffers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Lower just far enough for each buffer to lie in its kernel, at the size that it will have."""
    passes = s_tir.transform
    module = ir.IRModule({"main": ready_to_shrink(func)})
    try:
        for lower in (
            passes.LowerInitBlock,
            passes.PlanAndUpdateBufferAllocationLocation,
            passes.ConvertBlocksToOpaque,
            passes.CompactBufferAllocation,
            passes.LowerMatchBuffer,
            passes.InjectSoftwarePipeline,
        ):
            module = lower()(module)
    except (RuntimeError, ValueError) as error:
        raise Reject(f"TVM cannot lower it: {str(error).strip().splitlines()[-1]}") from error
    return module["main"]


def _kernels(node: tirx.Stmt) -> list[tirx.For]:
    if isinstance(node, s_tir.SBlockRealize):
        return _kernels(node.block.body)
    if isinstance(node, tirx.SeqStmt):
        return [kernel for child in node.seq for kernel in _kernels(child)]
    if not isinstance(node, tirx.For) or node.kind != tirx.ForKind.THREAD_BINDING:
        raise Reject("part of the program is bound to no thread: use bind-threads")
    return [node]


def _thread_extents(kernel: tirx.For) -> dict[str, int]:
    """Leaves out an open blockIdx.x, which has room for the elements of the largest tensor."""
    extents: dict[str, Any] = {}
    for loop in find(kernel, tirx.For):
        if loop.kind == tirx.ForKind.THREAD_BINDING:
            axis = str(loop.thread_binding.thread_tag)
            first = extents.setdefault(axis, loop.extent)
            if constant(first) != constant(loop.extent) or not _is_same_if_open(first, loop.extent):
                raise Reject(f"a kernel binds {axis} to loops of different extents")
    for axis in ("blockIdx.y", "blockIdx.z"):
        if axis in extents and constant(extents[axis]) is None:
            raise Reject(f"{axis} has an open extent, which may be over {_MAX_EXTENTS[axis]}")
    return {
        axis: _fixed(extent)
        for axis, extent in extents.items()
        if axis != "blockIdx.x" or constant(extent) is not None
    }


def _is_same_if_open(a: Any, b: Any) -> bool:
    return constant(a) is not None or bool(tvm_ffi.structural_equal(a, b))


def _nbytes(buffer: ir.Var) -> int:
    extents = [buffer.shape[0], buffer.strides[0]] if buffer.strides else buffer.shape
    return math.prod(map(_fixed, extents)) * np.dtype(str(buffer.dtype)).itemsize


def _fixed(size: Any) -> int:
    if (value := constant(size)) is None:
        raise Reject("a kernel has a buffer or a number of threads that is not fixed")
    return value
