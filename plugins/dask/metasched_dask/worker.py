"""What runs in a Dask worker. Candidates never do: they run in a `RemoteWorker`'s own processes."""

import contextlib
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from distributed import get_worker

from metasched import MachineError, MetaschedError, Workload
from metasched.rules import Target
from metasched.searching import (
    Bench,
    Candidate,
    Deadline,
    Failure,
    Limits,
    Measurement,
    RemoteWorker,
    Request,
    WorkerSpec,
)

from . import parcels

T = TypeVar("T")

_IDLE_SECONDS = 120.0
"""A tuner that was killed never says goodbye. One that was only slow gets a new `RemoteWorker`."""
_LINGER_SECONDS = 30.0
"""A `RemoteWorker` takes seconds to import TVM, unless another one is still open."""
_NANNY_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS")

_turn = threading.Lock()
"""One job at a time, however many threads the worker has and tuners use it."""
_remotes: dict[str, RemoteWorker] = {}
_timers: dict[str, threading.Timer] = {}


@dataclass(frozen=True)
class WorkerReport:
    target: Target
    hardware: frozenset[str]
    compilers: int


@dataclass(frozen=True)
class Reply:
    value: object = None
    error: MetaschedError | None = None
    """The job's own, which any worker would raise."""
    fault: str | None = None
    """What is wrong with this worker."""
    warnings: Sequence[str] = ()
    """Those that hold by now."""


def versions() -> bytes:
    """Asked first and alone, since nothing else need unpickle between unlike versions."""
    return pickle.dumps(RemoteWorker.versions())


def serve(
    tuner: str, spec: WorkerSpec, target: Target | None, job: Callable[[RemoteWorker], T]
) -> bytes:
    """Run `job` on the tuner's `RemoteWorker`. Any job may be the first: Dask restarts workers."""
    with _turn:
        try:
            with _remote(tuner, spec) as remote:
                if target and remote.measurer.target.key != target.key:
                    raise MetaschedError(f"it is now {remote.measurer.target.description}")
                return parcels.pack(Reply(job(remote), warnings=remote.warnings()))
        except MetaschedError as error:
            if type(error) not in (MetaschedError, MachineError):
                return parcels.pack(Reply(error=error))
            fault = str(error)
        except Exception:
            fault = traceback.format_exc()
        if broken := _take(tuner):
            broken.close()
        return parcels.pack(Reply(fault=fault))


def dismiss(tuner: str) -> bytes:
    with _turn:
        if remote := _take(tuner):
            remote.bench.close()
            _later(_LINGER_SECONDS, remote.close)
    return b""


def report(remote: RemoteWorker) -> WorkerReport:
    return WorkerReport(remote.measurer.target, remote.hardware, remote.compilers)


def measure(
    requests: Sequence[Request], is_for_model: bool, remote: RemoteWorker
) -> dict[int, Measurement]:
    return remote.measure(requests, _WhileWanted(), is_for_model=is_for_model)


def draw(
    jobs: Sequence[Callable[[], T]], limits: Limits, remote: RemoteWorker
) -> dict[int, T | Failure]:
    """By position. Together they get the time of one, since trials wait behind them."""
    deadline = Deadline(time.monotonic() + limits.seconds)
    return dict(remote.bench.workers.completed(jobs, limits, deadline))


def race(
    workload: Workload, finalists: Sequence[Candidate], seconds: float, remote: RemoteWorker
) -> list[float | Failure]:
    return remote.measurer.race(workload, finalists, seconds)


def on_bench(job: Callable[[Bench], T], remote: RemoteWorker) -> T:
    return job(remote.bench)


class _WhileWanted(Deadline):
    """Dask cannot stop a running task. It marks one that its client has dropped or left."""

    def __init__(self) -> None:
        super().__init__()
        worker = get_worker()
        self._task = worker.state.tasks[worker.get_current_task()]

    @property
    def passed(self) -> bool:
        return bool(self._task.state == "cancelled")


@contextlib.contextmanager
def _remote(tuner: str, spec: WorkerSpec) -> Iterator[RemoteWorker]:
    if timer := _timers.pop(tuner, None):
        timer.cancel()
    if tuner not in _remotes:
        with _without_nanny_settings():
            _remotes[tuner] = RemoteWorker(spec)
    try:
        yield _remotes[tuner]
    finally:
        _timers[tuner] = _later(_IDLE_SECONDS, lambda: dismiss(tuner))


def _take(tuner: str) -> RemoteWorker | None:
    if timer := _timers.pop(tuner, None):
        timer.cancel()
    return _remotes.pop(tuner, None)


def _later(seconds: float, action: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


@contextlib.contextmanager
def _without_nanny_settings() -> Iterator[None]:
    """Kernels are to be timed with the allocator and the threads that they will be used with."""
    hidden = {name: os.environ.pop(name) for name in _NANNY_SETTINGS if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
