"""A candidate as a vector of numbers, read from its loop nests with no lowering.

After the version come a few numbers for the whole program, and then a row for each of its
costliest nests. Sizes are in the target's own units: vectors, registers, caches and threads. No
number depends on the name of a rule or a site. All are logarithms, and an unused row is zeros.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir, tirx

from metasched.cost.body import Body
from metasched.cost.nests import Nest, nests
from metasched.cost.streams import LINE_BYTES, Footprint, Memory
from metasched.ir.exprs import DIVISIONS, find
from metasched.ir.staging import partition
from metasched.ir.target import CpuTarget, GpuTarget, Target
from metasched.ir.workload import Workload, written_buffers
from metasched_runtime.signature import Array

FEATURES_VERSION = 2
"""The first element of every vector. Stored vectors of another version are not trained on."""

_ROWS, COLUMNS, _HEAD = 10, 65, 3
SIZE = _HEAD + _ROWS * COLUMNS
_WALKED_NESTS = 24
_LEAST, _SLIGHT = 2.0**-10, 0.1
_PAGE_BYTES = 4096
_GPU_KINDS = ("blockIdx", "vthread", "threadIdx")
# Rough costs in cycles, which a trained model corrects.
_ISSUED_A_CYCLE, _LATENCY, _QUOTIENT, _LAUNCH = 2, 4, 6, 1500
_L2_BYTES_A_CYCLE, _FAR_BYTES_A_CYCLE = 48, 16


@dataclass(frozen=True)
class _Units:
    vector_bytes: int = 16
    registers: int = 32
    l1: int = 32 << 10
    l2: int = 1 << 20
    threads: int = 1

    @classmethod
    def of(cls, target: Target) -> "_Units":
        if isinstance(target, CpuTarget):
            vectors = target.vector_bits // 8, target.vector_registers
            return cls(*vectors, target.l1_bytes, target.l2_bytes, target.threads)
        if isinstance(target, GpuTarget):
            return cls(registers=target.max_thread_registers, l1=target.max_static_shared_bytes)
        return cls(threads=target.threads)


def extract(workload: Workload, func: tirx.PrimFunc, target: Target) -> Array:
    early, timed = partition(workload, func)
    typical = dict(zip(func.params, workload.typical.values(), strict=False))
    found = sorted((n for top in timed for n in nests(top, typical)), key=lambda n: -n.iterations)
    packed = set().union(*map(written_buffers, early))
    given = zip(func.params, workload.arguments, strict=True)
    constants = {param for param, argument in given if argument.kind == "constant"} | packed
    walked, units = found[:_WALKED_NESTS], _Units.of(target)
    memory, cold = Memory(walked, {*func.params, *packed}), constants if workload.is_cold else ()
    rows = np.array([_row(nest, memory, units, cold) for nest in walked]).reshape(-1, COLUMNS)
    kept = rows[np.argsort(-rows[:, 0], kind="stable")[:_ROWS]]
    kept[:, 0] *= rows[:, 0].sum() / (kept[:, 0].sum() or 1)  # They stand for the others too.
    whole = [rows[:, 0].sum(), sum(map(_sure_flops, walked))]
    sizes = np.log2(np.append(whole, kept) + _LEAST)
    return np.pad(np.append(FEATURES_VERSION, sizes).astype(np.float32), (0, SIZE - 1 - sizes.size))


def is_current(features: Array) -> bool:
    return features.size == SIZE and features[0] == FEATURES_VERSION


def nest_rows(features: Array) -> Array:
    """A row for each of a candidate's costliest nests, or none if its features are outdated.

    All numbers are logarithms to base 2. The first is a rough count of the nest's cycles.
    """
    rows = (features[_HEAD:] if is_current(features) else features[:0]).reshape(-1, COLUMNS)
    return np.asarray(rows[rows.any(axis=1)])


def profile(features: Array) -> Array:
    """The mean of its nests' rows, by their cycles. Programs that run alike lie close."""
    rows = np.exp2(nest_rows(features), dtype=float)
    return np.asarray(rows[:, 0] @ np.log2(rows[:, 1:] + _SLIGHT) / (rows[:, 0].sum() or 1))


def cycles(features: Array) -> float:
    """A rough count, for one call."""
    return float(2.0 ** features[1])


def sure_flops(features: Array) -> float:
    """The operations in multiply-adds that every call must do, counted as float32's."""
    return float(2.0 ** features[2] - _LEAST)


def _sure_flops(nest: Nest) -> float:
    is_sure = not (nest.guarded or nest.is_conditional or any(x.is_open for x in nest.levels))
    if not is_sure or (nest.operations.plain, nest.operations.products) != (2, 1):
        return 0.0
    return float(2 * nest.iterations * nest.accesses[0][0].dtype.bits / 32)


