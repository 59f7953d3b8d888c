"""Lowering `NEXT_PANEL`, which marks the copy of a panel.

While the reduction after the copy runs, each of its steps fetches a little of what the copy will
read the next time.
"""

import math
from collections.abc import Iterator
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import CpuTarget, Target, constant, evaluate, find, substitute

from .prefetch_call import prefetch, with_prefetches

NEXT_PANEL = "prefetch_next_panel"

_LINE = 64
_MOST_LINES_A_STEP = 4

Nest = list[tirx.For]


def fetch_next_panels(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    if not isinstance(target, CpuTarget):
        return func
    nests, fetches = list(_nests(func.body, [])), dict[ir.Var, list[tirx.Stmt]]()
    for nest, store in nests:
        depth = next((n for n, loop in enumerate(nest) if NEXT_PANEL in loop.annotations), 0)
        users = [(each, x) for each, x in nests if _reads(x, store.buffer)] if depth else []
        if users and (steps := _steps(users[0][0][depth:])):
            found = _fetches(nest[:depth], nest[depth:], store, steps)
            fetches.setdefault(steps[-1].loop_var, []).extend(found)

    def with_fetches(loop: tirx.For) -> tirx.For:
        if not (own := fetches.get(loop.loop_var)):
            return loop
        body = tirx.stmt_seq(*own, loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    body = tvm_ffi.structural_map(func.body, (tirx.For, with_fetches)) if fetches else func.body
    return with_prefetches(func, body)


def _nests(node: tirx.Stmt, around: Nest) -> Iterator[tuple[Nest, tirx.BufferStore]]:
    if isinstance(node, tirx.BufferStore):
        yield around, node
    elif isinstance(node, tirx.For):
        yield from _nests(node.body, [*around, node])
    elif isinstance(node, tirx.SeqStmt):
        for child in node.seq:
            yield from _nests(child, around)
    elif isinstance(node, tirx.AttrStmt):
        yield from _nests(node.body, around)
    elif isinstance(node, tirx.IfThenElse):
        yield from _nests(node.then_case, around)


def _reads(store: tirx.BufferStore, buffer: ir.Var) -> bool:
    return any(load.source.same_as(buffer) for load in find(store.value, ir.TensorLoad))


def _steps(nest: Nest) -> Nest:
    """The loops around the register tile."""
    while nest and nest[-1].kind != tirx.ForKind.SERIAL:
        nest = nest[:-1]
    return nest


def _fetches(outer: Nest, copy: Nest, store: tirx.BufferStore, steps: Nest) -> list[tirx.Stmt]:
    loads = find(store.value, ir.TensorLoad)
    if not loads or not all(constant(loop.extent) for loop in (*outer[1:], *copy)):
        return []
    source, index = loads[0].source, loads[0].indices[0]
    if find(index, ir.TensorLoad) or (block := _block(index, copy)) is None:
        return []
    count, stride, length = (block[0], *(n * source.dtype.itemsize for n in block[1:]))
    start = substitute(index, {x.loop_var: x.min for x in copy} | _successors(outer))
    step: Any = 0
    for loop in steps:
        step = step * loop.extent + loop.loop_var
    total = tirx.max(math.prod(loop.extent for loop in steps), 1)
    pace = tirx.min((count * length + total - 1) // total, _MOST_LINES_A_STEP * _LINE)
    lines = -(-(constant(pace) or 1) // _LINE)
    offsets = (step * pace + line * _LINE for line in range(lines))
    if stride != length:
        offsets = (x // length * stride + x % length for x in offsets)
    return [prefetch(source, start, offset) for offset in offsets]


def _block(index: Any, copy: Nest) -> tuple[int, int, int] | None:
    """What the copy reads: a number of rows, their stride and their length, if it is that."""
    moves = [(evaluate(index, {x.loop_var: 1}) - evaluate(index, {}), x.extent) for x in copy]
    runs = [[1, 1]]
    for stride, extent in sorted((int(stride), int(n)) for stride, n in moves if stride):
        if stride != math.prod(runs[-1]):
            runs.append([stride, 1])
        runs[-1][1] *= extent
    if len(runs) > 2:
        return None
    (_, length), (stride, count) = runs[0], runs[1] if runs[1:] else (runs[0][1], 1)
    return count, stride, length


def _successors(loops: Nest) -> dict[ir.Var, Any]:
    """Their variables in the next iteration."""
    values, carry = {}, tirx.const(1, "int32")
    for loop in reversed(loops):
        value = loop.loop_var + carry
        values[loop.loop_var] = value if loop is loops[0] else value % loop.extent
        carry = value // loop.extent
    return values
