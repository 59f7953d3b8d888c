"""The fences and the waits around wgmma, which returns before it has finished."""

import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import find

from . import ptx
from .shared_layouts import has_descriptors

_AWAITED = "cuda.await_products"

_PIN = """
__forceinline__ __device__ void {name}(void* value) {{
  asm volatile("" : "+{kind}"(*({type}*)value) :: "memory");
}}
"""
_WORD = {"type": "int", "kind": "r"}
_REGISTERS = {"float32": {"type": "float", "kind": "f"}}


def awaited(body: tirx.Stmt) -> Any:
    def finished(loop: tirx.For) -> tirx.Stmt:
        if _AWAITED not in loop.annotations:
            return loop
        plain = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body)
        held, adds = _registers([loop]), loop.annotations[_AWAITED]
        read = [x for x in held if adds or x.dtype.bits < 32]
        return tirx.stmt_seq(*map(_pinned, read), *_batch([plain], 0), *map(_pinned, held))

    return tvm_ffi.structural_map(body, (tirx.For, finished))


def has_unawaited(loop: tirx.For) -> bool:
    return has_descriptors(loop) and all(
        _AWAITED not in x.annotations for x in find(loop, tirx.For)
    )


def one_behind(products: Sequence[tirx.Stmt]) -> tuple[list[tirx.Stmt], list[tirx.Stmt]]:
    """An iteration that waits only for the last one's wgmma, and what must follow the loop."""
    wait = ptx.instruction("wgmma.wait_group.sync.aligned 0")
    return _batch(products, 1), [wait, *map(_pinned, _registers(products))]


def _batch(products: Sequence[tirx.Stmt], pending: int) -> list[tirx.Stmt]:
    return [
        ptx.instruction("wgmma.fence.sync.aligned"),
        *products,
        ptx.instruction("wgmma.commit_group.sync.aligned"),
        ptx.instruction(f"wgmma.wait_group.sync.aligned {pending}"),
    ]


def _registers(products: Sequence[tirx.Stmt]) -> list[ir.Var]:
    sources = dict.fromkeys(load.source for load in find(list(products), ir.TensorLoad))
    return [buffer for buffer in sources if buffer.scope() == "local"]


def _pinned(held: ir.Var) -> tirx.Stmt:
    """Unless each register seems to change here, nvcc may move its uses past a fence or a wait."""
    n, shape, dtype = ir.Var("n", "int32"), list(map(int, held.shape)), str(held.dtype)
    each = 32 // held.dtype.bits
    digits = (n * each // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
    word = tirx.address_of(held[tuple(digits)])
    pin = ptx.call(f"pin_{dtype}", _PIN, word, **_REGISTERS.get(dtype, _WORD))
    return tirx.For(n, 0, math.prod(shape) // each, tirx.ForKind.UNROLLED, pin)
