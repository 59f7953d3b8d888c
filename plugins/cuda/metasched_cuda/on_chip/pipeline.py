"""A pipeline that fetches tiles ahead of their use, with one barrier for each iteration.

    for k in range(n):          for k in range(ahead):
        fetch(k)         ->         fetch(k) if k < n
        compute(k)              for k in range(n):
                                    wait for this thread's copies of tile k; barrier
                                    fetch(k + ahead) if that is < n
                                    wait for TMA's copies of tile k
                                    compute(k)

The tiles form a ring. The barrier both publishes tile `k` and frees the place of the next fetch.
That is the place of tile `k - 1`, or with wgmma, which is still at work on that one, of `k - 2`.
A commit of no copies still counts, so `n` may be short or open.
"""

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import GpuTarget, find, substitute

from . import boxes, ptx
from .async_copies import asynchronous
from .offsets import flat, moved, span
from .products import has_unawaited, one_behind
from .shared_layouts import has_descriptors

STAGES = GpuTarget.FETCH_AHEAD


def pipelined(body: tirx.Stmt) -> Any:
    change = (tirx.For, lambda loop: _pipeline(loop) if STAGES in loop.annotations else loop)
    return tvm_ffi.structural_map(body, change)


def _pipeline(loop: tirx.For) -> tirx.Stmt:
    stages, k, is_wgmma = int(loop.annotations[STAGES]), loop.loop_var, has_unawaited(loop)
    ahead = stages - 1 - is_wgmma
    rings, fetches, compute = _in_rings(loop, stages)
    if ahead < 1 or not rings:
        raise ValueError(f"{STAGES} must be {2 + is_wgmma} or more, on a loop that fills tiles")
    barrier = ptx.barrier(rings[0])
    in_bulk = [x for x in fetches if boxes.is_box(x)]
    by_threads = [asynchronous(x) for x in fetches if not boxes.is_box(x)]
    arrivals = boxes.Arrivals(in_bulk, stages, k)
    commit = [ptx.instruction("cp.async.commit_group")] if by_threads else []
    wait = [ptx.instruction(f"cp.async.wait_group {ahead - 1}")] if by_threads else []
    after: list[tirx.Stmt] = []
    wait += [ptx.proxy_fence()] if by_threads and has_descriptors(loop) else []
    if is_wgmma:
        compute, after = one_behind(compute)
        after.append(barrier)  # Other buffers may then take the rings' place.

    def fetch(at: Any) -> list[tirx.Stmt]:
        # Each has its own test, since TVM cannot put a barrier between two under one.
        each = _at([*arrivals.fetch, *by_threads], k, at)
        return [*(tirx.IfThenElse(at < loop.extent, x, None) for x in each), *commit]

    iteration = *wait, barrier, *fetch(k + ahead), *arrivals.wait, *compute
    first, is_rolled = ir.Var("first", k.ty), is_wgmma or "disable_unroll" in loop.annotations
    return tirx.stmt_seq(
        *map(tirx.AllocBuffer, rings),
        *arrivals.set_up,
        barrier,  # The rings may lie in memory that was in use until now.
        _repeat(first, ahead, fetch(first), {}),
        # A copy of wgmma's iteration saves nothing, and is more code for a short kernel to load.
        _repeat(k, loop.extent, iteration, {"disable_unroll": True} if is_rolled else {}),
        *after,
    )


def _in_rings(loop: tirx.For, stages: int) -> tuple[list[ir.Var], list[Any], list[Any]]:
    """A ring for each of the loop's tiles, the statements that fill them, and the others."""
    parts = list(getattr(loop.body, "seq", ()))
    tiles = [x.buffer for x in parts if _is_tile(x)]
    rings = [flat(tile, stages * span(tile)) for tile in tiles]
    parts = [x for x in parts if not _is_tile(x)]
    for tile, ring in zip(tiles, rings, strict=True):
        start = loop.loop_var % stages * span(tile)
        parts = [moved(part, tile, ring, start.__add__) for part in parts]
    fetches, compute = list[Any](), list[Any]()
    for part in parts:
        is_fetch = not set(rings).isdisjoint(x.buffer for x in find(part, tirx.BufferStore))
        (fetches if is_fetch else compute).append(part)
    return rings, fetches, compute


def _is_tile(statement: tirx.Stmt) -> bool:
    return isinstance(statement, tirx.AllocBuffer) and statement.buffer.scope().startswith("shared")


def _at(statements: list[tirx.Stmt], k: ir.Var, at: Any) -> Any:
    """A copy for iteration `at`, with variables of its own."""
    defined = [x.loop_var for x in find(statements, tirx.For)]
    defined += [x.var for x in find(statements, tirx.Let)]
    return substitute(statements, {var: ir.Var(var.name, var.ty) for var in defined} | {k: at})


def _repeat(var: ir.Var, count: Any, parts: Sequence[tirx.Stmt], marks: Any) -> tirx.For:
    zero, body = tirx.IntImm(var.ty, 0), tirx.stmt_seq(*parts)
    return tirx.For(var, zero, zero + count, tirx.ForKind.SERIAL, body, annotations=marks)
