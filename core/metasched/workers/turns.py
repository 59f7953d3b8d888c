"""Taking turns with the host's other tuners, so that none works on a core while another times.

The queue is a set of record locks on a folder that every user can read. A lock's offset is its
ticket's row, plus the cores that it wants. Only read locks are used, so placing one never blocks
and needs no right to write, and the kernel drops them however their process ends. A ticket's turn
has come when no earlier one clashes with it, so none starves and no two wait for each other.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import struct
import sys
import time
from collections.abc import Iterator

import psutil

from metasched_runtime import host

_ROW = 1 << 12
"""A byte for each core. Odd rows want their cores alone, and even rows share them."""
_DOORWAY = 1
"""The row held while a ticket is drawn, so that a later ticket cannot overlook this one."""
_FLOCK = struct.Struct("hhqqi4x")


class Turn:
    """A place in the queue for this process's cores, from now until `leave`."""

    def __init__(self, *, is_alone: bool) -> None:
        self._queue = _open(os.environ.get("METASCHED_TURNS") or "/tmp")
        self._cores = set() if self._queue is None else {c % _ROW for c in host.processors()}
        self._mark(_DOORWAY)
        self._row = 2 * (time.monotonic_ns() // 1000) + is_alone
        self._mark(self._row)
        self._clear(_DOORWAY)

    @property
    def has_come(self) -> bool:
        return not any(
            (start // _ROW % 2 or self._row % 2)
            and not self._cores.isdisjoint(range(start % _ROW, start % _ROW + min(length, _ROW)))
            and not _is_suspended(pid)
            for start, length, pid in self._others(0, self._row * _ROW)
        )

    def leave(self) -> None:
        self._clear(self._row)

    def _mark(self, row: int) -> None:
        for _, pairs in itertools.groupby(enumerate(sorted(self._cores)), lambda p: p[1] - p[0]):
            adjacent = [core for _, core in pairs]
            self._lock(fcntl.LOCK_SH | fcntl.LOCK_NB, row * _ROW + adjacent[0], len(adjacent))

    def _clear(self, row: int) -> None:
        self._lock(fcntl.LOCK_UN, row * _ROW, _ROW)

    def _lock(self, how: int, start: int, length: int) -> None:
        if self._queue is not None:
            fcntl.lockf(self._queue, how, length, start)

    def _others(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The start, length and process of each lock that others hold there, in order."""
        if self._queue is None or start >= stop:
            return
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, stop - start, 0)
        kind, _, found, length, pid = _FLOCK.unpack(fcntl.fcntl(self._queue, fcntl.F_GETLK, query))
        if kind != fcntl.F_UNLCK and length:  # One with no end is some other program's.
            yield from self._others(start, found)
            yield found, length, pid
            yield from self._others(found + length, stop)


@functools.cache  # Closing any descriptor of the folder would drop all of this process's locks.
def _open(folder: str) -> int | None:
    """None where there can be no queue, and so nobody to wait for."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            queue = os.open(folder, os.O_RDONLY)
            fcntl.lockf(queue, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
            fcntl.lockf(queue, fcntl.LOCK_UN, 1)
            return queue
    return None


def _is_suspended(pid: int) -> bool:
    """By Ctrl-Z or a debugger. It uses no core, and may stay so for days."""
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except (psutil.Error, ValueError):  # It is hidden from this user, or in another container.
        return False
