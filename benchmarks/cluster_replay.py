"""For cluster.py: a two-core client and many one-core workers, simulated on a virtual clock.

The search, the model, the store, the Dask plugin and every draw really run, and each is charged its
CPU time on the machine that it stands for. Dask is replaced by the measured cost of its calls.
A trial only takes time, and answers with the timing of the recorded program nearest in features.
"""

import asyncio
import contextlib
import itertools
import pickle
import random
import selectors
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from metasched.language.trial import all_or_failure
from metasched.rules import Reject
from metasched.searching import (
    Bench,
    Candidate,
    Deadline,
    Failure,
    Limits,
    Measurement,
    RemoteWorker,
    Store,
    Study,
    WorkerSpec,
)
from metasched.workers.pool import Pool
from metasched_dask import parcels, worker
from metasched_dask.measurer import DaskCluster

ONE_WAY_SECONDS = 0.015
"""Assumed for the network, and for Dask's batching of messages."""


@dataclass(frozen=True)
class CallCost:
    """The CPU seconds that Dask takes for one call, in each of its processes."""

    client: float
    scheduler: float
    worker: float


class Client:
    """The tuner's process, whose two threads share one core as Python's lock makes them.

    It stands in for `BackgroundLoop`. Whenever the search turns to the cluster, the event loop
    catches up with the CPU time that the search has used since.
    """

    def __init__(self) -> None:
        self.used = self._skipped = self._searched = 0.0
        """`used` is by both threads, and `_searched` is the part that passed as skipped time."""
        self._cpu = time.process_time()
        selector = selectors.SelectSelector()
        selector.select = self._skip
        self.loop = asyncio.SelectorEventLoop(selector)
        self.loop.time = self.now

    def now(self) -> float:
        self.used += self._lap()
        return 1 + self.used - self._searched + self._skipped

    @contextlib.contextmanager
    def elsewhere(self) -> Iterator[None]:
        self.now()
        yield
        self._lap()

    async def spare(self, seconds: float) -> None:
        """Wait until the event loop has left so much of its core unused."""
        end = self._skipped + seconds
        while end - self._skipped > 1e-4:
            await asyncio.sleep(end - self._skipped)
        self._skipped = max(self._skipped, end)

    def catch_up(self) -> None:
        seconds = self._lap()
        self.used += seconds
        self._searched += seconds
        self.loop.run_until_complete(self.spare(seconds))

    def start(self, coroutine):
        self.catch_up()
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        future.result = partial(self._result, future)
        return future

    def wait(self, awaited, timeout=None, return_when=None) -> None:
        self.catch_up()
        while not any(future.done() for future in awaited):
            self.loop.run_until_complete(asyncio.sleep(0.005))

    def close(self) -> None:
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.catch_up()

    def _result(self, future):
        if not future.done():
            self.wait([future])
        return futures.Future.result(future)

    def _skip(self, seconds: float) -> list:
        self._skipped += seconds
        return []

    def _lap(self) -> float:
        before, self._cpu = self._cpu, time.process_time()
        return self._cpu - before


class TimedPool:
    """Runs jobs in a real pool, and notes the CPU seconds of each."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.seconds = pool, []

    def completed(self, jobs, limits, deadline):
        # With no time limit, which would be on the host's clock.
        timed = all_or_failure(self._pool.map([partial(_timed, job) for job in jobs], Limits()))
        if isinstance(timed, Failure):
            raise SystemExit(f"a draw failed, so its cost is unknown. {timed}")
        self.seconds += [seconds for seconds, _ in timed]
        return enumerate(result for _, result in timed)


def _timed(job):
    start = time.process_time()
    try:
        result = job()
    except Reject as refusal:
        result = Failure("rejected", str(refusal))
    return time.process_time() - start, result


class ClientPool(TimedPool):
    """One process has a core to itself. The other has what the tuner's process leaves."""

    size = 2

    def __init__(self, pool: Pool, client: Client) -> None:
        super().__init__(pool)
        self._client, self.close = client, pool.close

    def completed(self, jobs, limits, deadline):
        before = len(self.seconds)
        results = super().completed(jobs, limits, deadline)
        queue = iter(self.seconds[before:])

        async def process(run) -> None:
            for seconds in queue:
                await run(seconds)

        async def both() -> None:
            await asyncio.gather(process(asyncio.sleep), process(self._client.spare))

        self._client.catch_up()
        self._client.loop.run_until_complete(both())
        return results


