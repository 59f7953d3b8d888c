"""A word whose numbers lie side by side in an argument, as one load.

The back end can then turn an operand's words over in registers, as it does float32 numbers.
"""

from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from metasched.backends import is_barrier
from metasched.rules import CpuTarget, Target, constant, find

from .instructions import WORD_BITS
from .words import WORD, packed


def load_whole_words(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """Expects flattened buffers."""
    declared = [node.buffer for node in find(func.body, tirx.DeclBuffer)]
    stored = {store.buffer for store in find(func.body, tirx.BufferStore)}
    narrow = {x for x in declared if x.dtype.bits in (8, 16) and x not in stored}
    if not narrow or not isinstance(target, CpuTarget):
        return func
    views: dict[ir.Var, ir.Var] = {}

    def as_load(word: tirx.BitwiseOr) -> Any:
        if not (found := _place(word, narrow)):
            return word
        source, index = found
        if source not in views:
            views[source] = _as_words(source)
        return tirx.BufferLoad(views[source], [index])

    def declare(node: tirx.DeclBuffer) -> tirx.Stmt:
        if node.buffer not in views:
            return node
        return tirx.stmt_seq(node, tirx.DeclBuffer(views[node.buffer], data=node.data))

    body = tvm_ffi.structural_map(func.body, (tirx.BitwiseOr, as_load))
    return func.with_body(tvm_ffi.structural_map(body, (tirx.DeclBuffer, declare)))


def _place(word: tirx.BitwiseOr, narrow: set[ir.Var]) -> tuple[ir.Var, Any] | None:
    """Its buffer, and its index among that buffer's words."""
    loads, analyzer = find(word, ir.TensorLoad), sym.Analyzer()
    if not loads or (source := loads[0].source) not in narrow:
        return None
    width, first = WORD_BITS // source.dtype.bits, loads[0].indices[0]
    if len(loads) != width or not all(x.source.same_as(source) for x in loads):
        return None
    gaps = [constant(analyzer.simplify(x.indices[0] - first)) for x in loads]
    if gaps != list(range(width)) or not analyzer.can_prove(first % width == 0):
        return None
    plain = tvm_ffi.structural_map(word, (ir.Call, lambda x: x.args[0] if is_barrier(x) else x))
    is_word = tvm_ffi.structural_equal(analyzer.simplify(plain), analyzer.simplify(packed(loads)))
    return (source, analyzer.simplify(first // width)) if is_word else None


def _as_words(buffer: ir.Var) -> ir.Var:
    count = buffer.shape[0] // (WORD_BITS // buffer.dtype.bits)
    alignment = buffer.data_alignment
    return tirx.decl_buffer([count], WORD, buffer.name, data_alignment=alignment, layout=None)
