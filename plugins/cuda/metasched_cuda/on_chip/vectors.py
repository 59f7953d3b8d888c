"""Loading and storing in vectors, around arithmetic that is done one element at a time.

    for i in range(8):                      a[0:8] = x[at : at + 8]
        y[at + i] = exp(x[at + i])    ->    for i in range(8): b[i] = exp(a[i])
                                            y[at : at + 8] = b[0:8]

TVM's own vectoriser would also make vectors of the arithmetic, for much of which CUDA has no code.
An access that is not provably consecutive and aligned stays as it is.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import GpuTarget, find, is_call, substitute

from .offsets import first_lane, flat, itemsize

_MARK = GpuTarget.VECTOR_ACCESSES
_WIDEST = 16


def with_vector_accesses(body: tirx.Stmt) -> Any:
    change = (tirx.For, lambda loop: _merged(loop) if _MARK in loop.annotations else loop)
    return tvm_ffi.structural_map(body, change)


def _merged(loop: tirx.For) -> tirx.Stmt:
    lane, store = loop.loop_var, loop.body
    if isinstance(store, tirx.IfThenElse) and lane not in set(find(store.condition, ir.Var)):
        return tirx.IfThenElse(store.condition, _merged(_unrolled(loop, store.then_case)), None)
    if not isinstance(store, tirx.BufferStore):
        return _unrolled(loop, store)
    branches = [
        call.args[1:] for call in find(store.value, ir.Call) if is_call(call, "if_then_else")
    ]
    guarded = {load.source for load in find(branches, ir.TensorLoad)}
    before, loaded = list[tirx.Stmt](), list[tuple[ir.TensorLoad, ir.Var]]()

    def load(node: ir.TensorLoad) -> Any:
        if node.source in guarded or not _is_run(loop, node.source, node.indices):
            return node
        own = next((own for other, own in loaded if tvm_ffi.structural_equal(other, node)), None)
        if own is None:
            loaded.append((node, own := flat(node.source, int(loop.extent), "local")))
            before.extend([tirx.AllocBuffer(own), _copy(loop, tirx.BufferStore(own, node, [lane]))])
        return own[lane]

    value = tvm_ffi.structural_map(store.value, (ir.TensorLoad, load))
    if not _is_run(loop, store.buffer, store.indices):
        computed = tirx.BufferStore(store.buffer, value, store.indices)
        return tirx.stmt_seq(*before, _unrolled(loop, computed))
    results = flat(store.buffer, int(loop.extent), "local")
    return tirx.stmt_seq(
        *before,
        tirx.AllocBuffer(results),
        _unrolled(loop, tirx.BufferStore(results, value, [lane])),
        _copy(loop, tirx.BufferStore(store.buffer, results[lane], store.indices)),
    )


def _is_run(loop: tirx.For, buffer: ir.Var, indices: Any) -> bool:
    is_memory = buffer.scope().startswith(("global", "shared")) and str(buffer.dtype) != "bool"
    return is_memory and first_lane(loop, buffer, indices) is not None


def _copy(loop: tirx.For, store: tirx.BufferStore) -> tirx.Stmt:
    """In as few vectors as can be."""
    lanes, parts = min(int(loop.extent), _WIDEST // itemsize(store.buffer)), []
    for start in range(0, int(loop.extent), lanes):
        lane = ir.Var("lane", loop.loop_var.ty)
        body = substitute(store, {loop.loop_var: lane + start})
        parts.append(tirx.For(lane, loop.min, loop.min + lanes, tirx.ForKind.VECTORIZED, body))
    return tirx.stmt_seq(*parts)


def _unrolled(loop: tirx.For, body: tirx.Stmt) -> tirx.For:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, body)
