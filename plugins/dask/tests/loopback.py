"""A real `dask scheduler` and real `dask worker`s, which listen on 127.0.0.1 alone."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time

import psutil

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def eventually(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
    return result


class Loopback:
    def __init__(self, folder, *flags):
        """`flags` are for the scheduler and every worker."""
        self.folder, self._flags, self._processes = folder, flags, []
        file = folder / "scheduler.json"
        self.scheduler, _ = self._start(
            ["scheduler", "--port", "0", "--scheduler-file", file], r"Scheduler at: +(\S+)"
        )
        text = eventually(lambda: file.exists() and file.read_text().strip())
        self.address = json.loads(text)["address"]

    def add_worker(self, *flags, cores=None):
        """Its process and its address, once the scheduler knows it."""
        arguments = ["worker", self.address, "--nthreads", "1", *flags]
        return self._start(arguments, r"(?s)Start worker at: +(\S+).*Registered to", cores)

    def close(self):
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (process, *process.children(recursive=True)):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()

    def _start(self, arguments, ready, cores=None):
        log = self.folder / f"{len(self._processes)}.log"
        with log.open("w") as file:
            process = psutil.Popen(
                [*DASK, *arguments, *LOOPBACK, *self._flags],
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, "TMPDIR": str(self.folder)},
                preexec_fn=cores and (lambda: os.sched_setaffinity(0, cores)),
            )
        self._processes.append(process)

        def announcement():
            assert process.poll() is None, log.read_text()
            return re.search(ready, log.read_text())

        return process, eventually(announcement)[1]
