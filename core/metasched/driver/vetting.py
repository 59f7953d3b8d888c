"""Keeping a stranger's code out of kernels.

A stored trace that calls outside functions is never compiled as it stands. Its decisions are run
through the user's own space, and if that gives the same program, the fresh trace takes its place.
"""

from collections.abc import Callable, Iterator

from metasched.driver.session import Session
from metasched.ir.workload import Workload
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Failure, Trial
from metasched.measure.deadline import Deadline
from metasched.search.proposer import Proposer
from metasched.store.store import Store, Study
from metasched.store.untrusted import reaches_out

_FOREIGN = Failure("rejected", "it brings in outside code, which this space's rules do not")


Records = Callable[[Workload, int], list[Trial]]
"""Gives so many of a workload's fastest records."""


def of_any_space(session: Session, store: Store) -> Records:
    return lambda workload, limit: store.best(workload, session.target, limit)


def vetted_records(
    session: Session, records: Records, workload: Workload, limit: int, warnings: list[str]
) -> Iterator[tuple[Candidate, float]]:
    """Of the `limit` fastest records, those that may be compiled, with their latencies."""
    proposer = session.proposer(workload)
    for record in records(workload, limit):
        assert record.candidate is not None
        if candidate := _vouched(record.candidate, proposer):
            yield candidate, record.latency
        else:
            warnings.append(f"passed over a record of {workload.name}: {_FOREIGN.detail}.")


def vet(study: Study, proposer: Proposer) -> None:
    """Before a search resumes: any of its timed trials may be compiled again for the final."""
    for trial in study.trials():
        if trial.candidate and not isinstance(trial.outcome, Failure):
            candidate = _vouched(trial.candidate, proposer)
            if candidate is None:
                study.revise([Trial(trial.candidate, _FOREIGN)])
            elif candidate.packed_trace != trial.candidate.packed_trace:
                study.retrace(candidate)


def _vouched(stored: Candidate, proposer: Proposer) -> Candidate | None:
    if not reaches_out(stored):
        return stored
    recipe = Recipe(pinned={decision.site: decision.value for decision in stored.decisions})
    fresh = proposer.attempt([recipe], Deadline())[0]
    if isinstance(fresh, Candidate) and fresh.fingerprint == stored.fingerprint:
        return fresh
    return None
