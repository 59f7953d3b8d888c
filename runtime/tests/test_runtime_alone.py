"""Artifacts away from the tuner that made them."""

import dataclasses
import runpy
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest

import metasched
import metasched_runtime
from metasched_runtime import host, loading
from metasched_runtime.artifact import Artifact

CHECKOUT = Path(__file__).parents[2]


def test_the_tuner_loads_with_this_very_code():
    assert metasched.load is metasched_runtime.load
    assert metasched.Kernel is metasched_runtime.Kernel
    assert metasched.ArtifactError is metasched_runtime.ArtifactError


@pytest.mark.skipif(host.machine() != "x86_64", reason="the fixtures are for x86-64")
def test_new_and_released_artifacts_need_no_compiler(in_fresh_process):
    script = f"""
assert is_right(load("matmul"))
released = load({str(CHECKOUT / "tests/fixtures/format-1/model")!r})
assert released(np.ones((2, 4), "f")).tolist() == [[18, 22, 26]] * 2
result = list(sys.modules), Path("/proc/self/maps").read_text()
"""
    modules, maps = in_fresh_process(script, PATH="")
    assert not {"tvm", "xgboost", "metasched", "psutil"}.intersection(modules)
    assert "libtvm_runtime" not in maps and "libtvm_compiler" not in maps


def test_an_artifact_holds_no_path_of_this_machine(artifacts, tmp_path):
    metasched.build(f"{CHECKOUT}/examples/ops.py:bilinear", output=tmp_path / "out")
    places = [CHECKOUT, sys.prefix, sys.base_prefix, tempfile.gettempdir()]
    for folder in (tmp_path / "out", artifacts / "model"):
        for file in folder.iterdir():
            assert [p for p in places if f"{p}/".encode() in file.read_bytes()] == [], file


def test_another_devices_artifact_asks_for_its_plugin(artifacts, monkeypatch):
    artifact = dataclasses.replace(Artifact.read(artifacts / "matmul"), target={"kind": "cuda"})
    monkeypatch.setattr(loading.Artifact, "read", lambda folder: artifact)
    monkeypatch.setattr(metadata, "entry_points", lambda group: [])
    with pytest.raises(metasched_runtime.ArtifactError, match=r"is for cuda.*Install metasched"):
        metasched_runtime.load("anywhere")


def test_installing_on_windows_fails_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", mock.Mock())
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="install it in WSL"):
        runpy.run_path(CHECKOUT / "runtime" / "hatch_build.py")
