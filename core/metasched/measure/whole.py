"""Checking and timing a linked model. This runs in a worker."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from metasched.errors import WrongResult
from metasched.ir.arrays import aligned
from metasched.ir.model import Model, Variant
from metasched.ir.signature import Array, Signature
from metasched.measure.builder import Builder
from metasched.measure.fence import misaligned, perturb_heap
from metasched.measure.reference import poisoned
from metasched.measure.timing import calls_for

_MIN_SAMPLES = 5


@dataclass(frozen=True)
class Verdict:
    error: float
    """The largest difference from the source framework, as a share of the output's range."""
    latencies: list[float]
    """Of each variant. Empty if it was not timed."""


def examine(builder: Builder, model: Model, files: Mapping[str, Path], seconds: float) -> Verdict:
    """Raise `WrongResult` unless it reproduces every example. Then time it, given `seconds`."""
    perturb_heap()
    signatures = [Signature(variant.arguments) for variant in model.variants]
    executables = builder.backend.open_linked(files, signatures, asdict(builder.target))
    error, latencies = 0.0, []
    for variant, executable in zip(model.variants, executables, strict=True):
        run = executable.prepare(())
        for example in variant.examples:
            values = _values(variant, example)
            run(*map(executable.adapt, values))
            error = max(error, _compare(model, variant, example, values))
        if seconds:
            values = [aligned(value) for value in values]
            timer = executable.timer(run, list(map(executable.adapt, values)))
            calls, end = calls_for(timer(1)), time.perf_counter() + seconds / len(executables)
            samples: list[float] = []
            while len(samples) < _MIN_SAMPLES or time.perf_counter() < end:
                samples.append(timer(calls) / calls)
            latencies.append(statistics.median(samples))
            _compare(model, variant, example, values)  # A race may show only now.
    return Verdict(error, latencies)


def _values(variant: Variant, example: Mapping[str, Array]) -> list[Array]:
    return [
        poisoned(misaligned(np.zeros(a.shape, a.dtype)), 0xFF)
        if a.kind == "output"
        else misaligned(example[a.name])
        for a in variant.arguments
    ]


def _compare(
    model: Model, variant: Variant, example: Mapping[str, Array], values: Sequence[Array]
) -> float:
    worst = 0.0
    for argument, value in zip(variant.arguments, values, strict=True):
        if argument.kind != "output":
            continue
        error = _relative_error(value, example[argument.name])
        if error > model.tolerance:
            raise WrongResult(
                f"for {variant.label}, the output '{argument.name}' differs from "
                f"{model.framework}'s by {error:.2g} of its range. {model.tolerance:g} is allowed."
            )
        worst = max(worst, error)
    return worst


def _relative_error(actual: Array, expected: Array) -> float:
    """Infinite unless shapes, integers, infinities and NaN are all the same."""
    if actual.shape != expected.shape or expected.dtype.kind in "iub":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    actual, expected = actual.astype("f8"), expected.astype("f8")
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    actual, expected = actual[finite], expected[finite]
    difference = np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf).max(initial=0)
    # The range takes in zero, or an output of nearly equal values would allow no rounding at all.
    spread = expected.max(initial=0) - expected.min(initial=0)
    return float(difference and (difference / spread if spread else np.inf))
