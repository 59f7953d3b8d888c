"""`metasched.tune`."""

import contextlib
import math
import random
import time as clock
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from typing_extensions import Unpack

from metasched.driver.export import Exported
from metasched.driver.finalize import Finalizer
from metasched.driver.records import verify_study
from metasched.driver.session import Session, open_session
from metasched.driver.settings import PathLike, Settings, WorkloadLike
from metasched.errors import UsageError
from metasched.ir.model import FallbackNode
from metasched.ir.program import Program
from metasched.language.trace import Trace, warnings_of
from metasched.language.trial import Failure
from metasched.link.folder import require_writable
from metasched.measure.cluster import Cluster, ClusterAddress
from metasched.measure.measurer import LocalMeasurer, Measurer
from metasched.measure.peak import Peak
from metasched.measure.replay import ReplayMeasurer
from metasched.search.loop import Budget, Search, Stop, TaskSearch
from metasched.search.proposer import Proposer
from metasched.search.strategy import SearchState
from metasched.search.warm import WarmStart
from metasched.store import programs
from metasched.store.store import Store
from metasched.workers.deadline import Deadline
from metasched.workers.neighbours import Neighbours

PATIENCE = 500
"""Even with time left, the search ends after this many trials without a gain."""


@dataclass(frozen=True)
class Progress:
    """The state of a running search, which `tune` passes to `on_progress`."""

    elapsed_s: float
    left_s: float | None
    latency_s: float | None
    gflops: float | None
    trials: int
    """Measured in this run. Each is in the store by the time that it is counted here."""
    reused: int
    failures: int


@dataclass(frozen=True)
class TuneResult:
    """What `tune` found, and what the search cost."""

    latency_s: float
    """A model's is measured on the linked whole, and is for one run of each of its shapes."""
    untuned_latency_s: float | None
    """None for a model, and where the untuned program was too slow to take."""
    gflops: float
    trials: int
    """Measured in this run."""
    reused: int
    """Found in the store."""
    failures: dict[str, int]
    """This run's failed trials, by cause."""
    rejected: int
    """Samples that a rule or a validator refused. They cost no trial."""
    wall_s: float
    history: list[tuple[float, float]]
    """Seconds since the start, and the best latency by then."""
    artifact: Path | None
    traces: tuple[Trace, ...]
    """The winner of each task."""
    error: str | None
    """Where every candidate failed, which leaves the untuned program: the first error in full."""
    shape_latencies_s: dict[str, float] = field(default_factory=dict)
    """A model's, for each of its shapes."""
    relative_error: float | None = None
    """How far a model is from its source framework, as a share of an output's range."""
    cosine_similarity: float | None = None
    """The least of any of a model's outputs to its source framework's."""
    warnings: list[str] = field(default_factory=list)
    device: str = ""
    """What the timings are from."""
    workers: dict[str, int] = field(default_factory=dict)
    """With a cluster: how many programs each of its workers measured."""
    fallbacks: list[FallbackNode] = field(default_factory=list)
    """The nodes that run in the model's framework. The latency leaves them out."""
    stopped: Stop = "time"
    """Why the search ended: its `time` (or Ctrl-C), its `trials`, the processor's `peak`, because
    it has `converged` or the space is `exhausted`, or because every candidate `failed`."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended the search. The best so far has been exported, and is in `result`."""

    def __init__(self, result: TuneResult) -> None:
        super().__init__()
        self.result = result


def tune(
    workload: WorkloadLike,
    *,
    time: float | None = None,
    trials: int | None = None,
    output: PathLike | None = None,
    db: PathLike | None = None,
    seed: int = 0,
    strategy: str = "evolution",
    cost_model: str | None = None,
    measurer: str = "local",
    cluster: str | None = None,
    allow_unencrypted: bool = False,
    replay: PathLike | None = None,
    wide: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    started: float | None = None,
    **settings: Unpack[Settings],
) -> TuneResult:
    """Search for the fastest kernel, and write it to the folder `output`.

    `time` bounds the whole call, in seconds from `started` (on `time.monotonic`'s clock; by default
    now). `trials` is the total for this workload, target and space, earlier runs included. With
    neither, the search stops when it stops improving. The default `cost_model` is one that is
    trained for the target, or else `xgboost`. `wide` turns priors, defaults and the warm start off.
    `replay` is a store of timings to reuse, which gains those that it lacks. `cluster` is the
    address of one to measure on, which off loopback needs TLS or else `allow_unencrypted`.
    """
    started = clock.monotonic() if started is None else started
    check_budget(time, trials)
    if folder := None if output is None else Path(output):
        require_writable(folder)
    if cluster is not None and measurer != "local":
        raise UsageError("a cluster is a measurer: give --cluster or --measurer, not both.")
    address = ClusterAddress.of(cluster, allow_unencrypted)
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(open_session(workload, settings, cluster=address))
        registry = session.registry
        make_strategy = registry.get("strategy", strategy)
        cost_model = cost_model or registry.pretrained(session.target.kind) or "xgboost"
        model = registry.get("cost model", cost_model)()
        device: Measurer | None = session.cluster
        if device is None:
            device = registry.get("measurer", measurer)(session.bench)
            stack.callback(device.close)
        if replay is not None:
            device = ReplayMeasurer(stack.enter_context(contextlib.closing(Store(replay))), device)
        store = stack.enter_context(contextlib.closing(Store(db)))

        deadline = Deadline()
        patience = math.inf if trials is not None else PATIENCE if time else None
        warm = WarmStart(task.workload for task in session.program.tasks)
        # A cluster that draws varies its capacity, and a replay must repeat exactly.
        drawing = device.drawing_workers(session.space) if isinstance(device, Cluster) else None
        workers = drawing or session.bench.workers
        tasks = []
        for task in session.program.tasks:
            study = store.study(task.workload, device.target, session.space.key + "+wide" * wide)
            proposer = Proposer(session.space, task.workload, device.target, workers)
            verify_study(study, proposer)
            rng = random.Random(f"{seed}/{study.size()}")  # A resumed run must not draw the same.
            state = SearchState(task.workload, proposer, model, rng, deadline, wide)
            tasks.append(TaskSearch(task, study, make_strategy(state), warm))
        programs.note(programs.Outline.of(session.program, session.space.name), tasks[0].study)

        finalizer = Finalizer(session, device, time)
        watch = _Watch(session.program, finalizer, deadline, started, time, on_progress)
        peak = Peak(session.bench) if trials is None and type(device) is LocalMeasurer else None
        search = Search(tasks, device, Budget(deadline, trials, patience, peak), watch)
        with deadline.on_interrupt(), watch.neighbours.watched():
            watch(search)
            stopped = search.run()
            exported, untuned_latency = finalizer.finalize(search, folder)
    result = _result(session, search, stopped, exported, untuned_latency, watch, folder)
    if deadline.interrupted:
        raise Interrupted(result)
    return result


