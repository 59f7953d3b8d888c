"""Worker processes with deadlines. Whatever a job does, the caller gets a result or a `Failure`.

Only a fault of the machine is raised, since every other job would meet it too.
"""

import contextlib
import ctypes
import functools
import math
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import TypeVar

from metasched.errors import MachineError, MetaschedError, Reject, RuleError, WrongResult
from metasched.language.trial import Cause, Failure
from metasched.workers.deadline import Deadline
from metasched.workers.forkserver import ForkServer, Worker
from metasched.workers.neighbours import Neighbours
from metasched.workers.parcel import Parcel
from metasched.workers.scratch import require_space
from metasched.workers.turns import Turn

T = TypeVar("T")

_POLL_SECONDS = 0.1
_QUEUE_SECONDS = 0.01
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OUT_OF_MEMORY = ("bad_alloc", "out of memory", "MemoryError", "Cannot allocate memory")
_CAUSES: dict[type[Exception], Cause] = {
    Reject: "rejected",
    WrongResult: "wrong",
    RuleError: "rule",
}


@dataclass(frozen=True)
class Limits:
    """What one job may use."""

    seconds: float = math.inf
    memory: int = 1 << 30
    on_error: Cause = "crash"
    """How an unexpected exception is counted."""
    is_alone: bool = False
    """It times something, so no other tuner may use these cores meanwhile."""


@dataclass(frozen=True)
class _Running:
    position: int
    due: float
    turn: Turn
    parcel: Parcel

    def end(self) -> None:
        self.turn.leave()
        self.parcel.close()


class Pool:
    """Up to `size` long-lived workers, started when needed."""

    def __init__(self, server: ForkServer, size: int) -> None:
        self.size = size
        self._server = server
        self._idle: list[Worker] = []

    def close(self) -> None:
        """End the workers. The pool stays usable, and starts fresh ones."""
        while self._idle:
            self._server.end(self._idle.pop())

    def run(self, job: Callable[[], T], limits: Limits) -> T | Failure:
        return self.map([job], limits)[0]

    def map(self, jobs: Sequence[Callable[[], T]], limits: Limits) -> list[T | Failure]:
        results = dict(self.completed(jobs, limits, Deadline()))
        return [results[position] for position in range(len(jobs))]

    def completed(
        self, jobs: Sequence[Callable[[], T]], limits: Limits, deadline: Deadline
    ) -> Iterator[tuple[int, T | Failure]]:
        """Each job's position and result as it finishes. At the deadline the rest are dropped."""
        waiting, neighbours = deque(enumerate(jobs)), Neighbours.current()
        busy: dict[Worker, _Running] = {}
        turn: Turn | None = None  # The next job's. Its time starts only once that has come.
        try:
            while (waiting or busy) and not deadline.passed:
                while waiting and len(busy) < self.size:
                    turn = turn or Turn(is_alone=limits.is_alone)
                    if not (turn.has_come or neighbours.must_jump_queue()):
                        break
                    position, job = waiting.popleft()
                    parcel = self._pack(job, limits)
                    worker, due = self._start(parcel, limits), time.monotonic() + limits.seconds
                    busy[worker] = _Running(position, due, turn, parcel)
                    turn = None
                since = time.monotonic()
                wait([w.connection for w in busy], _QUEUE_SECONDS if turn else _POLL_SECONDS)
                if not busy:
                    neighbours.note_wait(time.monotonic() - since)
                for worker, running in list(busy.items()):
                    if worker.connection.poll():
                        if limits.is_alone:
                            neighbours.note_timing(worker.pid)
                        busy.pop(worker).end()
                        yield running.position, self._finish(worker)
                    elif time.monotonic() > running.due:
                        self._server.end(worker)
                        busy.pop(worker).end()
                        detail = f"stopped after {limits.seconds:.1f} s"
                        yield running.position, Failure("timeout", detail)
        finally:
            if turn:
                turn.leave()
            for running in busy.values():
                running.end()
            for worker in busy:
                self._server.end(worker)

    def _pack(self, job: Callable[[], object], limits: Limits) -> Parcel:
        try:
            return Parcel(functools.partial(_attempt, job, limits), self._server.scratch)
        except OSError as error:
            require_space(self._server.scratch, str(error))
            raise

    def _start(self, parcel: Parcel, limits: Limits) -> Worker:
        while self._idle and self._idle[-1].connection.poll():  # An idle one only speaks by dying.
            self._server.end(self._idle.pop())
        worker = self._idle.pop() if self._idle else self._server.fork()
        with contextlib.suppress(ConnectionError):  # Its death shows when the result is read.
            worker.connection.send(limits.memory)
            worker.connection.send_bytes(parcel.content)
        return worker

    def _finish(self, worker: Worker) -> T | Failure:
        try:
            result: T | Failure | MachineError = worker.connection.recv()
        except (EOFError, ConnectionError):
            code = self._server.end(worker)
            how = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
            printed = worker.log.read_text(errors="replace") if worker.log.exists() else ""
            result = _failure("crash", f"the worker ended with {how}.\n{printed[-4000:]}".strip())
        else:
            if isinstance(result, MachineError):
                self._server.end(worker)
                require_space(self._server.scratch, str(result))
                raise result
            if isinstance(result, Failure) and result.cause in ("wrong", "crash", "memory"):
                self._server.end(worker)  # It may have written anywhere in its heap.
            else:
                self._idle.append(worker)
        if isinstance(result, Failure) and result.cause != "rejected":
            require_space(self._server.scratch, result.detail)
        return result


def _attempt(job: Callable[[], T], limits: Limits) -> T | Failure | MachineError:
    if not limits.is_alone:  # Kernels are timed with the allocator that they will be used with.
        _keep_freed_memory()
    try:
        return job()
    except MachineError as error:
        return MachineError(str(error))
    except (Reject, MetaschedError) as error:
        return _failure(_CAUSES.get(type(error), limits.on_error), str(error))
    except Exception:
        return _failure(limits.on_error, traceback.format_exc())


def _keep_freed_memory() -> None:
    """Some of TVM's primitives take and free megabytes, which glibc would fault in each time."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _failure(cause: Cause, detail: str) -> Failure:
    return Failure("memory" if any(sign in detail for sign in _OUT_OF_MEMORY) else cause, detail)
