"""Binding whatever the other rules have left to GPU threads."""

import math

from tvm import ir, tirx

from metasched.backends import size_params
from metasched.rules import (
    Block,
    Choice,
    GpuTarget,
    Loop,
    Rule,
    Schedule,
    Space,
    divisors,
    find,
    steps_in,
)

from .serial import bind_independent_axes, has_ordered_steps

_VECTOR_BYTES = 16
_BUSY_THREADS = 256  # For each multiprocessor.
_THREADS = {32: 1, 64: 2, 128: 4, 256: 6, 512: 2, 1024: 1}


class BindThreads(Rule):
    """Give a block that no rule has bound a kernel of its own, with a thread for each result.

    Where an elementwise block has results to spare, a thread takes a vector of them.
    """

    name = "bind-threads"

    def finish(self, sch: Schedule, block: Block) -> None:
        loops = sch.loops(block)
        if not isinstance(sch.target, GpuTarget) or any(map(is_bound, loops)):
            return
        if steps_in(block.node):
            sch.decline("this recurrence has no tiles, so it runs on a single thread", warn=True)
        if has_ordered_steps(block.node):
            bind_independent_axes(sch, block)
            return
        independent = _independent_loops(sch, block) or [
            sch.add_unit_loop(loops[0] if loops else block)
        ]
        if len(widths := _widths(sch, block, math.prod(map(sch.extent, independent)))) > 1:
            lanes = sch.sample("lanes", Choice(widths, widths.values()))
            if lanes > 1:
                independent[-1], vector = sch.split(independent[-1], [None, lanes])
                sch.annotate(vector, GpuTarget.VECTOR_ACCESSES, 1)
        results = math.prod(map(sch.extent, independent))
        if any(loop.extent is None for loop in independent):
            results = max(results, sch.target.warp_size)  # Other calls may have far more.
        counts = {n: weight for n, weight in _THREADS.items() if n < 2 * results} or {results: 1}
        threads = sch.sample("threads", Choice(counts, counts.values()))
        outer, inner = sch.split(sch.fuse(*independent), [None, threads])
        sch.bind(outer, "blockIdx.x")
        sch.bind(inner, "threadIdx.x")


PLAIN = Space("plain", "cuda", (BindThreads(),))
"""The original loops, with threads for the results. It is the standard for other schedules."""


def is_bound(loop: Loop) -> bool:
    return bool(loop.node.kind == tirx.ForKind.THREAD_BINDING)


def _widths(sch: Schedule, block: Block, results: int) -> dict[int, float]:
    """A weight for each number of neighbouring results that one thread could store at once."""
    info = sch.info(block)
    if not info or info.is_reduction or not (loops := sch.axis_loops(block)):
        return {}
    last = len(info.axes) - 1
    if (
        loops[last] != sch.loops(block)[-1]
        or info.axes[last].is_open
        or info.write.stride(last) != 1
    ):
        return {}
    assert isinstance(sch.target, GpuTarget)
    runs = [info.write, *(read for read in info.reads if read.stride(last) == 1)]
    widest = math.gcd(_VECTOR_BYTES // min(run.itemsize for run in runs), info.axes[last].extent)
    ideal = min(max(results / (sch.target.multiprocessors * _BUSY_THREADS), 1), widest)
    return {n: min(n / ideal, ideal / n) ** 2 for n in divisors(widest)}


def _is_rectangular(sch: Schedule, loop: Loop) -> bool:
    """Whether its extent is the same in each iteration of the loops around it."""
    return set(find(loop.node.extent, ir.Var)).issubset(size_params(sch.func))


def _independent_loops(sch: Schedule, block: Block) -> list[Loop]:
    """The loops over the block's results, moved outermost. None where it shares its nest."""
    loops = sch.loops(block)
    is_plain = all(loop.is_serial and _is_rectangular(sch, loop) for loop in loops)
    if loops != sch.own_loops(block) or not is_plain:
        return []
    is_spatial = [axis.iter_type == tirx.IterVar.DataPar for axis in block.node.iter_vars]
    spatial = [
        loop
        for loop, axes in sch.loop_axes(block).items()
        if axes and all(is_spatial[axis] for axis in axes)
    ]
    if spatial != loops[: len(spatial)]:
        sch.reorder(*spatial, *(loop for loop in loops if loop not in spatial))
    return spatial
