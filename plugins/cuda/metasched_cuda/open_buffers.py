"""Getting a function with open sizes through TVM's pass that shrinks buffers.

That pass finds the part of each buffer that is touched. Where an open size cuts the last tile
short, it gets `min(size, tile)` or loses its way, and a kernel's own memory must have a fixed size.
"""

import tvm_ffi
from tvm import ir, s_tir, tirx

from metasched.backends import size_params, with_ends_hidden
from metasched.rules import Reject, constant, find, steps_in, substitute

_HUGE = 1 << 30


def ready_to_shrink(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Its shared and local buffers will be whole tiles. The global ones become parameters."""
    if not size_params(func) and not steps_in(func.body):
        return func
    func = with_ends_hidden(_with_thread_reductions_lowered(func))
    own = [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    unbounded = {buffer: _unbounded(buffer) for buffer in own if _is_open_on_chip(buffer)}
    body = substitute(tvm_ffi.structural_map(func.body, (s_tir.SBlock, _on_chip_only)), unbounded)
    workspaces = [buffer for buffer in own if buffer.scope() == "global"]
    return tirx.PrimFunc([*func.params, *workspaces], body, attrs=func.attrs)


def _with_thread_reductions_lowered(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM silently passes over one whose indices it cannot follow, and the threads would race."""
    func = s_tir.transform.LowerCrossThreadReduction()(ir.IRModule({"main": func}))["main"]
    threads = {x.loop_var for x in find(func.body, tirx.For) if x.thread_binding is not None}
    for realize in find(func.body, s_tir.SBlockRealize):
        axes = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        steps = [value for axis, value in axes if axis.iter_type == tirx.IterVar.CommReduce]
        if realize.block.init is not None and threads.intersection(find(steps, ir.Var)):
            raise Reject("TVM cannot reduce across threads over these open axes")
    return func


def _on_chip_only(block: s_tir.SBlock) -> s_tir.SBlock:
    kept = [buffer for buffer in block.alloc_buffers if buffer.scope() != "global"]
    if len(kept) == len(block.alloc_buffers):
        return block
    return s_tir.SBlock(
        block.iter_vars,
        block.reads,
        block.writes,
        block.name_hint,
        block.body,
        block.init,
        kept,
        block.match_buffers,
        block.annotations,
    )


def _is_open_on_chip(buffer: ir.Var) -> bool:
    return buffer.scope() != "global" and None in map(constant, buffer.shape)


def _unbounded(buffer: ir.Var) -> ir.Var:
    shape = [tirx.const(constant(extent) or _HUGE, extent.ty) for extent in buffer.shape]
    return tirx.decl_buffer(shape, buffer.dtype, buffer.name, scope=buffer.scope(), layout=None)
