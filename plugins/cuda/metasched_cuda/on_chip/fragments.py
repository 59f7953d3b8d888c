"""Matrices that are spread over the registers of a warp, or of several.

In the scope `warp.fragment`, `threadIdx.x` decides some bits of the row and of the column of every
access, and the same ones each time. A thread keeps its own elements, row by row, and may touch no
others. So the layout is the rule's to choose.
"""

import functools
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from metasched.rules import evaluate, find, substitute

from .offsets import flat, moved, span

SCOPE = "warp.fragment"


def dealt_to_threads(body: tirx.Stmt) -> Any:
    """Each such buffer becomes a local one, of a thread's own elements."""

    def dealt(node: tirx.AttrStmt) -> tirx.Stmt:
        if node.attr_key != "thread_extent" or node.node.thread_tag != "threadIdx.x":
            return node
        for buffer in dict.fromkeys(x.buffer for x in find(node, tirx.AllocBuffer)):
            if buffer.scope() == SCOPE:
                node = _dealt(node, buffer, node.node.var, int(node.value))
        return node

    return tvm_ffi.structural_map(body, (tirx.AttrStmt, dealt))


def _dealt(body: tirx.Stmt, buffer: ir.Var, thread: ir.Var, threads: int) -> Any:
    accesses = [x.indices for x in find(body, ir.TensorLoad) if x.source.same_as(buffer)]
    accesses += [x.indices for x in find(body, tirx.BufferStore) if x.buffer.same_as(buffer)]
    row_bits, column_bits = (
        int(np.bitwise_or.reduce(np.ravel(values ^ np.ravel(values)[0])))
        for values in (evaluate(x, {thread: np.arange(threads)}) for x in accesses[0][-2:])
    )
    columns = int(buffer.shape[-1])

    def register(offset: Any) -> Any:
        offset = substitute(offset, {thread: tirx.IntImm(thread.ty, 0)})
        row, column = _without(offset // columns, row_bits), _without(offset % columns, column_bits)
        return row * (columns >> column_bits.bit_count()) + column

    own = flat(buffer, span(buffer) // threads, "local")
    return moved(_unrolled(body, set(find(accesses, ir.Var))), buffer, own, register)


def _without(index: Any, bits: int) -> Any:
    """With those bits taken out, and the others moved together."""
    places = (1 << n for n in reversed(range(bits.bit_length())) if bits >> n & 1)
    return functools.reduce(lambda x, place: x // (2 * place) * place + x % place, places, index)


def _unrolled(body: tirx.Stmt, variables: set[ir.Var]) -> Any:
    """Unless its indices are constants, nvcc keeps an array in memory."""

    def unrolled(loop: tirx.For) -> tirx.For:
        if loop.loop_var not in variables or loop.kind != tirx.ForKind.SERIAL:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)

    return tvm_ffi.structural_map(body, (tirx.For, unrolled))
