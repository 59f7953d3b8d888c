"""The code that runs inside the fork server and its workers."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import pickle
import resource
import shutil
import signal
import sys
import traceback
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from metasched_runtime.quick_import import without_torch

_PRELOADED = ("metasched.measure.jobs", "metasched.cost.features", "metasched.space.space")
_PR_SET_PDEATHSIG = 1
_STACK_BYTES = 8 << 20
_THREAD_BYTES = _STACK_BYTES + (1 << 20)
"""What a thread maps by being there: its stack, its own variables and a malloc arena."""


def serve() -> NoReturn:
    """Fork and end workers on request, until the owner goes away."""
    owner, scratch = Connection(int(sys.argv[1])), Path(sys.argv[2])
    workers: set[int] = set()
    try:
        with without_torch():
            for module in _PRELOADED:
                importlib.import_module(module)
        gc.freeze()  # Else each worker's collector would copy every page that it shares with us.
        while True:
            request, argument = owner.recv()
            if request == "end":
                workers.discard(argument)
                owner.send(_end(argument))
                continue
            handle = reduction.recv_handle(owner)
            if (pid := os.fork()) == 0:
                owner.close()
                sys.path[:] = argument
                _work(Connection(handle), scratch)
            os.close(handle)
            workers.add(pid)
            owner.send(pid)
    except (EOFError, ConnectionError):
        for pid in workers:
            _end(pid)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _end(pid: int) -> int:
    for kill in (os.killpg, os.kill):  # The group holds any compiler that the worker has started.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(connection: Connection, scratch: Path) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            _bound_thread_stacks()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        log = os.open(scratch / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable()
        process = psutil.Process()
        baseline = getattr(process.memory_info(), "data", None)
        cores = os.cpu_count() or 1  # Some libraries ignore a quota.
        while True:
            memory = connection.recv()
            job: Any = connection.recv_bytes()
            os.ftruncate(log, 0)
            if baseline is not None:
                threads = process.num_threads() + cores  # The job may start a pool of its own.
                _limit_memory(baseline + memory + threads * _THREAD_BYTES)
            job = pickle.loads(job)  # Its bytes need not stay while it runs.
            connection.send(job())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _bound_thread_stacks() -> None:
    """A new thread maps a stack as large as `ulimit -s`, and all of it counts as memory."""
    if resource.getrlimit(resource.RLIMIT_STACK)[0] > _STACK_BYTES:
        libc, attributes = ctypes.CDLL(None), (ctypes.c_uint64 * 16)()  # Holds a pthread_attr_t.
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
        libc.pthread_setattr_default_np(attributes)


def _limit_memory(size: int) -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    size = size if ceiling == resource.RLIM_INFINITY else min(size, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (size, ceiling))
