"""Sharing a host: with other tuners, which take turns, and with processes that do not."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import metasched
from faulty_rules import Sabotage, space_of
from metasched.workers import neighbours
from metasched.workers import pool as pools
from metasched.workers.deadline import Deadline
from metasched.workers.forkserver import ForkServer
from metasched.workers.pool import Limits, Pool
from metasched.workers.turns import Turn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tuners take turns on Linux only")

SMALL = "matmul:m=16,n=32,k=16"
NOBODY = 65534
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

QUEUER = """
import os, sys
from metasched.workers.turns import Turn
from metasched_runtime import host
if cores := {cores}:
    host.processors = lambda: cores
if {user} and os.getuid() == 0:
    os.setuid({user})
turn = Turn(is_alone={is_alone})
while True:
    print(turn.has_come, flush=True)
    input()
"""


@pytest.fixture
def queuer():
    """Starts a process that holds a place in the queue until it is killed."""
    with contextlib.ExitStack() as stack:

        def start(is_alone, cores=None, user=None):
            source = QUEUER.format(is_alone=is_alone, cores=cores, user=user)
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", source], **PIPES))
            stack.callback(process.kill)
            assert process.stdout.readline()
            return process

        yield start


@pytest.fixture
def pool():
    with ForkServer.shared() as server, contextlib.closing(Pool(server, 2)) as opened:
        yield opened


@pytest.fixture
def on_waiting(monkeypatch):
    """Sets what happens each time that a pool with nothing to do finds it is not its turn."""
    return lambda action: monkeypatch.setattr(
        neighbours.Neighbours, "note_wait", lambda *_: action()
    )


def has_turn(*processes):
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    return [process.stdout.readline() == b"True\n" for process in processes]


def kill(process):
    process.kill()
    process.wait()


def test_turns_come_in_order_and_kill_9_gives_one_up(queuer):
    compiling, also_compiling, timing, latecomer = map(queuer, (False, False, True, False))
    assert has_turn(compiling, also_compiling, timing, latecomer) == [True, True, False, False]
    kill(also_compiling)
    assert has_turn(timing, latecomer) == [False, False]
    kill(compiling)
    assert has_turn(timing, latecomer) == [True, False]
    kill(timing)
    assert has_turn(latecomer) == [True]


def test_only_those_that_share_a_core_wait(queuer):
    tuners = [queuer(True, cores) for cores in ({0, 1, 4}, {2, 3}, {5}, {4, 6})]
    assert has_turn(*tuners) == [True, True, True, False]


def test_users_need_only_read_the_queue(queuer, monkeypatch):
    monkeypatch.setenv("METASCHED_TURNS", "/")
    first, second = queuer(True, {4000}, user=NOBODY), queuer(True, {4000})
    assert has_turn(first, second) == [True, False]


def test_a_suspended_tuner_holds_nobody_up(queuer):
    suspended, other = queuer(True), queuer(True)
    suspended.send_signal(signal.SIGSTOP)
    os.waitpid(suspended.pid, os.WUNTRACED)
    assert has_turn(other) == [True]


def test_without_a_queue_nobody_waits(monkeypatch):
    monkeypatch.setenv("METASCHED_TURNS", "/no/such/folder")
    assert Turn(is_alone=True).has_come


def test_waiting_is_not_a_jobs_time(queuer, pool, on_waiting, monkeypatch):
    holder, hours = queuer(True), []
    monkeypatch.setattr(pools, "time", SimpleNamespace(monotonic=lambda: 3600 * len(hours)))
    on_waiting(lambda: hours.append(kill(holder)))
    assert pool.run(partial(time.sleep, 0.3), Limits(seconds=1)) is None
    assert hours


def test_a_deadline_ends_the_wait_and_gives_up_the_place(queuer, pool, on_waiting):
    holder, deadline = queuer(True), Deadline()
    on_waiting(lambda: setattr(deadline, "at", 0))
    assert not list(pool.completed([int], Limits(), deadline))
    kill(holder)
    assert has_turn(queuer(True)) == [True]


def test_a_long_batch_lets_others_in_between_its_jobs(queuer, pool, on_waiting):
    deadline = Deadline()
    batch = pool.completed([int] * 50, Limits(), deadline)
    next(batch)
    timing = queuer(True)
    on_waiting(lambda: setattr(deadline, "at", 0))
    assert len(list(batch)) <= pool.size
    assert has_turn(timing) == [True]


def test_a_run_with_a_time_does_not_wait_for_ever(queuer):
    queuer(True)
    result = metasched.tune(SMALL, time=1)
    assert "another tuner had these cores" in result.warnings[-1]


TUNER = """
import sys, time
import metasched
from metasched.workers.pool import Pool

