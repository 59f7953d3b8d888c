"""A program that keeps the multiply-add units of every thread full, from the first cache."""

import functools

from tvm import s_tir, te

from metasched import Workload
from metasched.rules import CpuTarget

_ROUNDS, _TERMS = 1 << 17, 256
_CHAINS = 12
"""Enough to hide the latency of two units, and few enough for 16 registers."""


@functools.cache
def peak_program(target: CpuTarget) -> Workload:
    shape = target.threads, _CHAINS, target.lanes("float32")
    x, y = te.placeholder(shape, name="x"), te.placeholder((_TERMS,), name="y")
    k = te.reduce_axis((0, _ROUNDS), "k")
    sums = te.compute(shape, lambda *i: te.sum(x(*i) * y[k % _TERMS], k), "sums")
    sch = s_tir.Schedule(te.create_prim_func([x, y, sums]))
    block = sch.get_sblock("sums")
    threads, chains, lanes, rounds = sch.get_loops(block)
    sch.reorder(rounds, chains, lanes)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), threads, preserve_unit_loops=True)
    sch.parallel(threads)
    sch.unroll(chains)
    sch.vectorize(lanes)
    sch.decompose_reduction(block, rounds)
    return Workload.of(sch.mod["main"], name="the peak")
