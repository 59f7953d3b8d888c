"""One worker, as a tuner sees it: what it is, and whether it still answers."""

import asyncio
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import KilledWorker

from metasched import UsageError
from metasched.rules import Target
from metasched.searching import RemoteWorker, WorkerSpec

from . import parcels, worker
from .connection import Connection, sealed


class Lost(Exception):
    """The worker died or hung. If it answers again, it is welcome back."""


class Unfit(Exception):
    """The worker cannot do what the spec asks for."""


class Mismatch(Unfit):
    """The worker's software is not the tuner's."""


@dataclass(frozen=True, eq=False)
class Job:
    function: Callable[[RemoteWorker], object]
    seconds: float
    """After this long it has hung: each of its steps has a shorter limit of its own."""
    folder: Path | None = None
    """For the files that its result names."""
    is_urgent: bool = False
    """It goes ahead of the jobs that wait at its worker, but never beside the one that runs."""


class Member:
    def __init__(self, address: str, connection: Connection, tuner: str, spec: WorkerSpec) -> None:
        self.address = address
        self.report: worker.WorkerReport | None = None
        self.jobs: list[Job] = []
        """Those that it has been sent, and has not answered."""
        self.warnings: Sequence[str] = ()
        self.ended: asyncio.Future[Lost | Unfit] = asyncio.get_running_loop().create_future()
        self._connection = connection
        self._tuner = tuner
        self._spec = spec
        self._began = 0.0
        self._heartbeat = 0.0
        self._heard = time.monotonic()

    @property
    def busy_since(self) -> float:
        """About when its running job began. It is 0 for an idle worker."""
        return self._began if self.jobs else 0.0

    def end(self, reason: Lost | Unfit) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)

    def is_heard(self, heartbeat: float, patience: float) -> bool:
        """Whether its heartbeats go on. Dask itself gives a silent worker five minutes."""
        if heartbeat != self._heartbeat:
            self._heartbeat, self._heard = heartbeat, time.monotonic()
        return time.monotonic() < self._heard + patience

    async def introduce(self) -> worker.WorkerReport:
        """This waits for as long as the worker is busy. Raises `Lost` or `Unfit`."""
        try:
            theirs = pickle.loads(await self._call(sealed(worker.versions), None))
        except Unfit as error:
            raise Mismatch(f"it needs metasched and metasched-plugin-dask ({error})") from None
        if differences := [
            f"{name} is {theirs.get(name, 'missing')} there and {version} here"
            for name, version in self._spec.versions.items()
            if theirs.get(name) != version
        ]:
            raise Mismatch(", ".join(differences))
        try:
            report: worker.WorkerReport = await self._serve(Job(worker.report, 0), None, None)
        except UsageError as error:
            raise Unfit(str(error)) from None
        self.report = report
        return report

    async def run(self, job: Job) -> Any:
        """Raises `Lost` or `Unfit`, or the error that the job itself raised."""
        assert self.report is not None
        self._began = self.busy_since or time.monotonic()
        self.jobs.append(job)
        try:
            seconds = sum(queued.seconds for queued in self.jobs)
            result = await self._serve(job, self.report.target, seconds)
            self._began = time.monotonic()
            return result
        finally:
            self.jobs.remove(job)

    async def dismiss(self, seconds: float) -> None:
        await self._call(sealed(worker.dismiss, self._tuner), seconds)

    async def _serve(self, job: Job, target: Target | None, seconds: float | None) -> Any:
        call = sealed(worker.serve, self._tuner, self._spec, target, job.function)
        parcel = await self._call(call, seconds, job.is_urgent)
        reply: worker.Reply = parcels.unpack(parcel, job.folder)
        if reply.fault:
            raise Unfit(reply.fault)
        if reply.error:
            raise reply.error
        self.warnings = reply.warnings
        return reply.value

    async def _call(self, call: bytes, seconds: float | None, is_urgent: bool = False) -> bytes:
        answer = asyncio.ensure_future(self._connection.call(self.address, call, is_urgent))
        either: list[asyncio.Future[Any]] = [answer, self.ended]
        try:
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_answered = not answer.cancel()
        if not is_answered and self.ended.done():
            raise self.ended.result()
        if not is_answered:
            raise Lost(f"it gave no answer in {seconds:.0f} s")
        if answer.cancelled() or isinstance(answer.exception(), KilledWorker | OSError):
            raise Lost("the connection to it broke")
        if error := answer.exception():
            raise Unfit(f"{type(error).__name__}: {error}")
        return answer.result()