class _Watch:
    """After each trial: keeps the history, reports progress, and saves time to finalize."""

    def __init__(
        self,
        program: Program,
        finalizer: Finalizer,
        deadline: Deadline,
        started: float,
        time: float | None,
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self.flops = sum(t.weight * t.workload.flops for t in program.tasks)
        self.history: list[tuple[float, float]] = []
        self.neighbours = Neighbours(deadline, time)
        self._finalizer = finalizer
        self._deadline = deadline
        self._started = started
        self._time = time
        self._on_progress = on_progress

    @property
    def elapsed(self) -> float:
        return clock.monotonic() - self._started

    def __call__(self, search: Search) -> None:
        latency = search.latency if math.isfinite(search.latency) else None
        if latency and (not self.history or latency < self.history[-1][1]):
            self.history.append((self.elapsed, latency))
        if self._time is not None:
            reserve = self._finalizer.duration(search) + self.neighbours.grace
            self._deadline.at = self._started + self._time - reserve
        if self._on_progress:
            left = None if self._time is None else max(0.0, self._time - self.elapsed)
            gflops = latency and self.flops / latency / 1e9
            counts = search.trials, search.reused, search.failures.total()
            self._on_progress(Progress(self.elapsed, left, latency, gflops, *counts))


def check_budget(time: float | None, trials: int | None) -> None:
    """Raise `UsageError` unless the time and the trials are each positive or None."""
    if time is not None and not (isinstance(time, int | float) and 0 < time < math.inf):
        raise UsageError(f"the time must be a positive number of seconds, not {time!r}.")
    if trials is not None and not (isinstance(trials, int) and trials > 0):
        raise UsageError(f"the number of trials must be 1 or more, not {trials!r}.")


def _result(
    session: Session,
    search: Search,
    stopped: Stop,
    exported: Exported,
    untuned_latency: float | None,
    watch: _Watch,
    artifact: Path | None,
) -> TuneResult:
    target, cluster = session.target, session.cluster
    warnings = (cluster.warnings if cluster else []) + exported.warnings
    latency = exported.latency or search.latency
    errors = list(filter(None, map(_first_error, search.tasks)))
    is_hopeless = len(errors) == len(search.tasks)
    traces = tuple(kernel.candidate.trace for kernel in exported.kernels)
    # The untuned program may have won, and no rule has spoken in its trace.
    firsts = [t.candidate.trace for s in search.tasks for t in s.new_trials[:1] if t.candidate]
    return TuneResult(
        latency_s=latency,
        untuned_latency_s=untuned_latency,
        gflops=watch.flops / latency / 1e9,
        trials=search.trials,
        reused=search.reused,
        failures=dict(search.failures),
        rejected=sum(task.state.proposer.rejections.total() for task in search.tasks),
        wall_s=watch.elapsed,
        history=watch.history or [(watch.elapsed, latency)],
        artifact=artifact,
        traces=traces,
        error=errors[0] if is_hopeless else None,
        shape_latencies_s=exported.latencies,
        relative_error=exported.error,
        cosine_similarity=exported.cosine,
        warnings=warnings_of([*traces, *firsts])
        + warnings
        + ([] if is_hopeless else errors)
        + watch.neighbours.warnings(),
        device=target.description,
        workers=dict(cluster.trials) if cluster else {},
        fallbacks=session.program.fallbacks,
        stopped=stopped,
    )


def _first_error(task: TaskSearch) -> str | None:
    if math.isfinite(task.best):
        return None
    failures = [trial.outcome for trial in task.state.trials if isinstance(trial.outcome, Failure)]
    failures += [Failure("rejected", reason) for reason in task.state.proposer.rejections]
    causes = ", ".join(f"{n} {cause}" for cause, n in Counter(f.cause for f in failures).items())
    summary = f"every candidate failed ({causes}) for {task.task.workload.name}"
    return f"{summary}. The first error:\n{failures[0]}" if failures else None