def _row(nest: Nest, memory: Memory, units: _Units, cold: Collection[ir.Var]) -> list[float]:
    streams, operations = memory.streams[nest], nest.operations
    body = Body(nest, streams, units.vector_bytes)
    vectors, loads = body.copies * body.registers, body.loads

    # The cycles of one pass through the body, were each of these its only limit.
    fused = min(operations.products, operations.plain - operations.products)
    instructions = sum(operations) - operations.products - fused
    computing = vectors * (instructions + _QUOTIENT * operations.quotients) / _ISSUED_A_CYCLE
    loading = (loads.whole + loads.unaligned + loads.broadcast + loads.gathered) / _ISSUED_A_CYCLE
    is_scattered = bool(streams) and body.stride(streams[0]) > 1
    storing = body.results * (body.lanes if is_scattered else 1) / body.extent(body.summing)
    waiting = _LATENCY * vectors / body.results * bool(body.summing)
    issuing = _overlapped(computing, loading, storing, waiting, 1) * body.lanes.bit_count()
    busy = body.passes * issuing

    capacities = units.l1 / 2, units.l1, units.l2 / 4, units.l2, 8 * units.l2
    flows = [memory.traffic(nest, capacity) for capacity in capacities]
    missed = [sum(flow.nbytes for flow in own) for own in flows]
    fetched = sum(stream.footprints[0].nbytes for stream in streams if stream.buffer in cold)
    handed = sum(x.footprints[0].nbytes for x in streams if memory.is_handed_on(x.buffer))
    far = fetched + missed[3] * (memory.held() > units.l2 * units.threads)
    moving = missed[1] / _L2_BYTES_A_CYCLE, far / _FAR_BYTES_A_CYCLE
    working = _overlapped(busy, *moving)

    tasks, launches = _parallelism(nest)
    balance = tasks / (math.ceil(tasks / units.threads) * units.threads)
    launching = _LAUNCH * launches * (units.threads > 1) / memory.sharers(nest)
    cycles = 1 + working / (units.threads * balance) + launching
    return [
        cycles,
        *(each / issuing for each in (computing, loading, storing, waiting)),
        issuing,
        *operations,
        not isinstance(nest.store, tirx.BufferStore),
        *_registers(nest, body, units),
        *_loops(nest, body),
        *(each / working for each in (*missed, fetched, far, busy)),
        flows[3][0].nbytes / working if streams else 0,
        *(_mean_run(flows[n]) / _PAGE_BYTES for n in (1, 3)),
        memory.held() / units.l2,
        *_strides(nest, body, memory, units),
        tasks / units.threads,
        balance,
        launching / cycles,
        handed / working,
        units.threads * balance,
        *map(nest.extent_of, _GPU_KINDS),
    ]


def _overlapped(*cycles: float) -> float:
    """Work for different units goes on at once, though never perfectly."""
    return float(sum(each**3 for each in cycles) ** (1 / 3))


def _registers(nest: Nest, body: Body, units: _Units) -> list[float]:
    """How the body fills the vectors and the registers."""
    loads, vectors = body.loads, body.copies * body.registers
    live = body.results * bool(body.summing) + loads.hoisted + min(loads.whole, loads.broadcast)
    return [
        body.lanes * body.itemsize / units.vector_bytes,
        body.lanes * body.itemsize / units.vector_bytes / body.registers,
        body.lanes.bit_count(),
        body.results,
        body.results / units.registers,
        live / units.registers,
        loads.hoisted / units.registers,
        (loads.whole + loads.broadcast) / units.registers,
        *(n / vectors for n in (loads.whole, loads.broadcast, loads.gathered, loads.unaligned)),
        vectors * (1 + sum(nest.operations)),
    ]


def _loops(nest: Nest, body: Body) -> list[float]:
    """The loops round the body, and what they test."""
    levels = nest.levels
    tested = [n for n, level in enumerate(levels) if level.var in nest.guarded]
    indices = [indices for _, indices in nest.accesses[:4]]
    return [
        *(body.extent(body.loops[-n:][:1]) * (len(body.loops) >= n) for n in (1, 2)),
        body.extent(body.summing),
        nest.extent_of("unrolled") / body.copies,
        len(tested),
        any(n in tested for n in body.vectorized),
        any(n in tested for n in body.loops[-1:]),
        sum(level.is_open for level in levels),
        sum(level.hints for level in levels),
        len(find([indices, [x.iter_values for x in nest.bindings[-1:]]], DIVISIONS)),
    ]


def _strides(nest: Nest, body: Body, memory: Memory, units: _Units) -> list[float]:
    """How the innermost loop moves through memory."""
    streams = memory.streams[nest]
    if not streams:
        return [0.0] * 9
    store, inner = streams[0], body.loops[-1:]
    shared = [stream for stream in streams if not stream.private_from]
    steps = [abs(stream.strides[n]) * stream.itemsize for stream in shared for n in inner]
    depth = max(body.loops, default=-1) + 1
    touched = [stream.footprints[depth] for stream in shared]
    # Rows that lie a multiple of a page apart compete for the same few places in a cache.
    gaps = (abs(n) * s.itemsize for s in shared for n in s.strides[max(depth - 1, 0) :] if n)
    return [
        body.stride(store),
        body.is_aligned(store),
        bool(store.private_from),
        max(map(body.stride, streams[1:]), default=0),
        max(steps, default=0) / _PAGE_BYTES,
        sum(nbytes / max(run, LINE_BYTES) for nbytes, run in touched),
        max((math.gcd(gap, _PAGE_BYTES) for gap in gaps), default=0) / _PAGE_BYTES,
        memory.held(nest.levels[body.loops[-2]]) / units.l1 if len(body.loops) > 1 else 0,
        sum(stream.footprints[0].nbytes for stream in streams if stream.private_from) / units.l1,
    ]


def _parallelism(nest: Nest) -> tuple[int, int]:
    """The pieces that the threads share, and how many times a call starts them."""
    kinds = [level.kind for level in nest.levels]
    if "parallel" not in kinds:
        return 1, 0
    outside = nest.levels[: kinds.index("parallel")]
    return nest.extent_of("parallel"), math.prod(level.extent for level in outside)


def _mean_run(flows: Sequence[Footprint]) -> float:
    """The bytes that are fetched from one place before moving on. Prefetchers like many."""
    starts = sum(nbytes / run for nbytes, run in flows)
    return sum(nbytes for nbytes, _ in flows) / starts if starts else 0.0
