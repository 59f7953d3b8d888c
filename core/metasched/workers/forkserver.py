"""The process that workers are forked from.

Importing TVM takes seconds and forking takes milliseconds, so a crashed worker is cheap to replace.
The server watches its owner's socket: however the owner ends, every worker and temporary file goes.
`multiprocessing`'s server will not do, since its children import the user's main script again.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, ClassVar

from metasched.errors import MetaschedError
from metasched.workers.scratch import Scratch
from metasched_runtime import host

_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}  # A process with threads cannot safely fork.
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; import metasched.workers.worker as w; w.serve()"


@dataclass(frozen=True)
class Worker:
    pid: int
    connection: Connection
    log: Path
    """What it has printed during its current job."""


class ForkServer:
    _shared: ClassVar["ForkServer | None"] = None
    _lock: ClassVar[threading.RLock] = threading.RLock()

    @classmethod
    @contextlib.contextmanager
    def shared(cls, linger_s: float = 0.0) -> Iterator["ForkServer"]:
        """The process's one server. It lives while anyone is in here, and `linger_s` longer."""
        with cls._lock:
            if cls._shared and cls._shared._inherited != _inheritance():
                cls._shared._close_if_unused()
            server = cls._shared = cls._shared or cls()
            server._users += 1
        try:
            yield server
        finally:
            with cls._lock:
                server._users -= 1
                if server._closer:
                    server._closer.cancel()
                if linger_s and server._process.poll() is None:
                    server._closer = threading.Timer(linger_s, server._close_if_unused)
                    server._closer.daemon = True
                    server._closer.start()
                else:
                    server._close_if_unused()

    def _close_if_unused(self) -> None:
        with self._lock:
            if self._users == 0 and self is ForkServer._shared:
                ForkServer._shared = None
                self._close()

    @classmethod
    def _disown(cls) -> None:
        """In a forked child, which must not talk to its parent's server or keep it alive."""
        if cls._shared is not None:
            cls._shared._connection.close()
        cls._shared, cls._lock = None, threading.RLock()

    def __init__(self) -> None:
        self._scratch = Scratch()
        self.scratch = self._scratch.path
        self._users, self._has_forked = 0, False
        self._inherited = _inheritance()
        self._closer: threading.Timer | None = None
        ours, theirs = socket.socketpair()
        environment = {**os.environ, **_ENVIRONMENT, "TMPDIR": str(self.scratch)}
        environment.pop("TVM_NUM_THREADS", None)
        with theirs, (self.scratch / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), self.scratch, *sys.path],
                pass_fds=[theirs.fileno(), self._scratch.lock],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C is the owner's to handle.
            )
        if sys.platform == "linux":  # OpenMP may have pinned this thread, and so its child.
            os.sched_setaffinity(self._process.pid, host.processors())
        self._connection = Connection(ours.detach())

    def fork(self) -> Worker:
        ours, theirs = Pipe()
        self._has_forked = True
        with theirs:
            pid = self._ask(("fork", sys.path), theirs)
        return Worker(pid, ours, self.scratch / f"{pid}.log")

    def end(self, worker: Worker) -> int:
        """Kill `worker` if it still runs. Returns its exit code: a signal's number, negated."""
        code = self._ask(("end", worker.pid))
        worker.connection.close()
        return code

    def _ask(self, request: tuple[str, Any], handle: Connection | None = None) -> int:
        with self._lock:
            try:
                self._connection.send(request)
                if handle is not None:
                    reduction.send_handle(self._connection, handle.fileno(), self._process.pid)
                return int(self._connection.recv())
            except (EOFError, OSError):
                log = (self.scratch / "server.log").read_text(errors="replace")
                raise MetaschedError(f"the process that starts workers has died.\n{log}") from None

    def _close(self) -> None:
        # Closing alone would not do, if a fork has copied the socket since it was made.
        with (
            contextlib.suppress(OSError),
            socket.socket(fileno=os.dup(self._connection.fileno())) as ours,
        ):
            ours.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        if not self._has_forked:
            self._process.kill()  # It may still be importing.
        self._process.wait()
        self._scratch.close()


def _inheritance() -> object:
    """What a server has from its owner at its start, and does not see change."""
    return dict(os.environ), host.processors()


os.register_at_fork(after_in_child=ForkServer._disown)