def logged(job, log=sys.argv[1]):
    kind = "time" if job.func.__name__ in ("trial", "race") else "work"
    def call():
        start, result = time.monotonic(), job()
        with open(log, "a") as file:
            print(start, time.monotonic(), kind, file=file)
        return result
    return call

def meet(progress):
    "Neither takes a second trial before the other has taken one, so that their runs overlap."
    if progress.trials == 1:
        print("ready", flush=True)
        sys.stdin.read()

pack = Pool._pack
Pool._pack = lambda pool, job, limits: pack(pool, logged(job), limits)
workload, seed, out = sys.argv[2:]
result = metasched.tune(workload, trials=12, seed=int(seed), output=out, on_progress=meet)
assert not result.failures and result.trials + result.reused == 12
"""


@pytest.mark.slow
def test_two_tuners_share_a_store_and_never_work_while_the_other_times(tmp_path):
    logs, out = [tmp_path / "first", tmp_path / "second"], tmp_path / "out"
    tuners = [
        subprocess.Popen([sys.executable, "-c", TUNER, log, SMALL, str(seed), out], **PIPES)
        for seed, log in enumerate(logs)
    ]
    assert all(tuner.stdout.readline() for tuner in tuners)
    for tuner in tuners:
        tuner.stdin.close()
    assert [tuner.wait() for tuner in tuners] == [0, 0]
    assert metasched.tune(SMALL, trials=1).reused >= 12
    assert metasched.load(out).name == SMALL

    first, second = (
        [(float(a), float(b), kind) for a, b, kind in map(str.split, log.read_text().splitlines())]
        for log in logs
    )
    assert first[0][0] < second[-1][1] and second[0][0] < first[-1][1]
    for ours, theirs in itertools.product(first, second):
        if "time" in (ours[2], theirs[2]):
            assert ours[1] <= theirs[0] or theirs[1] <= ours[0]


@pytest.mark.parametrize(("wanting", "warning"), [(0.1, None), (3, "other processes took 75%")])
def test_a_busy_neighbour_is_warned_of(monkeypatch, tmp_path, wanting, warning):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "schedstat").write_text(f"{10**9} {int(wanting * 1e9)} 7\n")
    monkeypatch.setattr(neighbours, "Path", lambda _: tmp_path)
    monkeypatch.setattr(neighbours, "NOISY_SHARE", 0.25)
    warnings = metasched.tune(SMALL, space=space_of(Sabotage(faults=("none",)))).warnings
    assert [warning in each for each in warnings] == [True] * bool(warning)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="no scheduler statistics")
def test_the_scheduler_tells_of_a_shared_core(monkeypatch):
    monkeypatch.setattr(neighbours, "NOISY_SHARE", 0.25)
    watcher = neighbours.Neighbours(Deadline())
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            spinner = stack.enter_context(psutil.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(spinner.kill)
            spinner.cpu_affinity([min(os.sched_getaffinity(0))])
        while sum(spinner.cpu_times()[:2]) < 1 and not watcher.warnings():
            time.sleep(0.05)
            watcher.note_timing(spinner.pid)
    assert "timings are noisy" in watcher.warnings()[0]