class Machines:
    """It stands in for the `Connection`, and for the `RemoteWorker` of whichever is called."""

    url, compilers = "simulated", 1

    def __init__(
        self, count: int, recording: Path, trial_seconds: float, cost: CallCost, real: RemoteWorker
    ) -> None:
        with contextlib.closing(Store(recording)) as store:
            self._trials = [trial for trial in Study(store, 1).trials() if trial.candidate]
        self._features = np.stack([trial.candidate.features for trial in self._trials])
        self._trial_seconds, self._cost, self._rng = trial_seconds, cost, random.Random(0)
        self.client = Client()
        self.measurer, self.pool = real.measurer, TimedPool(real.bench.workers)
        self.bench = SimpleNamespace(workers=self.pool)
        self.spans: list[tuple[float, float, bool]] = []
        """When each job began and ended, and whether it was a trial."""
        self._queues = {f"worker {n}": asyncio.PriorityQueue() for n in range(count)}
        self._tickets = itertools.count()
        self._scheduler = asyncio.Lock()

    async def open(self) -> None:
        self._lives = [asyncio.create_task(self._live(address)) for address in self._queues]

    async def close(self) -> None:
        pass

    async def heartbeats(self) -> dict[str, float]:
        return dict.fromkeys(self._queues, self.client.now())

    async def call(self, address: str, call: bytes, is_urgent: bool = False) -> bytes:
        answer = self.client.loop.create_future()
        self.client.used += self._cost.client
        await self._travel()
        self._queues[address].put_nowait((not is_urgent, next(self._tickets), call, answer))
        parcel = await answer
        await self._travel()
        return parcel

    async def _travel(self) -> None:
        async with self._scheduler:
            await asyncio.sleep(self._cost.scheduler / 2)
        await asyncio.sleep(ONE_WAY_SECONDS)

    async def _live(self, address: str) -> None:
        while True:
            *_, call, answer = await self._queues[address].get()
            if answer.cancelled():
                continue
            self.hardware, self._measuring = frozenset([address]), 0.0
            with self.client.elsewhere():
                start, drawn = time.process_time(), len(self.pool.seconds)
                parcel = pickle.loads(call)
                seconds = time.process_time() - start + sum(self.pool.seconds[drawn:])
            seconds = self._measuring or seconds + self._cost.worker
            now = self.client.now()
            self.spans.append((now, now + seconds, self._measuring > 0))
            await asyncio.sleep(seconds)
            if not answer.cancelled():
                answer.set_result(parcel)

    def measure(self, requests, deadline, is_for_model) -> dict[int, Measurement]:
        self._measuring = len(requests) * self._trial_seconds * self._rng.uniform(0.5, 1.5)
        outcomes = [self._outcome(request.candidate) for request in requests]
        return dict(enumerate(map(Measurement, outcomes)))

    def _outcome(self, candidate: Candidate) -> float | Failure:
        distances = np.abs(self._features - candidate.features).sum(axis=1)
        outcome = self._trials[distances.argmin()].outcome
        return outcome * self._rng.uniform(1, 1.02) if isinstance(outcome, float) else outcome

    def busy(self, start: float, end: float, *, with_trials: bool) -> float:
        """How many workers were measuring, or else drawing, on average over that time."""
        spans = [(a, b) for a, b, is_trial in self.spans if is_trial == with_trials]
        return sum(max(0, min(b, end) - max(a, start)) for a, b in spans) / (end - start)


def _serve(tuner, spec, target, job) -> bytes:
    return parcels.pack(worker.Reply(job(_serve.machines)))


@contextlib.contextmanager
def simulation(
    count: int, recording: Path, trial_seconds: float, cost: CallCost
) -> Iterator[Machines]:
    """Inside it, any cluster's address leads to the simulated machines."""
    attach = DaskCluster.attach

    def attach_two_cores(cluster: DaskCluster, bench: Bench) -> None:
        bench.workers.size = 1  # The real ones draw one at a time, to be timed undisturbed.
        bench.workers = machines.client_pool = ClientPool(bench.workers, client)
        attach(cluster, bench)

    with contextlib.closing(RemoteWorker(WorkerSpec(None, 1, {}))) as real:
        real.bench.workers.size = 1
        machines = _serve.machines = Machines(count, recording, trial_seconds, cost, real)
        client = machines.client
        clock = SimpleNamespace(monotonic=client.now)
        replacements = {
            "measurer.Connection": lambda url: machines,
            "measurer.BackgroundLoop": lambda: client,
            "measurer.futures.wait": client.wait,
            "measurer.DaskCluster.attach": attach_two_cores,
            "fleet.time": clock,
            "member.time": clock,
            "worker.serve": _serve,
            "worker._WhileWanted": Deadline,
        }
        with contextlib.ExitStack() as stack:
            for name, replacement in replacements.items():
                stack.enter_context(mock.patch(f"metasched_dask.{name}", replacement))
            yield machines
