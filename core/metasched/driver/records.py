"""The records that an export may take a task's kernel from, and keeping a stranger's code out.

A stored trace that calls outside functions is never compiled as it stands. Its decisions are run
through the user's own space, and if that gives the same program, the fresh trace takes its place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Failure, Trial
from metasched.search.proposer import Proposer
from metasched.store.store import Store, Study
from metasched.store.untrusted import reaches_out
from metasched.workers.deadline import Deadline

TRIED = 3
"""How many of a task's records an export tries, before its defaults."""

FOREIGN = Failure("rejected", "it brings in outside code, which this space's rules do not")


@dataclass(frozen=True)
class Records:
    """What the store and the search know of one task."""

    best: Sequence[Trial] = ()
    """The fastest first, each with its ranked latency."""
    history: Callable[[], Sequence[Trial]] = list
    """Every trial, losers and failures included. It is seldom needed, and slow to read."""
    study: Study | None = None
    """Of the search that has just found them, which remembers what the export learns."""
    advice: Candidate | None = None
    """Where there is no record: a cost model's choice that has beaten the default."""

    @classmethod
    def stored(cls, store: Store, workload: Workload, target: Target) -> "Records":
        """From any space."""
        studies = store.studies(workload, target)
        best = store.best(workload, target, TRIED)
        return cls(best, lambda: [trial for study in studies for trial in study.trials()])

    def verified(self, trial: Trial, proposer: Proposer) -> Candidate | None:
        """Its candidate, if that may be compiled. A search has verified its own before it began."""
        assert trial.candidate is not None
        return trial.candidate if self.study else _verified(trial.candidate, proposer)


def verify_study(study: Study, proposer: Proposer) -> None:
    """Before a search resumes: any of its timed trials may be compiled again for the final."""
    for trial in study.trials():
        if trial.candidate and not isinstance(trial.outcome, Failure):
            candidate = _verified(trial.candidate, proposer)
            if candidate is None:
                study.revise([Trial(trial.candidate, FOREIGN)])
            elif candidate.packed_trace != trial.candidate.packed_trace:
                study.retrace(candidate)


def _verified(stored: Candidate, proposer: Proposer) -> Candidate | None:
    if not reaches_out(stored):
        return stored
    recipe = Recipe(pinned={decision.site: decision.value for decision in stored.decisions})
    fresh = proposer.attempt([recipe], Deadline())[0]
    if isinstance(fresh, Candidate) and fresh.fingerprint == stored.fingerprint:
        return fresh
    return None
