"""Threads for the blocks that TVM's primitives refuse, since some of their steps go in order."""

import math
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from metasched.rules import Block, Rewriter, Scatter, Schedule, Segments, steps_in

_THREADS = 128


def has_ordered_steps(block: s_tir.SBlock) -> bool:
    return bool(Scatter.of(block) or Segments.of(block) or steps_in(block))


def bind_independent_axes(sch: Schedule, block: Block) -> None:
    """Each thread takes one index of those, and all the steps along the others."""
    node, rewriter = block.node, Rewriter(sch.func, block.node)
    is_free = {x.var: x.iter_type == tirx.IterVar.DataPar for x in node.iter_vars}
    free = [x for x in node.iter_vars if is_free[x.var]]
    count = math.prod((x.dom.extent for x in free), start=rewriter.index(1))
    threads = _THREADS if free else 1
    outer, inner = ir.Var("block", count.ty), ir.Var("thread", count.ty)
    values = {x.var: ir.Var("step", x.var.ty) for x in node.iter_vars if not is_free[x.var]}
    rest = number = outer * threads + inner
    for axis in reversed(free):
        values[axis.var], rest = rest % axis.dom.extent, rest // axis.dom.extent
    for buffer in node.alloc_buffers:  # A thread's own memory is small.
        rewriter.declare(buffer)
    body = tvm_ffi.structural_map(node.body, (tirx.For, _rolled)) if steps_in(node) else node.body
    bare = s_tir.SBlock(node.iter_vars, node.reads, node.writes, node.name_hint, body)
    nest = s_tir.SBlockRealize([values[x.var] for x in node.iter_vars], number < count, bare)
    for axis in (x for x in reversed(node.iter_vars) if not is_free[x.var]):
        nest = tirx.For(values[axis.var], axis.dom.min, axis.dom.extent, tirx.ForKind.SERIAL, nest)
    nest = _bound(inner, rewriter.index(threads), "threadIdx.x", nest)
    rewriter.nest(_bound(outer, (count + (threads - 1)) // threads, "blockIdx.x", nest))
    sch.rewrite(rewriter.finish())


def _rolled(loop: tirx.For) -> tirx.For:
    """nvcc would unroll it to keep the weights in registers, and run out of those."""
    marks = {"disable_unroll": True}
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, None, marks)


def _bound(var: ir.Var, extent: Any, tag: str, body: tirx.Stmt) -> tirx.For:
    thread = tirx.IterVar(None, ir.Var(tag, var.ty), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(var, tirx.const(0, var.ty), extent, tirx.ForKind.THREAD_BINDING, body, thread)
