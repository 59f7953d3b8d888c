"""The kernels that an export tries for a task: its records, its defaults, the untuned program."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from metasched.driver.records import FOREIGN, TRIED, Records
from metasched.driver.session import Session
from metasched.ir.workload import Workload
from metasched.language.sampler import Recipe
from metasched.language.trial import UNTUNED, Candidate, Failure
from metasched.search.proposer import Proposer
from metasched.store.store import Store
from metasched.workers.deadline import Deadline

Provenance = Literal["records", "cost model", "defaults", "untuned"]


@dataclass(frozen=True)
class Pick:
    """A kernel that an export may take for a task, and where it comes from."""

    source: Provenance
    candidate: Candidate
    latency: float | None = None
    """Only a record has one."""


def picks(proposer: Proposer, records: Records, warnings: list[str]) -> Iterator[Pick]:
    """The best first."""
    workload = proposer.workload
    for record in records.best[:TRIED]:
        if candidate := records.verified(record, proposer):
            yield Pick("records", candidate, record.latency)
        else:
            warnings.append(f"passed over a record of {workload.name}: {FOREIGN.detail}.")
    if records.advice:
        yield Pick("cost model", records.advice)
    tried = set()
    for fallback in itertools.count():
        default = proposer.attempt([Recipe(fallback=fallback)], Deadline())[0]
        if (identity := _identity(default)) in tried:  # No site has a further fallback.
            break
        tried.add(identity)
        if isinstance(default, Failure):
            warnings.append(f"passed over the defaults of {workload.name}: {default}")
        else:
            yield Pick("defaults", default)
    yield Pick("untuned", UNTUNED)


def _identity(outcome: Candidate | Failure) -> object:
    return outcome.cause if isinstance(outcome, Failure) else outcome.decisions


def best_kernel(session: Session, store: Store, workload: Workload) -> Pick:
    """The kernel that `build` would try first for this task. It is not yet compiled or checked."""
    records = Records.stored(store, workload, session.target)
    return next(picks(session.proposer(workload), records, []))
