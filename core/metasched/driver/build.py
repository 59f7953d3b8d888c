"""`metasched.build`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from typing_extensions import Unpack

from metasched.artifact.folder import require_writable
from metasched.driver.export import ExportRefused, export
from metasched.driver.session import PathLike, Session, Settings, WorkloadLike, open_session
from metasched.ir.workload import Workload
from metasched.language.sampler import Recipe
from metasched.language.trial import UNTUNED, Candidate, Failure
from metasched.measure.deadline import Deadline
from metasched.search.proposer import Proposer
from metasched.store.store import Store

Source = Literal["records", "defaults", "untuned"]


@dataclass(frozen=True)
class BuildResult:
    artifact: Path
    sources: list[Source]
    """Where each task's schedule came from."""
    latency_s: float | None
    """As recorded, where every task has a record."""
    checked_on: str
    """The target itself, or where that cannot run here, the stand-in that the check ran on."""
    warnings: list[str]
    """Why a better source was passed over."""


@dataclass(frozen=True)
class _Pick:
    source: Source
    candidate: Candidate | Failure
    latency: float | None = None


def build(
    workload: WorkloadLike,
    *,
    output: PathLike,
    db: PathLike | None = None,
    **settings: Unpack[Settings],
) -> BuildResult:
    """Export with no search: the best record, or else the space's defaults. It is still checked."""
    require_writable(Path(output))
    with open_session(workload, settings) as session, contextlib.closing(Store(db)) as store:
        tasks = session.program.tasks
        options = [_picks(session, store, task.workload) for task in tasks]
        warnings: list[str] = []
        while True:
            picks = [_next_usable(option, warnings) for option in options]
            recorded = [
                t.weight * p.latency for t, p in zip(tasks, picks, strict=True) if p.latency
            ]
            latency = sum(recorded) if len(recorded) == len(tasks) else None
            winners = [pick.candidate for pick in picks if isinstance(pick.candidate, Candidate)]
            try:
                export(session, winners, Path(output), latency)
            except ExportRefused as refusal:
                if all(winner is UNTUNED for winner in winners):
                    raise
                warnings.append(f"passed over the {picks[0].source}: {refusal.failure}")
            else:
                sources = [pick.source for pick in picks]
                checked_on = str(session.bench.checker.target)
                return BuildResult(Path(output), sources, latency, checked_on, warnings)


def _picks(session: Session, store: Store, workload: Workload) -> Iterator[_Pick]:
    """Schedules to try, best first, without end."""
    for record in store.best(workload, session.target, limit=3):
        assert record.candidate is not None
        yield _Pick("records", record.candidate, record.latency)
    proposer = Proposer(session.space, workload, session.target, session.bench.workers)
    yield _Pick("defaults", proposer.attempt([Recipe()], Deadline())[0])
    while True:
        yield _Pick("untuned", UNTUNED)


def _next_usable(picks: Iterator[_Pick], warnings: list[str]) -> _Pick:
    while isinstance((pick := next(picks)).candidate, Failure):
        warnings.append(f"passed over the {pick.source}: {pick.candidate}")
    return pick
