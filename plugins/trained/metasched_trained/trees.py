"""Boosted trees that correct the rough count of each loop nest's cycles.

A program's estimate is the sum over its nests, so what is learnt of a nest in one operator holds
in any other. Only whole programs are timed, and a nest takes its share of the blame for an error.
"""

import lzma
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray

from metasched import UsageError
from metasched.searching import FEATURES_VERSION

from .samples import Nests, Sample

_COMMON = {
    "base_score": 0,
    "colsample_bynode": 0.15,
    "subsample": 0.7,
    "max_bin": 64,
    "nthread": 1,  # Its threads would spin on the cores where kernels are timed.
    "verbosity": 0,
}
_HERTZ = 3e9
_NOISE = 0.02
"""An error within this share teaches nothing."""
_OUTLIER = 0.4
"""An error beyond this share teaches no more than one of this size."""
_EMPHASIS = 0.7
"""A program counts by this power of its speed: fast must be told from faster."""

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Course:
    """How much to learn."""

    rounds: int
    depth: int
    rate: float
    caution: float
    """About how many programs it takes to convince a leaf."""
    absolute: float
    """How far a workload's overall speed counts, beside the differences among its programs."""


FROM_NOTHING = Course(rounds=200, depth=6, rate=0.08, caution=5, absolute=0.6)
REFRESHER = Course(rounds=20, depth=3, rate=0.15, caution=0.5, absolute=0)


@dataclass(frozen=True)
class Trees:
    boosters: tuple[Any, ...] = ()
    """Each corrects what those before it give."""

    def estimate(self, nests: Nests) -> Floats:
        """The logarithm of each program's cycles."""
        return np.log(np.bincount(nests.owners, np.exp(self._margins(nests))))

    def trained(self, samples: Sequence[Sample], course: Course) -> "Trees":
        """These, and further ones that have learnt from their errors on the samples."""
        nests = Nests.of([rows for sample in samples for rows in sample.nests.programs()])
        owners, known = nests.owners, self._margins(nests)
        groups = np.repeat(np.arange(len(samples)), [len(x.latencies) for x in samples])
        labels = np.log(_HERTZ * np.concatenate([x.latencies for x in samples]))
        emphasis = np.concatenate([x.latencies.min() / x.latencies for x in samples]) ** _EMPHASIS

        def relative(errors: Floats, weights: Floats) -> Floats:
            means = np.bincount(groups, weights * errors) / np.bincount(groups, weights)
            return np.asarray(errors - (1 - course.absolute) * means[groups])

        def gradients(margins: Floats, _: object) -> tuple[Floats, Floats]:
            cycles = np.exp(known + margins)
            totals = np.bincount(owners, cycles)
            errors = np.log(totals) - labels
            weights = emphasis / np.hypot(1, relative(errors, emphasis) / _OUTLIER)
            errors = relative(errors, weights)
            errors -= np.clip(errors, -_NOISE, _NOISE)
            blame = weights[owners] * cycles / totals[owners]
            return blame * errors[owners], blame

        parameters = _COMMON | {"max_depth": course.depth, "eta": course.rate}
        parameters |= {"lambda": course.caution, "min_child_weight": course.caution / 3}
        data = xgboost.DMatrix(nests.rows[:, 1:], nthread=1)
        booster = xgboost.train(parameters, data, course.rounds, obj=gradients)
        return Trees((*self.boosters, booster))

    def dumps(self) -> bytes:
        """For `load`. They must have been trained from nothing."""
        [booster] = self.boosters
        booster.set_attr(features=str(FEATURES_VERSION))
        return lzma.compress(booster.save_raw("ubj"))

    @classmethod
    def load(cls, path: Path) -> "Trees":
        try:
            content = bytearray(lzma.decompress(path.read_bytes()))
            booster = xgboost.Booster(_COMMON, model_file=content)
        except (OSError, lzma.LZMAError, xgboost.core.XGBoostError) as error:
            raise UsageError(f"cannot read the trained model {path}: {error}") from error
        if booster.attr("features") != str(FEATURES_VERSION):
            raise UsageError(f"{path} was trained for another release. Run metasched train again.")
        return cls((booster,))

    def _margins(self, nests: Nests) -> Floats:
        corrections = (booster.inplace_predict(nests.rows[:, 1:]) for booster in self.boosters)
        return np.asarray(sum(corrections, math.log(2) * nests.rows[:, 0].astype(float)))
