"""What reaches a worker, and how long its server lives."""

import contextlib
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from metasched.workers.forkserver import ForkServer
from metasched.workers.pool import Limits, Pool

LINGERING = """
import os, time
from metasched.workers.forkserver import ForkServer

def server(seconds):
    with ForkServer.shared(seconds) as found:
        return found

first = server(60)
assert server(60) is first
os.environ["CC"] = "another"
second = server(0.01)
assert second is not first and not first.scratch.exists()
while second.scratch.exists():
    time.sleep(0.01)
"""


def test_large_arrays_do_not_count_as_a_workers_memory_and_leave_no_file():
    large = np.arange(1 << 24, dtype="uint16").view(ml_dtypes.bfloat16)
    copies = [large.reshape(-1, 2 << n) for n in range(8)]

    def job():
        return [(x.dtype, x.shape, x.reshape(-1)[-9:].tobytes()) for x in copies]

    with ForkServer.shared() as server, contextlib.closing(Pool(server, 1)) as pool:
        assert pool.run(job, Limits(memory=large.nbytes)) == job()
        assert not list(server.scratch.glob("arrays-*"))


@pytest.mark.slow
def test_a_server_lingers_unless_the_environment_has_changed():
    subprocess.run([sys.executable, "-c", LINGERING], check=True, timeout=60)
