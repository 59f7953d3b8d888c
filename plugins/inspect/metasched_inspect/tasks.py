"""`metasched.tasks`: what a program is made of, and where its time goes."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from typing_extensions import Unpack

from metasched import MetaschedError, PathLike, Settings, WorkloadLike
from metasched.backends import FallbackNode
from metasched.searching import (
    Failure,
    LocalMeasurer,
    Pick,
    Session,
    Store,
    best_kernel,
    estimated_cost,
    open_session,
)

_TIMING_SECONDS = 1.5

Basis = Literal["measured", "recorded", "estimated"]


@dataclass(frozen=True)
class TaskSummary:
    """One row of what `tasks` returns: a task, and its share of the program's time."""

    name: str
    weight: int
    """How many times one run calls it."""
    share: float
    """Of the program's time, for all its calls."""
    basis: Basis
    """Measured inside the model just now, taken from a record, or estimated from its size."""
    latency_s: float | None
    """Of one call, with the kernel that `build` would take."""
    gflops: float | None
    has_record: bool


class Tasks(list[TaskSummary]):
    """With the nodes that have no task, since the model's framework runs them."""

    fallbacks: Sequence[FallbackNode] = ()


def tasks(
    workload: WorkloadLike, *, db: PathLike | None = None, **settings: Unpack[Settings]
) -> Tasks:
    """The program's tasks, the costliest first. Nothing is stored."""
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(open_session(workload, settings, compiles=False))
        store = stack.enter_context(contextlib.closing(Store(db, is_read_only=True)))
        found = session.program.tasks
        chosen = [best_kernel(session, store, task.workload) for task in found]
        basis, latencies = _latencies(session, chosen)
    costs = [
        task.weight * latency if latency else estimated_cost(task)
        for task, latency in zip(found, latencies, strict=True)
    ]
    summaries = [
        TaskSummary(
            name=task.workload.name,
            weight=task.weight,
            share=cost / sum(costs),
            basis=basis,
            latency_s=latency,
            gflops=latency and task.workload.flops / latency / 1e9,
            has_record=kernel.source == "records",
        )
        for task, kernel, latency, cost in zip(found, chosen, latencies, costs, strict=True)
    ]
    ranked = Tasks(sorted(summaries, key=lambda summary: -summary.share))
    ranked.fallbacks = session.program.fallbacks
    return ranked


def _latencies(session: Session, chosen: list[Pick]) -> tuple[Basis, Sequence[float | None]]:
    backend, found = session.bench.builder.backend, session.program.tasks
    if session.program.has_one_call or backend.why_cannot_run(session.target):
        recorded = [kernel.latency for kernel in chosen]
        return ("recorded", recorded) if all(recorded) else ("estimated", [None] * len(found))
    backend.require_toolchain(session.target)
    measurer = LocalMeasurer(session.bench, may_share_cores=True)
    times = measurer.race_tasks(session.program, [[k.candidate] for k in chosen], _TIMING_SECONDS)
    if isinstance(times, Failure):
        raise MetaschedError(f"{session.program.name} could not be timed. {times}")
    return "measured", [next((t for t in own if isinstance(t, float)), 0.0) for own in times]
