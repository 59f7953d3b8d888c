"""The cost model: the shipped trees, and further ones from the trials that it is shown."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metasched import Workload
from metasched.searching import Candidate, CostModel, Trial

from .samples import Nests, Sample, can_estimate
from .trees import REFRESHER, Trees

SHIPPED = Path(__file__).with_name("cpu.ubj.xz")
_LEAST_TRIALS = 32
_REFIT_GROWTH = 1.25
_MOST_TRIALS = 1024


class TrainedModel(CostModel):
    """It starts from the file that `METASCHED_TRAINED` names, or else from the shipped one."""

    def __init__(self) -> None:
        self._first = self._trees = _loaded(Path(os.environ.get("METASCHED_TRAINED") or SHIPPED))
        self._trials: defaultdict[str, list[Trial]] = defaultdict(list)
        self._fitted = 0

    def update(self, workload: Workload, trials: Sequence[Trial]) -> None:
        self._trials[workload.key] += trials

    def predict(self, workload: Workload, candidates: Sequence[Candidate]) -> NDArray[np.float64]:
        """Before any trial, as a share of the fastest of these."""
        best = min(self._trials[workload.key], key=lambda trial: trial.latency, default=None)
        everything = [*candidates, best.candidate] if best and best.candidate else candidates
        known = [n for n, candidate in enumerate(everything) if can_estimate(candidate)]
        speeds = np.zeros(len(everything))
        if known:
            nests = Nests.of_candidates(everything[n] for n in known)
            speeds[known] = np.exp(-self._current().estimate(nests))
            speeds /= speeds[len(candidates) :].sum() or speeds.max()
        return speeds[: len(candidates)]

    def _current(self) -> Trees:
        count = sum(map(len, self._trials.values()))
        if count >= max(_LEAST_TRIALS, _REFIT_GROWTH * self._fitted):
            self._fitted, step = count, -(-count // _MOST_TRIALS)
            found = (Sample.of(key, "", own[::-step]) for key, own in self._trials.items())
            if samples := list(filter(None, found)):
                self._trees = self._first.trained(samples, REFRESHER)
        return self._trees


@functools.lru_cache(maxsize=1)
def _loaded(path: Path) -> Trees:
    return Trees.load(path)
