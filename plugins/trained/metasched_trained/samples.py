"""Timed programs as arrays: what the trees learn from, and what a data file holds."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metasched import UsageError
from metasched.searching import FEATURES_VERSION, Candidate, Trial, nest_rows

_NEGLIGIBLE = 6
"""A nest counts for nothing if its cycles are this many halvings below its program's costliest."""
_STEP = 1 / 8
"""Of the features in a file, which are logarithms. Cycles are kept whole."""


@dataclass(frozen=True)
class Nests:
    """The loop nests of some programs."""

    rows: NDArray[np.float32]
    owners: NDArray[np.int64]
    """For each row, which program it belongs to."""

    @classmethod
    def of(cls, programs: Sequence[NDArray[np.float32]]) -> "Nests":
        kept = [rows[rows[:, 0] > rows[:, 0].max() - _NEGLIGIBLE] for rows in programs]
        return cls(np.concatenate(kept), np.repeat(np.arange(len(kept)), list(map(len, kept))))

    @classmethod
    def of_candidates(cls, candidates: Iterable[Candidate]) -> "Nests":
        return cls.of([nest_rows(candidate.features) for candidate in candidates])

    def programs(self) -> list[NDArray[np.float32]]:
        return np.split(self.rows, np.flatnonzero(np.diff(self.owners)) + 1)


@dataclass(frozen=True)
class Sample:
    """Programs of one workload on one target, whose timings can be compared. The first is the
    default, where that was timed."""

    workload: str
    target: str
    nests: Nests
    latencies: NDArray[np.float64]

    @classmethod
    def of(cls, workload: str, target: str, trials: Iterable[Trial]) -> "Sample | None":
        """None with fewer than two timings to compare."""
        timed = {
            trial.candidate: trial.outcome
            for trial in trials
            if trial.candidate and isinstance(trial.outcome, float) and can_estimate(trial.candidate)
        }
        if len(timed) < 2:
            return None
        return cls(workload, target, Nests.of_candidates(timed), np.array(list(timed.values())))

    @property
    def family(self) -> str:
        return self.workload.partition("/")[0]


def can_estimate(candidate: Candidate) -> bool:
    """Not one that an earlier release stored, whose features are others."""
    return len(nest_rows(candidate.features)) > 0


def write(samples: Sequence[Sample], path: Path) -> None:
    rows = np.concatenate([sample.nests.rows for sample in samples])
    rows[:, 1:] = np.round(rows[:, 1:] / _STEP) * _STEP
    np.savez_compressed(
        path,
        version=FEATURES_VERSION,
        names=[(sample.workload, sample.target) for sample in samples],
        trials=[len(sample.latencies) for sample in samples],
        latencies=np.concatenate([sample.latencies for sample in samples], dtype="f"),
        nests=np.concatenate([np.bincount(sample.nests.owners) for sample in samples]),
        columns=np.ascontiguousarray(rows.T),  # Like lies beside like, which compresses.
    )


def read(path: Path) -> list[Sample]:
    with np.load(path) as data:
        if data["version"] != FEATURES_VERSION:
            raise UsageError(f"{path} has the features of another release. Collect it again.")
        programs = np.split(data["columns"].T, np.cumsum(data["nests"])[:-1])
        ends, latencies = np.cumsum(data["trials"]), data["latencies"].astype(float)
        return [
            Sample(str(name), str(target), Nests.of(programs[start:end]), latencies[start:end])
            for (name, target), start, end in zip(data["names"], [0, *ends], ends, strict=False)
        ]
