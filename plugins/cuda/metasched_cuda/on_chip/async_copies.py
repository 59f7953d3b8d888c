"""Fetching with `cp.async`, in which each thread copies its vectors without waiting for them.

A fetch that computes its values, or is narrower than four bytes, keeps its ordinary stores.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import constant, find, is_call

from . import ptx
from .offsets import first_lane, itemsize

_CACHES = {4: "ca", 8: "ca", 16: "cg"}  # By bytes. Only the widest may bypass L1.

_COPY = """
__forceinline__ __device__ void {name}(void* to, const void* from, bool is_inside) {{
  asm volatile("cp.async.{cache}.shared.global [%0], [%1], {size}, %2;"
      :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(is_inside ? {size} : 0)
      : "memory");
}}
"""


def asynchronous(fetch: tirx.Stmt) -> Any:
    return tvm_ffi.structural_map(fetch, (tirx.For, _asynchronous))


def _asynchronous(loop: tirx.For) -> tirx.Stmt:
    """One `cp.async` for a vector that is either copied from global memory or zero."""
    store = loop.body
    guard = store.condition if isinstance(store, tirx.IfThenElse) and not store.else_case else None
    store = store if guard is None else store.then_case
    if loop.kind != tirx.ForKind.VECTORIZED or not isinstance(store, tirx.BufferStore):
        return loop
    tile, value, tests = store.buffer, store.value, []
    zero, size = tirx.const(0, tile.dtype), (constant(loop.extent) or 0) * itemsize(tile)
    while is_call(value, "if_then_else") and tvm_ffi.structural_equal(value.args[2], zero):
        test, value, _ = value.args
        tests.append(test)
    if not isinstance(value, ir.TensorLoad) or value.source.scope() != "global":
        return loop
    to, source = (
        first_lane(loop, tile, store.indices),
        first_lane(loop, value.source, value.indices),
    )
    is_uniform = loop.loop_var not in set(find([guard, *tests], ir.Var))
    if size not in _CACHES or to is None or source is None or not is_uniform:
        return loop
    arguments = ptx.unseen_pointer(tile, to[0]), tirx.address_of(value.source[source])
    fields = {"size": size, "cache": _CACHES[size]}
    copy = ptx.call(f"copy_async_{size}", _COPY, *arguments, tirx.all(True, *tests), **fields)
    return copy if guard is None else tirx.IfThenElse(guard, copy, None)
