"""Surviving a fork by another thread, which leaves the child with whatever was half done."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from metasched import MachineError

T = TypeVar("T")

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; import {0}; {0}._serve()"

_building = threading.Lock()
_was_interrupted = False
"""Whether this process was forked in the middle of a build."""


@contextlib.contextmanager
def one_build_at_a_time() -> Iterator[None]:
    with _building:
        yield


def with_sound_compiler(job: Callable[[], T]) -> T:
    """Run `job` here, or in a new process if a fork may have left the compiler locked."""
    if not _was_interrupted:
        return job()
    try:
        request = pickle.dumps(job)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise MachineError(f"this process was forked during a build, and {error}.") from None
    command = sys.executable, "-c", _BOOT.format(__name__), *sys.path
    done = subprocess.run(command, input=request, capture_output=True, check=False)
    if done.returncode:
        raise MachineError(f"the build's process failed.\n{done.stderr.decode(errors='replace')}")
    outcome: T | Exception = pickle.loads(done.stdout)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _serve() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # Nothing that the job prints is part of the answer.
        try:
            outcome = pickle.load(sys.stdin.buffer)()
        except Exception as error:
            outcome = error
        pickle.dump(outcome, answer)


def _in_child() -> None:
    global _building, _was_interrupted
    _was_interrupted |= _building.locked()
    _building = threading.Lock()


os.register_at_fork(after_in_child=_in_child)
