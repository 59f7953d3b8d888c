"""The cost model that starts from nothing: gradient-boosted trees, trained as the search goes."""

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from metasched.cost.features import COLUMNS, is_current, nest_rows
from metasched.cost.model import CostModel
from metasched.ir.workload import Workload
from metasched.language.sampler import Decision
from metasched.language.trial import Candidate, Trial
from metasched_runtime.signature import Array

_PARAMETERS = {
    "max_depth": 3,
    "eta": 0.2,
    "min_child_weight": 0.3,
    "lambda": 1,
    "colsample_bynode": 0.2,
    "max_bin": 32,
    "nthread": 1,  # Its threads would spin on the cores where kernels are timed.
    "verbosity": 0,
}
_ROUNDS = 60
_MAX_ROWS = 1024
_REFIT_GROWTH = 1.05
_DETAILED_NESTS = 2
_DECISION_SLOTS = 48


class BoostedTrees(CostModel):
    def __init__(self) -> None:
        self._samples: defaultdict[str, list[tuple[Array, float]]] = defaultdict(list)
        self._booster: Any = None
        self._fitted_rows = 0

    def update(self, workload: Workload, trials: Sequence[Trial]) -> None:
        self._samples[workload.key] += [
            (_inputs(trial.candidate), 1 / trial.latency)
            for trial in trials
            if trial.candidate and is_current(trial.candidate.features)
        ]

    def predict(self, workload: Workload, candidates: Sequence[Candidate]) -> Array:
        rows = sum(map(len, self._samples.values()))
        if rows > self._fitted_rows * _REFIT_GROWTH:
            self._fit()
            self._fitted_rows = rows
        if self._booster is None or not candidates:
            return np.zeros(len(candidates))
        roots = self._booster.inplace_predict(np.stack(list(map(_inputs, candidates))))
        return np.asarray(roots * np.abs(roots))

    def _fit(self) -> None:
        import xgboost  # A second to import, which commands that do not search should not pay.

        groups = [samples for samples in self._samples.values() if samples]
        features = np.stack([row for samples in groups for row, _ in samples])
        speeds = [np.array([speed for _, speed in samples]) for samples in groups]
        # The root spreads out the slow ones, which would otherwise all look alike.
        labels = np.sqrt(np.concatenate([group / (group.max() or 1) for group in speeds]))
        keep = _thinned(labels)
        # Telling fast from faster matters more than slow from slower.
        data = xgboost.DMatrix(features[keep], labels[keep], weight=0.25 + labels[keep], nthread=1)
        self._booster = xgboost.train(_PARAMETERS, data, _ROUNDS)


@functools.lru_cache(maxsize=1024)
def _inputs(candidate: Candidate) -> Array:
    """Its costliest nests in full, the count and the cycles of all, and its decisions."""
    rows, detailed = nest_rows(candidate.features), np.zeros((_DETAILED_NESTS, COLUMNS))
    detailed[: len(rows)] = rows[:_DETAILED_NESTS]
    whole = len(rows), np.exp2(rows[:, 0]).sum(), np.exp2(rows[1:, 0]).sum()
    return np.concatenate([detailed.ravel(), whole, _hashed(candidate.decisions)], dtype="f")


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


def _thinned(labels: Array) -> Array:
    """The fastest rows and an even spread of the others, so that training time stays bounded."""
    ranked = np.argsort(-labels)
    half = _MAX_ROWS // 2
    return np.concatenate([ranked[:half], ranked[half :: max(1, len(ranked) // half)]])
