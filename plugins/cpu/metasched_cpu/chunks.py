"""Cutting parallel loops into the equal chunks that the runtime's pool deals out.

TVM would round each chunk up, which leaves the last threads with no work of their own.
A loop asks the runtime for their number, so that one library suits any number of threads.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import find


def collapse_parallel_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Nested ones become one, with what a pass has put between them inside.

    They stay two if operands are staged between them, in buffers of the outer one's own. After
    any other work between them, the inner one is serial.
    """

    def collapse(outer: tirx.For) -> tirx.For:
        inners = _outermost(outer.body) if _is_parallel(outer) else []
        if not inners:
            return outer
        inner, between = inners[0], _replaced(outer.body, inners[0], tirx.Evaluate(0))
        written = {store.buffer for store in find(between, tirx.BufferStore)}
        own = {allocation.buffer for allocation in find(between, tirx.AllocBuffer)}
        if inners[1:] or not written <= own or not _ends_in(outer.body, inner):
            return _with_body(outer, _serial(outer.body))
        if written:
            return _with_body(outer, _replaced(outer.body, inner, _flat(inner)))
        both, width = ir.Var("both", outer.loop_var.ty), inner.extent.astype(outer.loop_var.ty)
        body = tirx.stmt_seq(
            tirx.Bind(outer.loop_var, outer.min + tirx.truncdiv(both, width)),
            tirx.Bind(inner.loop_var, inner.min + tirx.truncmod(both, width).astype(inner.min.ty)),
            _replaced(outer.body, inner, inner.body),
        )
        return tirx.For(both, tirx.const(0, both.ty), outer.extent * width, outer.kind, body)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, collapse)))


def cut_into_chunks(func: tirx.PrimFunc) -> tirx.PrimFunc:
    tops = {loop.loop_var for loop in _outermost(func.body)}
    cut = (tirx.For, lambda x: _in_chunks(x) if _is_parallel(x) and x.loop_var in tops else x)
    return func.with_body(tvm_ffi.structural_map(func.body, cut))


def _in_chunks(loop: tirx.For) -> tirx.Stmt:
    """More chunks than steps divide the inner loop too, and each does the staging."""
    chunk, count, start, end = (ir.Var(x, "int64") for x in ("chunk", "chunks", "start", "end"))
    inner, one = next(iter(_outermost(loop.body)), None), tirx.const(1, "int64")
    steps, width = loop.extent.astype("int64"), inner.extent.astype("int64") if inner else one
    unit = tirx.Select(count <= steps, width, one)
    units = tirx.Select(count <= steps, steps, steps * width)
    bounds = [
        tirx.Bind(bound, tirx.truncdiv(n * units, count) * unit)
        for bound, n in ((start, chunk), (end, chunk + 1))
    ]
    body = loop.body
    if inner:
        passed = (loop.loop_var - loop.min).astype("int64") * width
        part = _part(inner, tirx.max(start - passed, 0), tirx.min(end - passed, width), inner.body)
        body = _replaced(body, inner, part)
    stride = tirx.max(width, one)
    own = _part(loop, tirx.truncdiv(start, stride), tirx.truncdiv(end + stride - 1, stride), body)
    return tirx.stmt_seq(
        tirx.Bind(count, tirx.call_extern("int64", "metasched_count_chunks", steps, width)),
        tirx.For(chunk, 0 * one, count, tirx.ForKind.PARALLEL, tirx.stmt_seq(*bounds, own)),
    )


def _part(loop: tirx.For, start: Any, end: Any, body: tirx.Stmt) -> tirx.For:
    first, extent = (x.astype(loop.loop_var.ty) for x in (start, end - start))
    return tirx.For(loop.loop_var, loop.min + first, extent, tirx.ForKind.SERIAL, body)


def _outermost(body: tirx.Stmt) -> list[tirx.For]:
    """The parallel loops that lie in no other."""
    loops = list(filter(_is_parallel, find(body, tirx.For)))
    inside = {x for loop in loops for x in find(loop.body, tirx.For)}
    return [loop for loop in loops if loop not in inside]


def _ends_in(body: tirx.Stmt, loop: tirx.For) -> bool:
    while isinstance(body, tirx.SeqStmt | tirx.AttrStmt):
        body = body.seq[-1] if isinstance(body, tirx.SeqStmt) else body.body
    if isinstance(body, tirx.IfThenElse) and body.else_case is None:
        return _ends_in(body.then_case, loop)
    return bool(body.same_as(loop))


def _replaced(body: tirx.Stmt, loop: tirx.For, new: tirx.Stmt) -> tirx.Stmt:
    return tvm_ffi.structural_map(body, (tirx.For, lambda x: new if x.same_as(loop) else x))


def _flat(loop: tirx.For) -> tirx.For:
    return _with_body(loop, _serial(loop.body))


def _serial(body: tirx.Stmt) -> tirx.Stmt:
    def serial(x: tirx.For) -> tirx.For:
        return _part(x, 0 * x.extent, x.extent, x.body) if _is_parallel(x) else x

    return tvm_ffi.structural_map(body, (tirx.For, serial))


def _with_body(loop: tirx.For, body: tirx.Stmt) -> tirx.For:
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)


def _is_parallel(loop: tirx.For) -> bool:
    return bool(loop.kind == tirx.ForKind.PARALLEL)
