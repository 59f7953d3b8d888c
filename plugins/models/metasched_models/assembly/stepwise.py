"""Timing each kernel inside its model, where it meets the caches as it will in use.

The kernels are called one by one, on the memory that the linked model would give them. This runs
in a worker.
"""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from metasched import Array, aligned, empty
from metasched.backends import Builder, Built
from metasched.searching import Timer
from metasched.sizes import value_of

from ..variants import Call, Variant
from .memory import share_scratch
from .weights import WeightFiles

_MIN_ROUNDS = 4


def time_lineups(
    builder: Builder,
    variant: Variant,
    lineups: Sequence[Sequence[Built]],
    weights: WeightFiles,
    seconds: float,
) -> list[list[float]]:
    """For each choice of a kernel for every task: the seconds that each task takes in one run."""
    memory = _memory(variant, lineups[0])
    open_once = functools.cache(builder.open)

    @functools.cache
    def timer(call: Call, built: Built) -> Timer:
        executable, signature = open_once(built), built.signature
        run: Callable[..., object] = executable.prepare(weights.constants(call, signature))
        sizes = {
            size.name: value_of(call.sizes[size.name], variant.sizes) for size in signature.sizes
        }
        values = [
            executable.adapt(np.ndarray(a.at(sizes).shape, a.dtype, memory[name]))
            for kind in ("input", "output")
            for name, a in call.tensors(signature.arguments)
            if a.kind == kind
        ]
        return executable.timer(run, [*sizes.values(), *values])

    timers = [[timer(call, lineup[call.task]) for call in variant.calls] for lineup in lineups]
    rounds: list[list[list[float]]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < end:
        rounds.append([[each(1) for each in lineup] for lineup in timers])
    tasks = [call.task for call in variant.calls]
    times = np.median(rounds[1:], 0)
    return [np.bincount(tasks, row, len(lineups[0])).tolist() for row in times]


def _memory(variant: Variant, kernels: Sequence[Built]) -> dict[str, Array]:
    offsets, size = share_scratch(variant, [built.signature for built in kernels])
    scratch = empty(value_of(size, variant.sizes), "uint8")
    memory = {k: aligned(x).reshape(-1).view(np.uint8) for k, x in variant.examples[0].items()}
    within = {name: (scratch, offset) for name, offset in offsets.items()}
    within |= {name: (memory[cache], offset) for name, (cache, offset) in variant.tails.items()}
    return memory | {name: x[value_of(at, variant.sizes) :] for name, (x, at) in within.items()}
