"""Whatever happens to the cache or to a model's files costs speed, and never the result."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import metasched
import scaling
from metasched import InferenceSession, MachineError
from metasched_dropin import builds, cache
from metasched_runtime.onnx import content
from scaling import X, calls, factor_of


def is_cached(session):
    return metasched.explain(session).graphs[0].is_cached


def fill(key, moment):
    with cache.entry(key) as folder:
        (folder / "file").write_bytes(bytes(100_000))
        os.utime(folder, (moment, moment))
    return folder


def test_a_build_serves_any_cores_and_threads_with_no_compiler(tmp_path, monkeypatch):
    path = scaling.save(tmp_path / "model.onnx", 2, False)
    assert not is_cached(InferenceSession(path, threads=1))
    monkeypatch.setattr(builds.host, "cores", lambda: 64)
    monkeypatch.setenv("PATH", "")
    for session in (InferenceSession(path), InferenceSession(path, threads=5)):
        assert is_cached(session) and factor_of(session) == 2


def test_it_drops_what_was_used_least_recently_and_nothing_of_others(monkeypatch):
    monkeypatch.setenv("METASCHED_CACHE_GB", "3.5e-4")
    first = fill("a", 0)
    shutil.copytree(first, first.with_name("backup"))
    (first.with_name("0" * 32)).mkdir()
    (first.with_name("0" * 32) / "note.json").write_bytes(bytes(1_000_000))
    for moment, key in enumerate("bcad", 1):
        fill(key, moment)
    kept = sorted(x.name for x in first.parent.iterdir() if x.is_dir())
    assert kept == ["0" * 32, "a", "backup", "c", "d"]
    assert first.stat().st_mode & 0o077 == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_external", [False, True])
def test_a_session_keeps_the_content_that_it_was_opened_on(tmp_path, is_external):
    path = scaling.save(tmp_path / "model.onnx", 2, is_external)
    sessions = InferenceSession(path), InferenceSession(path)
    assert list(map(is_cached, sessions)) == [False, True]
    scaling.save(path, 3, is_external)
    shutil.rmtree(tmp_path / "cache")
    for session in sessions:
        with pytest.warns(UserWarning, match="took a call"):
            assert session.run(["y"], {"x": X.tolist()})[0][0, 1] == 2
        assert (factor_of(session), calls(session)) == (2, (1, 1))


@pytest.mark.slow
def test_files_that_change_during_a_start_poison_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = scaling.save(tmp_path / "model.onnx", 2, is_external=True)

    def changing(original, factor):
        def changed(*args, **keywords):
            scaling.save(path, factor, is_external=True)
            return original(*args, **keywords)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(content, "_copy", changing(content._copy, 3))
        patch.setattr(builds, "_built", changing(builds._built, 4))
        assert factor_of(InferenceSession(path.read_bytes())) == 3
    assert factor_of(InferenceSession(path.read_bytes())) == 4
    session = InferenceSession(scaling.save(path, 3, is_external=True).read_bytes())
    assert (factor_of(session), is_cached(session)) == (3, True)


def test_only_files_in_the_models_folder_are_copied(tmp_path):
    (tmp_path / "model").mkdir()
    path = scaling.save(tmp_path / "model/model.onnx", is_external=True)
    assert list(content.Content(path, None).identity[1]) == ["w.bin"]
    path.with_name("w.bin").rename(tmp_path / "w.bin")
    path.with_name("w.bin").symlink_to(tmp_path / "w.bin")
    assert not content.Content(path, None).identity[1]


@pytest.mark.slow
def test_a_failure_is_not_remembered_and_costs_no_earlier_build(monkeypatch):
    def start_with_no_compiler():
        def fail(*args, **keywords):
            raise MachineError("no compiler")

        with monkeypatch.context() as patch:
            patch.setattr(builds, "_built", fail)
            return InferenceSession(scaling.model())

    with pytest.warns(UserWarning, match="no compiler"):
        assert factor_of(start_with_no_compiler()) == 2
    assert not InferenceSession(scaling.model()).fallbacks
    Path(os.environ["METASCHED_DB"]).write_text("This is no store." * 9)
    with pytest.warns(UserWarning, match="newer records"):
        assert is_cached(InferenceSession(scaling.model()))
    monkeypatch.setattr(builds, "records_stamp", lambda *args: "tuned since")
    session = start_with_no_compiler()
    assert (factor_of(session), calls(session)) == (2, (1, 0))


@pytest.mark.slow
def test_a_build_that_a_busy_machine_may_have_slowed_is_tried_once_more(monkeypatch):
    original = builds._built

    def slowed(*args, **keywords):
        note = original(*args, **keywords)
        note.warnings.append("passed over the defaults of matmul: timeout: it took too long")
        return note

    monkeypatch.setattr(builds, "_built", slowed)
    with pytest.warns(UserWarning, match="passed over"):
        starts = [is_cached(InferenceSession(scaling.model())) for _ in range(3)]
    assert starts == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_a_cache_that_takes_nothing_still_gives_compiled_code(tmp_path, monkeypatch, fault):
    original = content.Content.archive

    def archive(self, folder, path):
        if path.is_relative_to(tmp_path / "cache"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(self, folder, path)

    monkeypatch.setattr(content.Content, "archive", archive)
    if fault == "unwritable":
        (tmp_path / "cache").touch()  # Root would ignore a folder's permissions.
    with pytest.warns(UserWarning, match="cannot keep this build"):
        session = InferenceSession(scaling.model())
    assert (factor_of(session), calls(session)) == (2, (1, 0))
    left = [[x.name for x in entry.glob("[!.]*")] for entry in tmp_path.glob("cache/builds/*/")]
    assert left == [["kernels"]] * (fault == "full")


FORKING = """
import os, threading, metasched, scaling
from metasched.workers.forkserver import ForkServer

sessions, is_building, may_go_on = [], threading.Event(), threading.Event()
original = ForkServer.fork
ForkServer.fork = lambda self: (is_building.set(), may_go_on.wait(), original(self))[-1]
start = lambda factor: sessions.append(metasched.InferenceSession(scaling.model(factor)))
builder = threading.Thread(target=start, args=[2])
builder.start()
is_building.wait()
parent_is_done, finish = os.pipe()
if (child := os.fork()) == 0:
    start(3)
    os.read(parent_is_done, 1)
    start(2)
    factors = list(map(scaling.factor_of, sessions))
    os._exit(factors != [3, 2] or {*map(scaling.calls, sessions)} != {(1, 0)})
may_go_on.set()
builder.join()
os.write(finish, b".")
assert os.waitpid(child, 0)[1] == 0 and scaling.factor_of(sessions[0]) == 2
"""


@pytest.mark.slow
def test_a_fork_during_a_build_holds_up_neither_process():
    subprocess.run(
        [sys.executable, "-c", FORKING], cwd=Path(__file__).parent, check=True, timeout=600
    )
