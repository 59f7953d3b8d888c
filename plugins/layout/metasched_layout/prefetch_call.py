"""The statement that fetches one cache line."""

from typing import Any

from tvm import ir, tirx

_NAME = "metasched_prefetch"
# LLVM takes its own intrinsic for a write to that address, and then stores every accumulator in
# every step of the loop around it. The call's attribute says that it touches no visible memory.
_DEFINITION = f"""
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
define linkonce_odr hidden i32 @{_NAME}(ptr %line) alwaysinline nounwind {{
  call void @llvm.prefetch.p0(ptr %line, i32 0, i32 2, i32 1) memory(inaccessiblemem: readwrite)
  ret i32 0
}}
"""


def prefetch(buffer: ir.Var, index: Any, ahead: Any) -> tirx.Stmt:
    """Into the L2 cache. Past the operand's end may lie nothing at all: it never faults."""
    address = tirx.call_intrin("handle", "tirx.address_of", tirx.BufferLoad(buffer, [index]))
    address = tirx.call_intrin("handle", "tirx.handle_add_byte_offset", address, ahead)
    return tirx.Evaluate(tirx.call_extern("int32", _NAME, address))


def with_prefetches(func: tirx.PrimFunc, body: tirx.Stmt) -> tirx.PrimFunc:
    """With a new body, which may hold such statements."""
    if body.same_as(func.body):
        return func
    definition = ir.StringImm(_DEFINITION)
    return func.with_body(tirx.AttrStmt(0, "pragma_import_llvm", definition, body))
