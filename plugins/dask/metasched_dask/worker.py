"""What runs in a Dask worker. Candidates never do: they run in its station's own processes."""

import contextlib
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from distributed import get_worker

from metasched import (
    Bench,
    Candidate,
    Deadline,
    Failure,
    Measurement,
    MetaschedError,
    Order,
    Request,
    Station,
    Target,
    Workload,
)

from . import parcels

T = TypeVar("T")

_IDLE_SECONDS = 120.0
"""A tuner that was killed never says goodbye. One that was only slow gets a new station."""
_LINGER_SECONDS = 30.0
"""A station takes seconds to import TVM, unless another one is still open."""
_NANNY_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS")

_turn = threading.Lock()
"""One job at a time, however many threads the worker has and tuners use it."""
_stations: dict[str, Station] = {}
_timers: dict[str, threading.Timer] = {}


@dataclass(frozen=True)
class Report:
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
    return pickle.dumps(Station.versions())


def serve(tuner: str, order: Order, target: Target | None, job: Callable[[Station], T]) -> bytes:
    """Run `job` on the tuner's station. Any job may be the first: Dask restarts workers."""
    with _turn:
        try:
            with _station(tuner, order) as station:
                if target and station.measurer.target.key != target.key:
                    raise MetaschedError(f"it is now {station.measurer.target.description}")
                return parcels.pack(Reply(job(station), warnings=station.warnings()))
        except MetaschedError as error:
            if type(error) is not MetaschedError:
                return parcels.pack(Reply(error=error))
            fault = str(error)
        except Exception:
            fault = traceback.format_exc()
        if broken := _take(tuner):
            broken.close()
        return parcels.pack(Reply(fault=fault))


def dismiss(tuner: str) -> bytes:
    with _turn:
        if station := _take(tuner):
            station.bench.close()
            _later(_LINGER_SECONDS, station.close)
    return b""


def report(station: Station) -> Report:
    return Report(station.measurer.target, station.hardware, station.compilers)


def measure(
    requests: Sequence[Request], is_for_model: bool, station: Station
) -> dict[int, Measurement]:
    return station.measure(requests, _WhileWanted(), is_for_model=is_for_model)


def race(
    workload: Workload, finalists: Sequence[Candidate], seconds: float, station: Station
) -> list[float | Failure]:
    return station.measurer.race(workload, finalists, seconds)


def on_bench(job: Callable[[Bench], T], station: Station) -> T:
    return job(station.bench)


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
def _station(tuner: str, order: Order) -> Iterator[Station]:
    if timer := _timers.pop(tuner, None):
        timer.cancel()
    if tuner not in _stations:
        with _without_nanny_settings():
            _stations[tuner] = Station(order)
    try:
        yield _stations[tuner]
    finally:
        _timers[tuner] = _later(_IDLE_SECONDS, lambda: dismiss(tuner))


def _take(tuner: str) -> Station | None:
    if timer := _timers.pop(tuner, None):
        timer.cancel()
    return _stations.pop(tuner, None)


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
