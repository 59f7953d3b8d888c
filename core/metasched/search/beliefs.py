"""What a search believes of programs that it has not measured: a speed, and how sure that is.

A cost model gives the first guess. A Gaussian process corrects it by the model's errors on
similar programs, and is unsure where none has been measured. Timings count as noisy, so a small
difference between two of them moves it little. Speeds are shares of the fastest so far.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from metasched.cost.features import profile
from metasched.language.trial import Candidate, Trial
from metasched_runtime.signature import Array

# Fitted to the errors of the trained model, on workloads that it had not seen.
_NOISE = 0.05
_SHARED, _BY_DECISIONS, _BY_LOOPS, _BY_BOTH = 0.03, 0.07, 0.2, 0.1
"""The spread of the errors that all programs share, and of those that like ones do."""
_DECISIONS_APART, _LOOPS_APART = 12, 14
"""The distances over which errors stay alike."""
_SLOW_SPREAD = 0.2
"""The share of those spreads that is left for a program that is predicted to be very slow."""

_MAX_TRIALS = 192
_PREDICTED = (0.02, 3.0)
_WORTH_A_TRIAL = 0.01


@dataclass(frozen=True)
class Forecast:
    """Of some candidates, in their order."""

    speeds: Array
    covariance: Array
    bar: float
    """What the best measured program is believed to do, which is less than its lucky timing."""

    @property
    def spreads(self) -> Array:
        return np.asarray(np.sqrt(np.maximum(np.diag(self.covariance), 1e-12)))

    @property
    def gains(self) -> Array:
        """By how much each can be expected to beat the best: its chance, times the margin."""
        leads = (self.speeds - self.bar - _WORTH_A_TRIAL) / self.spreads
        chances = np.array([math.erfc(-lead / math.sqrt(2)) / 2 for lead in leads])
        densities = np.exp(-(leads**2) / 2) / math.sqrt(2 * math.pi)
        return np.asarray(self.spreads * (leads * chances + densities))

    def once_measured(self, position: int) -> "Forecast":
        """With that one about to be timed, there is less to learn from those that are like it."""
        shared = self.covariance[position]
        learnt = np.outer(shared, shared) / (shared[position] + _NOISE**2)
        return Forecast(self.speeds, self.covariance - learnt, max(self.bar, self.speeds[position]))


def forecast(
    predict: Callable[[Sequence[Candidate]], Array],
    trials: Sequence[Trial],
    candidates: Sequence[Candidate],
) -> Forecast:
    """`predict` is the cost model's."""
    measured = _thinned(trials)
    everything, n = [*measured, *candidates], len(measured)
    latencies = np.array(list(measured.values()))
    timed = latencies.min() / latencies if n and latencies.min() < math.inf else np.zeros(n)
    guesses = _calibrated(np.asarray(predict(everything), float), timed)
    prior, errors = _covariance(everything, guesses), timed - guesses[:n]

    weights = np.linalg.solve(prior[:n, :n] + _NOISE**2 * np.eye(n), prior[:n])
    speeds = guesses + errors @ weights
    covariance = prior[n:, n:] - prior[n:, :n] @ weights[:, n:]
    return Forecast(speeds[n:], covariance, speeds[:n].max() if timed.any() else speeds.max())


def _thinned(trials: Sequence[Trial]) -> dict[Candidate, float]:
    """The fastest and the latest, so that the time stays bounded."""
    made = [(trial.candidate, trial.latency) for trial in trials if trial.candidate]
    if len(made) > _MAX_TRIALS:
        made = (
            sorted(made, key=lambda pair: pair[1])[: _MAX_TRIALS // 2] + made[-_MAX_TRIALS // 2 :]
        )
    return dict(made)


def _calibrated(predicted: Array, timed: Array) -> Array:
    """On the scale of the timings, which are those of the first few. The fast ones set it."""
    top = predicted.max()
    logs = np.log(np.maximum(predicted / top, 1e-3)) if top > 0 else np.zeros(len(predicted))
    if timed.any():
        logs += np.average(np.log(np.maximum(timed, 1e-9)) - logs[: len(timed)], weights=timed**2)
    return np.asarray(np.clip(np.exp(logs), *_PREDICTED))


def _covariance(candidates: Sequence[Candidate], guesses: Array) -> Array:
    decisions, loops = zip(*map(_coordinates, candidates), strict=True)
    columns: dict[object, int] = {}
    places = [[columns.setdefault(key, len(columns)) for key in own] for own in decisions]
    points = np.zeros((len(candidates), len(columns)))
    for point, place, own in zip(points, places, decisions, strict=True):
        point[place] = list(own.values())
    by_decisions = np.exp(-_squared_distances(points) / _DECISIONS_APART)
    by_loops = np.exp(-np.sqrt(_squared_distances(np.stack(loops))) / _LOOPS_APART)
    alike = _BY_DECISIONS**2 * by_decisions + by_loops * (_BY_LOOPS**2 + _BY_BOTH**2 * by_decisions)
    scales = _SLOW_SPREAD + (1 - _SLOW_SPREAD) * np.minimum(guesses, 1)
    return np.asarray(_SHARED**2 + np.outer(scales, scales) * alike)


@functools.lru_cache(maxsize=1024)
def _coordinates(candidate: Candidate) -> tuple[dict[object, float], Array]:
    return dict(_decided(candidate)), profile(candidate.features)


def _decided(candidate: Candidate) -> Iterator[tuple[object, float]]:
    """Values that differ lie apart, and sizes the more so the more doublings are between them."""
    for decision in (decision for decision in candidate.decisions if decision.choices > 1):
        site, value = decision.site, decision.value
        yield (site, str(value)), 0.8
        for position, part in enumerate(value if isinstance(value, tuple) else [value]):
            if not isinstance(part, str):
                yield (site, position), 0.5 * math.asinh(part)


def _squared_distances(points: Array) -> Array:
    squares = (points**2).sum(axis=1)
    return np.asarray(np.maximum(squares[:, None] + squares - 2 * points @ points.T, 0))
