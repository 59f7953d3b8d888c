"""Timed programs as arrays, for the trees to learn from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from metasched.searching import Candidate, Trial, nest_rows

_NEGLIGIBLE = 6
"""A nest counts for nothing if its cycles are this many halvings below its program's costliest."""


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
    """Programs of one workload, whose timings can be compared. A survey's first is the default."""

    workload: str
    processor: str
    nests: Nests
    latencies: NDArray[np.float64]

    @classmethod
    def of(cls, workload: str, processor: str, trials: Iterable[Trial]) -> "Sample | None":
        """None with fewer than two timings to compare."""
        timed = {
            trial.candidate: trial.outcome
            for trial in trials
            if trial.candidate
            and isinstance(trial.outcome, float)
            and can_estimate(trial.candidate)
        }
        if len(timed) < 2:
            return None
        return cls(workload, processor, Nests.of_candidates(timed), np.array(list(timed.values())))

    @property
    def family(self) -> str:
        return self.workload.partition("/")[0]


def can_estimate(candidate: Candidate) -> bool:
    """Not one that an earlier release stored, whose features are others."""
    return len(nest_rows(candidate.features)) > 0
