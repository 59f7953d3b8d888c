"""How well a model ranks the programs of a family, or a processor, that it was not trained on."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from .samples import Sample
from .trees import FROM_NOTHING, Trees

_FEW = 4


@dataclass(frozen=True)
class Judgement:
    """The last three are speed-ups over the default, as geometric means over the workloads."""

    left_out: str
    workloads: int
    correlation: float
    """Spearman's, between estimates and timings, as a mean over the workloads."""
    first: float
    """Of the model's first choice, taken with no timing."""
    few: float
    """Of the fastest of the default and the model's first four."""
    best: float
    """Of the fastest that was timed."""


def judge(samples: Sequence[Sample]) -> list[Judgement]:
    """One for each family and for each processor, where there is another to train on."""
    return [
        _judged(name, samples, kind)
        for kind in (attrgetter("family"), attrgetter("processor"))
        for names in [sorted(set(map(kind, samples)))]
        for name in names
        if len(names) > 1
    ]


def _judged(name: str, samples: Sequence[Sample], kind: Callable[[Sample], str]) -> Judgement:
    trees = Trees().trained([sample for sample in samples if kind(sample) != name], FROM_NOTHING)
    scores = [_scores(trees.estimate(x.nests), x.latencies) for x in samples if kind(x) == name]
    correlations, *gains = zip(*scores, strict=True)
    means = map(statistics.geometric_mean, gains)
    return Judgement(name, len(scores), statistics.fmean(correlations), *means)


def _scores(estimates: NDArray[np.float64], latencies: NDArray[np.float64]) -> list[float]:
    order = np.argsort(estimates, kind="stable")
    gains = latencies[0] / latencies[order]
    correlation = np.corrcoef(np.argsort(order), np.argsort(np.argsort(latencies)))[0, 1]
    return [float(x) for x in (correlation, gains[0], max(1, *gains[:_FEW]), gains.max())]
