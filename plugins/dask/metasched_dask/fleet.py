"""The workers that measure for one tuner: who is let in, who gets a job, and what if it is lost.

Dask's own placement will not do. It knows nothing of workers that share cores, and a task that no
worker can take waits for ever. So each job is pinned to a worker that is chosen here.
"""

import asyncio
import itertools
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from metasched import MetaschedError, UsageError
from metasched.searching import WorkerSpec

from .connection import Connection
from .member import Job, Lost, Member, Mismatch, Unfit
from .worker import WorkerReport

DEPTH = 2
"""The jobs that a device holds: one runs, and the next waits beside it."""
ATTEMPTS = 3

_POLL_SECONDS = 0.5
_INTRODUCTION_PATIENCES = 4  # A worker's first job imports TVM.
_GOODBYE_SECONDS = 1.0


class Abandoned(MetaschedError):
    """So many workers were lost with this job that it may be what kills them."""


class Fleet:
    """All of it runs in one event loop."""

    standard: WorkerReport
    """What the first workers were, and all later ones must be."""

    def __init__(self, connection: Connection, spec: WorkerSpec, patience: float) -> None:
        self.devices: list[Member] = []
        """The workers in use. No two share any hardware."""
        self._departures: list[str] = []
        self._connection = connection
        self._spec = spec
        self._patience = patience
        self._tuner = uuid.uuid4().hex
        self._members: dict[str, Member] = {}
        self._introductions: dict[Member, asyncio.Task[None]] = {}
        self._is_open = False
        self._vacancies: asyncio.PriorityQueue[tuple[int, int, Member]] = asyncio.PriorityQueue()
        self._tickets = itertools.count()

    @property
    def warnings(self) -> list[str]:
        """Any thread may ask."""
        members = self.devices.copy()
        return self._departures + [f"on {m.address}, {w}" for m in members for w in m.warnings]

    async def open(self) -> None:
        """Raises `UsageError` unless some workers fit, and all of those are alike."""
        await self._connection.open()
        await self._poll_workers()
        if not self._members:
            command = f"dask worker {self._connection.url} --nthreads 1"
            raise UsageError(f"the cluster has no workers. Start one: {command}")
        give_up = time.monotonic() + _INTRODUCTION_PATIENCES * self._patience
        while self._introductions and time.monotonic() < give_up:
            await asyncio.wait(self._introductions.values(), timeout=_POLL_SECONDS)
            if any(member.report for member in self._members.values()):
                give_up = min(give_up, time.monotonic() + self._patience)  # Others can join later.
            await self._poll_workers()
        self.standard = _common_report(self._members.values())
        self._is_open = True
        self._deploy()

    async def watch(self) -> None:
        """Keep up with who comes and goes. It ends only by raising, when no work can be done."""
        manned = time.monotonic()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._poll_workers()
            if self.devices:
                manned = time.monotonic()
            patience = self._patience * (_INTRODUCTION_PATIENCES if self._introductions else 1)
            if time.monotonic() > manned + patience:
                raise MetaschedError("\n  ".join(["no worker is left.", *self._departures]))

    async def run(self, job: Job) -> tuple[str, Any]:
        """The worker that finished it, and the result. That of a lost worker is never heard."""
        losses = 0
        while losses < ATTEMPTS:
            *_, member = await self._vacancies.get()
            if member.ended.done():
                continue
            try:
                return member.address, await member.run(job)
            except (Lost, Unfit) as reason:
                member.end(reason)
                losses += isinstance(reason, Lost)
            finally:
                self._offer(member, len(member.jobs))
        raise Abandoned(f"{ATTEMPTS} workers in a row died or hung while they had this job.")

    async def close(self) -> None:
        self._is_open = False
        goodbyes = [m.dismiss(_GOODBYE_SECONDS) for m in self._members.values() if m.report]
        await asyncio.gather(*goodbyes, return_exceptions=True)
        await self._connection.close()

    async def _poll_workers(self) -> None:
        try:
            heartbeats = await asyncio.wait_for(self._connection.heartbeats(), 2 * self._patience)
        except (OSError, asyncio.TimeoutError) as error:
            url, reason = self._connection.url, str(error) or "it does not answer"
            raise MetaschedError(f"lost the scheduler at {url}: {reason}.") from None
        for address, member in list(self._members.items()):
            patience = self._patience * (1 if member.report else _INTRODUCTION_PATIENCES)
            if address not in heartbeats:
                self._members.pop(address).end(Lost("it died, or left"))
            elif not member.is_heard(heartbeats[address], patience):
                member.end(Lost(f"it was silent for {patience:.0f} s"))
            elif member.ended.done() and isinstance(member.ended.result(), Lost):
                del self._members[address]  # It gets another chance.
        for address in heartbeats.keys() - self._members.keys():
            member = self._members[address] = Member(
                address, self._connection, self._tuner, self._spec
            )
            member.ended.add_done_callback(partial(self._retire, member))
            self._introductions[member] = asyncio.create_task(self._introduce(member))

    async def _introduce(self, member: Member) -> None:
        try:
            await member.introduce()
        except (Lost, Unfit) as reason:
            member.end(reason)
        finally:
            del self._introductions[member]
        self._deploy()

    def _retire(self, member: Member, ended: "asyncio.Future[Lost | Unfit]") -> None:
        reason = ended.result()
        verb = "lost" if isinstance(reason, Lost) else "left out"
        self._departures.append(f"{verb} the worker {member.address}: {reason}")
        if member in self.devices:
            self.devices.remove(member)
            self._deploy()

    def _deploy(self) -> None:
        """Put to work each spare worker whose hardware is free."""
        # In order, so that two tuners choose the same of several that share cores, and take turns.
        for _, member in sorted(self._members.items()) if self._is_open else ():
            if member.report is None or member.ended.done() or member in self.devices:
                continue
            target, hardware = member.report.target, member.report.hardware
            if target.key != self.standard.target.key:
                wanted = self.standard.target.description
                member.end(Unfit(f"it is {target.description}, unlike {wanted}."))
            elif not any(d.report and d.report.hardware & hardware for d in self.devices):
                self.devices.append(member)
                for place in range(DEPTH):
                    self._offer(member, place)

    def _offer(self, member: Member, jobs_ahead: int) -> None:
        self._vacancies.put_nowait((jobs_ahead, next(self._tickets), member))


def _common_report(members: Iterable[Member]) -> WorkerReport:
    reports: dict[str, WorkerReport] = {}
    mismatches: dict[str, str] = {}
    others: dict[str, str] = {}
    for member in members:
        if member.ended.done():
            reason = member.ended.result()
            (mismatches if isinstance(reason, Mismatch) else others)[member.address] = str(reason)
        elif member.report is None:
            others[member.address] = "it is busy with other tasks"
        else:
            reports[member.address] = member.report
    if mismatches:
        raise UsageError(listing("workers must have the tuner's software.", mismatches))
    if not reports:
        raise UsageError(listing("no worker of the cluster can measure this target.", others))
    if len({report.target.key for report in reports.values()}) > 1:
        raise UsageError(
            listing(
                "the workers are not alike, so their timings cannot be compared. "
                "Stop some, or choose with --target or --threads.",
                {address: report.target.description for address, report in reports.items()},
            )
        )
    return min(reports.values(), key=lambda report: report.compilers)


def listing(headline: str, remarks: Mapping[str, str]) -> str:
    groups = defaultdict(list)
    for address, remark in sorted(remarks.items()):
        groups[remark].append(address)
    lines = (f"{', '.join(addresses)}: {remark}" for remark, addresses in groups.items())
    return "\n  ".join([headline, *lines])
