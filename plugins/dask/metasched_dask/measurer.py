"""The measurer. A thread of its own talks to the cluster, so the search need not wait for it."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import dask.config
from dask.utils import parse_timedelta

from metasched import MetaschedError, UsageError, Workload
from metasched.rules import Space
from metasched.searching import (
    Bench,
    Candidate,
    Cluster,
    ClusterAddress,
    Deadline,
    Failure,
    Measurement,
    Request,
    Workers,
    WorkerSpec,
)

from . import worker
from .address import checked_url
from .background import BackgroundLoop
from .connection import Connection
from .drawing import Drawing
from .fleet import DEPTH, Abandoned, Fleet
from .member import Job

T = TypeVar("T")

_POLL_SECONDS = 0.1
_MIN_REFILL = 8
_STOCK = 8
"""More trials for each worker that draws, to last while the search waits for its draws."""


class DaskCluster(Cluster):
    def __init__(self, address: ClusterAddress, spec: WorkerSpec) -> None:
        self._fleet = Fleet(Connection(checked_url(address)), spec, _patience())
        self.trials = Counter()
        self._drawing: Drawing | None = None
        self._unsent: list[Request] = []
        self._sent: dict[futures.Future[Any], list[Request]] = {}
        self._codes: WeakKeyDictionary[Request, bytes] = WeakKeyDictionary()
        self._latencies: dict[tuple[str, bytes], float] = {}
        self._watch: futures.Future[Any] = futures.Future()
        self._loop = BackgroundLoop()
        try:
            self._loop.start(self._fleet.open()).result()
        except BaseException:
            self.close()
            raise
        self._watch = self._loop.start(self._fleet.watch())
        self.target, self.compilers = self._fleet.standard.target, self._fleet.standard.compilers

    @property
    def warnings(self) -> list[str]:
        return self._fleet.warnings + (self._drawing.warnings if self._drawing else [])

    def attach(self, bench: Bench) -> None:
        self._bench = bench

    def drawing_workers(self, space: Space) -> Workers:
        self._drawing = Drawing(space, self._bench, self._fleet, self._loop)
        return self._drawing

    def close(self) -> None:
        self._drop()
        self._watch.cancel()  # Or it would take the closing for a lost scheduler.
        try:
            self._loop.start(self._fleet.close()).result()
        finally:
            self._loop.close()

    @property
    def capacity(self) -> int:
        return DEPTH * self._one_round + self._refill + self._stock // 2

    @property
    def large_turn(self) -> int:
        return self.capacity // 2 if self._stock else 0

    def submit(self, requests: Sequence[Request]) -> None:
        self._unsent += requests
        while len(self._unsent) >= self._batch:
            self._send(self._batch)

    def collect(self, deadline: Deadline) -> Iterator[tuple[Request, float | Failure]]:
        while self._unsent:
            self._send(self._batch)
        has_given = False
        while self._sent:
            is_late = deadline.passed
            has_room = sum(map(len, self._sent.values())) <= self.capacity - self._refill
            is_over = is_late or (has_given and has_room)
            if not is_over:
                futures.wait([*self._sent, self._watch], _POLL_SECONDS, futures.FIRST_COMPLETED)
            for future in [future for future in self._sent if future.done()]:
                has_given = True
                yield from self._outcomes(future, self._sent.pop(future))
            if is_late and deadline.passed:  # Recording a trial can move it.
                self._drop()
            elif is_over:
                return
            else:
                self._require_cluster()

    def race(
        self, workload: Workload, finalists: Sequence[Candidate], seconds: float
    ) -> list[float | Failure]:
        allowed = 2 * seconds + 2 * len(finalists) * self._bench.longest(workload)
        return self._wait(Job(partial(worker.race, workload, finalists, seconds), allowed))

    def call(self, job: Callable[[Bench], T], seconds: float) -> T:
        return self._wait(Job(partial(worker.on_bench, job), seconds, self._bench.new_folder()))

    @property
    def _batch(self) -> int:
        """Enough for a machine's compilers to finish at about the same time."""
        return 2 * self.compilers if self.compilers > 1 else 1

    @property
    def _one_round(self) -> int:
        return max(1, len(self._fleet.devices)) * self._batch

    @property
    def _refill(self) -> int:
        """The room at which the search is asked for more. It proposes best in batches."""
        return max(_MIN_REFILL, math.ceil(self._one_round / 2)) + self._stock // 2

    @property
    def _stock(self) -> int:
        """It starts small, since the search learns nothing from trials that are under way."""
        helpers = len(self._drawing.helpers) if self._drawing else 0
        return min(_STOCK * helpers, self.trials.total() // 2)

    def _send(self, count: int) -> None:
        batch, self._unsent = self._unsent[:count], self._unsent[count:]
        function = partial(worker.measure, batch, self._bench.is_for_model)
        seconds = sum(self._bench.longest(r.workload) + (r.seconds or 0) for r in batch)
        self._sent[self._loop.start(self._fleet.run(Job(function, seconds)))] = batch

    def _outcomes(
        self, future: "futures.Future[tuple[str, dict[int, Measurement]]]", batch: list[Request]
    ) -> Iterator[tuple[Request, float | Failure]]:
        try:
            address, measurements = future.result()
        except Abandoned as error:
            yield from ((request, Failure("crash", str(error))) for request in batch)
            return
        for position, request in enumerate(batch):
            if position in measurements:
                self.trials[address] += 1
                yield request, self._outcome(request, measurements[position])
            else:  # Dask withdrew the job, and then wanted it after all.
                self._unsent.append(request)
                self._send(1)

    def code_of(self, request: Request) -> bytes | None:
        return self._codes.get(request)

    def _outcome(self, request: Request, measurement: Measurement) -> float | Failure:
        workload = request.workload
        if measurement.compile_seconds is not None:
            self._bench.note_compile(workload, measurement.compile_seconds)
        if isinstance(measurement.outcome, Failure) or measurement.code is None:
            return measurement.outcome
        self._codes[request] = measurement.code
        # The same code gets one timing, whichever machines it went to.
        return self._latencies.setdefault((workload.key, measurement.code), measurement.outcome)

    def _drop(self) -> None:
        while self._sent:
            self._sent.popitem()[0].cancel()

    def _wait(self, job: Job) -> Any:
        future = self._loop.start(self._fleet.run(job))
        try:
            futures.wait([future, self._watch], return_when=futures.FIRST_COMPLETED)
            if not future.done():
                self._require_cluster()
            return future.result()[1]
        finally:
            future.cancel()

    def _require_cluster(self) -> None:
        if self._watch.done():
            error = self._watch.exception()
            raise MetaschedError(
                f"{error}\nEvery trial that was reported is in the store. The same command resumes."
            ) from error


def _patience() -> float:
    """How long a worker may be silent, or the cluster without workers."""
    setting = dask.config.get("metasched.patience", "15s")
    with contextlib.suppress(ValueError, KeyError, IndexError, TypeError):
        if (seconds := float(parse_timedelta(setting))) > 0:
            return seconds
    raise UsageError(f"Dask's setting metasched.patience must be like 60s, not {setting!r}.")
