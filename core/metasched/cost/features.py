"""A candidate as a vector of numbers, read from its loop nests and decisions with no lowering.

The vector describes the two busiest nests in full, then the whole program, then the decisions.
A new feature goes last, since the store pads older and shorter vectors with zeros.
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np
from tvm import ir, s_tir, tirx

from metasched.cost.nests import Nest, Walk, nests
from metasched.ir.exprs import constant, find, is_call
from metasched.ir.staging import partition
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.sampler import Decision
from metasched_runtime.signature import Array

VERSION = 1
"""The first element of every vector. Stored vectors of another version are not trained on."""

_CAPACITIES = (1 << 11, 1 << 14, 1 << 15, 1 << 18, 1 << 20, 1 << 23)
_DETAILED_NESTS = 2
_WALKED_NESTS = 6
_DETAILED_WALKS = 3
_DECISION_SLOTS = 48
_KINDS = ("parallel", "vectorized", "unrolled", "blockIdx", "vthread", "threadIdx")


def extract(
    workload: Workload, func: tirx.PrimFunc, decisions: Sequence[Decision], target: Target
) -> Array:
    _, timed = partition(workload, func)
    typical = dict(zip(func.params, workload.typical.values(), strict=False))
    found = sorted((n for top in timed for n in nests(top, typical)), key=lambda n: -n.iterations)
    walks = [nest.walks() for nest in found[:_WALKED_NESTS]]
    pairs = zip(found, walks[:_DETAILED_NESTS], strict=False)
    described = [_nest_features(*pair, target) for pair in pairs]
    described += [[0.0] * len(described[0])] * (_DETAILED_NESTS - len(described))
    sizes = [*np.concatenate(described), *_program_features(found, len(timed), target)]
    later = _fusion_features(found, walks, timed)
    return np.concatenate([[VERSION], _logs(sizes), _hashed(decisions), _logs(later)], dtype="f")


def _logs(sizes: Sequence[float]) -> Array:
    return np.log2(np.add(sizes, 2.0**-10))


def is_current(features: Array) -> bool:
    return features.size > 0 and features[0] == VERSION


def _nest_features(nest: Nest, walks: Sequence[Walk], target: Target) -> list[float]:
    levels = nest.levels
    extents = np.array([level.extent for level in levels], float)
    is_vector = np.array([level.kind == "vectorized" for level in levels], bool)
    is_unrolled = np.array([level.kind == "unrolled" for level in levels], bool)
    serial = [i for i, level in enumerate(levels) if level.kind == "serial" and level.extent > 1]
    inner = serial[-1] if serial else None
    # The straight-line code inside the innermost real loop.
    in_body = is_unrolled & (np.arange(len(levels)) > (-1 if inner is None else inner))
    bodies = extents[in_body].prod()
    summing = ~walks[0].moves if walks else np.zeros(len(levels), bool)
    last_spatial = max((i for i in serial if not summing[i]), default=-1)

    features = [
        nest.iterations,
        _instructions(nest),
        *(nest.extent_of(kind) for kind in _KINDS),
        _balance(nest, target),
        len(serial),
        0 if inner is None else extents[inner],
        extents[serial[-2]] if len(serial) > 1 else 0,
        extents[serial].prod(),
        bodies,
        extents[last_spatial + 1 :][summing[last_spatial + 1 :]].prod(),  # Summed in registers.
        sum(extents[in_body & walk.moves].prod() for walk in walks[1:]) / bodies,  # Loads each.
        nest.is_guarded,
        sum(is_call(call, "if_then_else") for call in find(nest.store, ir.Call)),
    ]
    for walk in walks[:_DETAILED_WALKS]:
        features += [
            extents[in_body & walk.moves].prod(),
            walk.strides[is_vector].max(initial=0),
            walk.strides[in_body].max(initial=0) * walk.itemsize,
            0 if inner is None else walk.strides[inner] * walk.itemsize,
            walk.footprints[last_spatial + 1],
            walk.footprints[max(last_spatial, 0)],
        ]
    features += [0.0] * 6 * (_DETAILED_WALKS - len(walks[:_DETAILED_WALKS]))
    return [*features, *(_traffic(walks, extents, size) / nest.iterations for size in _CAPACITIES)]


def _traffic(walks: Sequence[Walk], extents: Array, capacity: int) -> float:
    """The bytes that enter a cache of this capacity, were it perfectly managed."""
    if not walks:
        return 0.0
    fits = sum(walk.footprints for walk in walks) <= capacity
    depth = max(0, int(np.argmax(fits)) - 1)  # One loop further out, what it reuses still stays.
    return float(sum(walk.footprints[depth] for walk in walks) * extents[:depth].prod())


def _program_features(found: Sequence[Nest], passes: int, target: Target) -> list[float]:
    costs = [_instructions(nest) / (target.threads * _balance(nest, target)) for nest in found]
    scalar = sum(nest.iterations for nest in found if nest.extent_of("vectorized") == 1)
    code = sum(nest.extent_of("unrolled") for nest in found)
    return [len(found), passes, sum(costs), sum(costs[1:]), scalar, code]


def _fusion_features(
    found: Sequence[Nest], walks: Sequence[Sequence[Walk]], timed: Sequence[tirx.Stmt]
) -> list[float]:
    """What tells placements apart: work done again, and data that falls out of each cache."""
    arithmetic = loads = 0.0
    traffic = np.zeros(len(_CAPACITIES))
    for nest, own in zip(found, walks, strict=False):
        extents = np.array([level.extent for level in nest.levels], float)
        arithmetic += _instructions(nest) * nest.operations
        loads += _instructions(nest) * len(find(nest.store, ir.TensorLoad))
        traffic += [_traffic(own, extents, size) for size in _CAPACITIES]
    buffers = (buffer for block in find(timed, s_tir.SBlock) for buffer in block.alloc_buffers)
    working_set = sum(
        math.prod(constant(extent) or 1 for extent in buffer.shape) * buffer.dtype.bits / 8
        for buffer in buffers
        if buffer.scope() == "global"
    )
    return [arithmetic, loads, arithmetic + loads, working_set, *traffic]


def _instructions(nest: Nest) -> float:
    return nest.iterations / nest.extent_of("vectorized")


def _balance(nest: Nest, target: Target) -> float:
    """The share of the threads' time that goes into work."""
    tasks = nest.extent_of("parallel")
    return tasks / (math.ceil(tasks / target.threads) * target.threads)


def _hashed(decisions: Sequence[Decision]) -> Array:
    """Decisions in fixed slots, so that the model sees even those that leave no mark on a loop."""
    slots = np.zeros(_DECISION_SLOTS)
    for decision in decisions:
        parts = decision.value if isinstance(decision.value, tuple) else (decision.value,)
        for position, part in enumerate(parts if decision.choices > 1 else ()):
            key = f"{decision.site}/{position}/{part if isinstance(part, str) else ''}"
            amount = 1 if isinstance(part, str) else math.log2(1 + abs(part))
            slots[zlib.crc32(key.encode()) % _DECISION_SLOTS] += amount
    return slots
