"""Lowering the loop annotations that ask for prefetches.

With `PREFETCH`, the loop goes over the same stretch of an operand again and again. While it does,
the stretch that follows is fetched from memory, a little in each step of the reduction, so that no
pass waits. With `AHEAD`, each vector that a reduction loads fetches the line so many bytes on.
`NEXT_ROWS` marks a copy of some rows, and gives their count, stride and length in bytes.
"""

import math
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import CpuTarget, Target, constant, evaluate, find, substitute

from .prefetch_call import prefetch, with_prefetches

AHEAD = "prefetch_ahead"
NEXT_ROWS = "prefetch_next_rows"

_LINE = 64


def insert_prefetches(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    if not isinstance(target, CpuTarget):
        return func
    return with_prefetches(func, tvm_ffi.structural_map(func.body, (tirx.For, _prefetching)))


def _prefetching(loop: tirx.For) -> tirx.Stmt:
    if NEXT_ROWS in loop.annotations:
        return tirx.stmt_seq(_next_rows(loop, *map(int, loop.annotations[NEXT_ROWS])), loop)
    if AHEAD in loop.annotations:
        return _fetching_ahead(loop, int(loop.annotations[AHEAD]))
    if CpuTarget.PREFETCH not in loop.annotations:
        return loop
    nest, load = max(_streams(loop, [], loop.loop_var), key=_steps, default=([], None))
    while nest and nest[-1].kind != tirx.ForKind.SERIAL:
        nest.pop()
    if not nest or load is None:
        return loop
    inner = {each.loop_var: (constant(each.extent) or 1) - 1 for each in find(loop, tirx.For)}
    index, itemsize = load.indices[0], load.source.dtype.itemsize
    index = index.base if isinstance(index, tirx.Ramp) else index
    stretch = int(evaluate(index, inner)) - int(evaluate(index, {})) + 1
    step: Any = 0
    for each in nest:
        step = step * each.extent + each.loop_var
    start = substitute(index, {var: tirx.const(0, var.ty) for var in inner})
    steps = math.prod(constant(each.extent) or each.extent for each in nest)
    ahead = stretch * itemsize + step * ((stretch * itemsize + steps - 1) // steps)
    fetch = prefetch(load.source, start, ahead)

    def with_fetch(each: tirx.For) -> tirx.For:
        if not each.loop_var.same_as(nest[-1].loop_var):
            return each
        body = tirx.stmt_seq(fetch, each.body)
        return tirx.For(each.loop_var, each.min, each.extent, each.kind, body)

    return tvm_ffi.structural_map(loop, (tirx.For, with_fetch))


def _fetching_ahead(outer: tirx.For, distance: int) -> tirx.For:
    loops = find(outer.body, tirx.For)
    lanes = {x.loop_var: tirx.const(0, x.loop_var.ty) for x in loops if _is_lanes(x)}

    def with_fetches(loop: tirx.For) -> tirx.For:
        if _is_lanes(loop) or not all(map(_is_lanes, find(loop.body, tirx.For))):
            return loop
        kept = set(find([x.indices for x in find(loop.body, tirx.BufferStore)], ir.Var))
        steps = {x.loop_var for x in loops} - kept
        fetches = []
        for load in dict.fromkeys(find(loop.body, ir.TensorLoad)):
            index, moving = load.indices[0], set(find(load.indices, ir.Var))
            is_vector = isinstance(index, tirx.Ramp) or not moving.isdisjoint(lanes)
            if is_vector and moving & steps and load.source.scope() == "global":
                start = index.base if isinstance(index, tirx.Ramp) else substitute(index, lanes)
                fetches.append(prefetch(load.source, start, distance))
        body = tirx.stmt_seq(*fetches, loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body) if fetches else loop

    return tvm_ffi.structural_map(outer, (tirx.For, with_fetches))


def _next_rows(copy: tirx.For, count: int, stride: int, length: int) -> tirx.Stmt:
    load, *_ = find(copy, ir.TensorLoad)
    start = substitute(load.indices[0], {x.loop_var: x.min for x in find(copy, tirx.For)})
    row = ir.Var("row", "int32")
    lines = (prefetch(load.source, start, row * stride + n) for n in range(0, length, _LINE))
    first = tirx.const(count, "int32")
    return tirx.For(row, first, first, tirx.ForKind.SERIAL, tirx.stmt_seq(*lines))


def _is_lanes(loop: tirx.For) -> bool:
    return bool(loop.kind == tirx.ForKind.VECTORIZED)


def _streams(
    node: tirx.Stmt, around: list[tirx.For], repeat: ir.Var
) -> list[tuple[list[tirx.For], Any]]:
    """The loads from global memory that `repeat` does not move, each with the loops around it."""
    if isinstance(node, tirx.For):
        is_regular = constant(node.extent) or node.loop_var.same_as(repeat)
        return _streams(node.body, [*around, node], repeat) if is_regular else []
    if isinstance(node, tirx.SeqStmt):
        return [stream for child in node.seq for stream in _streams(child, around, repeat)]
    if isinstance(node, tirx.AttrStmt):
        return _streams(node.body, around, repeat)
    return [
        (list(around), load)
        for load in find(node, ir.TensorLoad)
        if load.source.scope() == "global" and repeat not in set(find(load.indices, ir.Var))
    ]


def _steps(stream: tuple[list[tirx.For], Any]) -> int:
    return math.prod(constant(loop.extent) or 1 for loop in stream[0])
