"""kill -9, at any moment. METASCHED_KILLS says how many random ones, and METASCHED_SEED which."""

import contextlib
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import metasched
from metasched.searching import Store
from metasched.store.records import study_summaries
from metasched.workers.scratch import Scratch

WORKLOAD = "matmul:m=48,n=64,k=32"
KILLS = int(os.environ.get("METASCHED_KILLS", "3"))
NEW_TRIALS = 10

TUNER_THAT_STOPS = """
import itertools, os, signal, sys
from metasched.cli import main, progress
from metasched.store.database import Database
from metasched.workers.pool import Pool

lines, steps = (itertools.count(-int(n)) for n in sys.argv[1:3])
is_counting = next(lines) >= 0

def report(self, state):
    global is_counting
    print(progress.describe(state), file=sys.stderr)
    is_counting = next(lines) >= 0

def step(method):
    def counted(*args):
        result = method(*args)
        if is_counting and not next(steps):
            print("stopping", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGSTOP)
        return result
    return counted

progress._PlainLines.__call__ = report
Pool._start, Database.execute = step(Pool._start), step(Database.execute)
main.main(sys.argv[3:])
"""
"""After so many lines of progress, and so many more jobs or statements. Its workers run on."""


def family_of(tuner):
    return [tuner, *tuner.children(recursive=True)]


def kill_all(tuner):
    """As a power cut or a container's end would, which leaves nobody to tidy up."""
    family = family_of(tuner)
    for how in (signal.SIGSTOP, signal.SIGKILL):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(how)


WAYS = [kill_all, psutil.Popen.kill, lambda tuner: os.killpg(tuner.pid, signal.SIGKILL)]


def stored_trials():
    with contextlib.closing(Store()) as store:
        assert store.execute("PRAGMA integrity_check") == [("ok",)]
        return sum(study.trials for study in study_summaries(store))


def assert_right(folder):
    a, b = np.ones((48, 32), "f"), np.ones((32, 64), "f")
    np.testing.assert_array_equal(metasched.load(folder)(a, b), a @ b)


def survivors(folder):
    """Workers and compilers all have a path under `folder` on their command lines."""
    for _ in range(600):
        found = psutil.process_iter(["cmdline"])
        if not (alive := [p for p in found if str(folder) in " ".join(p.info["cmdline"] or ())]):
            break
        time.sleep(0.1)
    return alive


@pytest.mark.slow
def test_kills_at_random_moments(tmp_path):
    rng = random.Random(int(os.environ.get("METASCHED_SEED") or 0))
    scratch, out = tmp_path / "tmp", tmp_path / "out"
    scratch.mkdir()

    def start(trials, lines=1000, steps=0):
        arguments = lines, steps, "tune", WORKLOAD, "-o", out, "--trials", trials
        return psutil.Popen(
            [sys.executable, "-c", TUNER_THAT_STOPS, *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, "TMPDIR": str(scratch)},
            start_new_session=True,
        )

    for kill in range(KILLS):
        before, ruins = stored_trials(), list(scratch.iterdir())
        # Killed while it starts, among its trials, or in its final and export.
        lines = (0, rng.randint(1, NEW_TRIALS), NEW_TRIALS + 1)[kill % 3]
        with start(before + NEW_TRIALS, lines, rng.randrange(8)) as tuner:
            said = "".join(itertools.takewhile(lambda line: line != "stopping\n", tuner.stderr))
            WAYS[(kill + kill // 3) % len(WAYS)](tuner)
        assert tuner.returncode == -signal.SIGKILL, said
        reported = max(map(int, re.findall(r"(\d+) trials", said)), default=0)
        assert survivors(tmp_path) == []
        assert stored_trials() >= before + reported
        assert not any(ruin.exists() for ruin in ruins)
        if (out / "metasched.json").exists():
            assert_right(out)

    wanted = stored_trials() + 1
    with start(wanted) as tuner:
        said = tuner.stderr.read()
    assert tuner.returncode == 0, said
    assert stored_trials() == wanted
    assert_right(out)
    assert list(scratch.iterdir()) == []
    assert len(list(out.iterdir())) == 6


EXPORT_THAT_DIES = """
import dataclasses, itertools, os, sys
from pathlib import Path
from metasched.link.folder import write
from metasched_runtime.artifact import Artifact

steps = itertools.count(-int(sys.argv[3]))
def mortal(function):
    return lambda *args: function(*args) if next(steps) else os.kill(os.getpid(), 9)
os.fsync, Path.replace = mortal(os.fsync), mortal(Path.replace)
source, names = Path(sys.argv[1]), ("metasched.h", "metasched.txt", "libmetasched.so.1")
artifact = dataclasses.replace(Artifact.read(source), folder=Path(sys.argv[2]))
write([(artifact, lambda files: {name: (source / name).read_bytes() for name in names})])
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 4, 6, 9])
def test_a_kill_inside_an_export_leaves_the_old_artifact(tmp_path, step):
    old, new = tmp_path / "old", tmp_path / "new"
    metasched.build(WORKLOAD, output=old)
    metasched.build("matmul:m=4,n=4,k=4", output=new)
    files = set(old.iterdir())
    export = subprocess.run([sys.executable, "-c", EXPORT_THAT_DIES, new, old, str(step)])
    assert export.returncode == -signal.SIGKILL
    assert_right(old)
    metasched.build(WORKLOAD, output=old)
    assert set(old.iterdir()) == files


WRITE_THAT_DIES = """
import os
from metasched.store.database import Database
store = Database()
store.execute("PRAGMA cache_size = 1")
with store.transaction():
    store.execute("UPDATE trials SET features = zeroblob(100000), latency = 0")
    os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_a_kill_inside_a_write_is_undone_even_by_a_reader(tmp_path):
    metasched.tune(WORKLOAD, trials=2)
    whole = (tmp_path / "records.db").read_bytes()
    subprocess.run([sys.executable, "-c", WRITE_THAT_DIES])
    assert (tmp_path / "records.db").read_bytes() != whole
    assert metasched.build(WORKLOAD, output=tmp_path / "out").sources == ["records"]
    assert (tmp_path / "records.db").read_bytes() == whole
    assert not (tmp_path / "records.db-journal").exists()


def test_only_abandoned_temporary_files_are_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    live, dead, precious = Scratch(), Scratch(), tmp_path / "precious"
    os.close(dead.lock)
    (precious / "data").mkdir(parents=True)
    (tmp_path / f"{dead.path.name}-link").symlink_to(precious)
    Scratch().close()
    assert [path.exists() for path in (live.path, dead.path, precious / "data")] == [1, 0, 1]
    live.close()
