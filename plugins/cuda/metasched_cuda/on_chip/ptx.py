"""Statements that are one PTX instruction, or one small function of CUDA."""

import re
from typing import Any

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

_BARE = """
__forceinline__ __device__ void {name}() {{ asm volatile("{ptx};" ::: "memory"); }}
"""


def call(name: str, template: str, *arguments: Any, **fields: Any) -> tirx.Stmt:
    """Call the function whose source is `template`, filled in with its `name` and the `fields`."""
    source = template.format(name=name, **fields)
    return tirx.Evaluate(cuda_func_call(name, *arguments, source_code=source))


def instruction(ptx: str) -> tirx.Stmt:
    """One that has no registers among its operands."""
    return call(re.sub(r"\W+", "_", ptx), _BARE, ptx=ptx)


def barrier(tile: Any) -> tirx.Stmt:
    """TVM counts it for the memory that `tile` is in."""
    return tirx.Evaluate(tirx.op.tvm_storage_sync(tile.scope()))


def proxy_fence() -> tirx.Stmt:
    """After it and a barrier, wgmma and TMA see what this thread has stored in shared memory."""
    return instruction("fence.proxy.async.shared::cta")


def unseen_pointer(buffer: Any, offset: Any) -> Any:
    """Neither a read nor a write to TVM, which would add barriers of its own."""
    return buffer.access_ptr(0, ptr_type=str(buffer.dtype), offset=offset, extent=1)
