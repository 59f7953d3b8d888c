"""benchmarks/gpu_first_contact, rehearsed on a MOCK machine. Every latency is made up.

Its GPU is in exclusive-process mode, so this also shows that two of our processes never hold it.
"""

import contextlib
import importlib
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from cuda_machine import Machine

TESTS = Path(__file__).parent
COMMAND = TESTS.parents[2] / "benchmarks" / "gpu_first_contact"


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.syspath_prepend(COMMAND)
    return importlib.import_module


@pytest.mark.slow
def test_every_step_passes_and_the_records_can_be_merged(tmp_path, cli):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("metasched_tensorcore")
    machine = Machine(tmp_path / "machine")
    (machine.folder / "cupy.py").write_text("from mock_cupy import *")
    environment = machine.environment | {"PYTHONPATH": f"{machine.folder}:{TESTS}"}
    subprocess.run([sys.executable, COMMAND, "--small", "-o", "out"], env=environment)
    report = json.loads(Path("out/report.json").read_text())
    rehearsed = {name: step for name, step in report.items() if not re.search("torch|table", name)}
    assert {name: step["errors"] for name, step in rehearsed.items() if step["errors"]} == {}
    figures = {name.split()[0]: step["figures"] for name, step in rehearsed.items()}
    assert set(figures) == {"machine", "sample", "model", "check", "sanitize", "arrays"}
    assert figures["sample"]["default_us"] == figures["sanitize"]["cublas_us"] == 1000
    assert figures["model"]["latency_us"] == 1000
    assert cli("records", "merge", "out/records.db").status == 0
    assert re.search(r"matmul.*Mock GPU", cli("records").out)


def test_a_step_that_fails_crashes_or_hangs_stops_no_other(imported):
    running = imported("running")
    passing = partial(running.Found, {"answer": 42})
    steps = [
        running.Step("fails", 60, partial(int, "no number")),
        running.Step("crashes", 60, partial(os._exit, 1)),
        running.Step("hangs", 0.1, signal.pause),
        running.Step("lacks", 60, passing, needs="no_such_package"),
        running.Step("passes", 60, passing),
    ]
    with contextlib.closing(running.Runner(math.inf)) as runner:
        outcomes = list(map(runner.run, steps))
    assert [x["status"] for x in outcomes] == ["failed", "failed", "failed", "skipped", "passed"]
    assert "no number" in outcomes[0]["errors"][0] and outcomes[-1]["figures"] == {"answer": 42}
    assert "no time was left" in running.Runner(0).run(steps[-1])["errors"][0]


def test_the_kit_gives_back_the_same_bytes(imported, tmp_path):
    kit = imported("kit")
    # Dense with the opcodes that it rewrites, and with distances on both sides of its reach.
    content = bytes(random.Random(0).choices(b"\xe8\x48\x8d\x05\x00\xff\x0f\x10\xf0\xef", k=50_000))
    (tmp_path / "code.so").write_bytes(content)
    kit.unpack(kit.pack(tmp_path, ["code.so"]), tmp_path / "there")
    assert (tmp_path / "there" / "code.so").read_bytes() == content
