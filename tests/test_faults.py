"""A candidate that crashes, hangs or exhausts memory costs one trial, and no more."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
from tvm import te

import metasched
from faulty_rules import Sabotage, space_of
from metasched.language.trial import UNTUNED
from metasched.search import loop, proposer
from metasched.searching import open_session
from metasched.workers.pool import Limits

SMALL = "matmul:m=8,n=16,k=8"


def test_each_bad_kernel_costs_one_trial_and_is_counted_by_cause():
    faults = ("none", "kernel-crashes", "kernel-hangs", "kernel-hoards", "kernel-is-wrong")
    result = metasched.tune(SMALL, trials=50, space=space_of(Sabotage(faults=faults)))
    assert result.trials == len(faults)
    assert result.failures == {"crash": 1, "timeout": 1, "memory": 1, "wrong": 1}
    assert result.error is None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("rule-crashes", "crash"),
        ("rule-hangs", "timeout"),
        ("rule-hoards", "memory"),
        ("rule-raises", "rule"),
    ],
)
def test_a_bad_rule_costs_one_trial(fault, cause, monkeypatch):
    if cause == "timeout":
        monkeypatch.setattr(
            proposer, "SCHEDULING", dataclasses.replace(proposer.SCHEDULING, seconds=2)
        )
    result = metasched.tune(SMALL, trials=1, space=space_of(Sabotage(faults=(fault,))))
    assert (result.trials, result.failures) == (1, {cause: 1})


def test_a_bug_in_a_rule_is_reported_under_its_name():
    result = metasched.tune(SMALL, space=space_of(Sabotage(faults=("rule-raises",))))
    assert "rule 'sabotage' (faulty_rules)" in result.error
    assert "KeyError: 'a typo'" in result.error


def test_when_all_fail_the_run_stops_early_with_the_untuned_program(tmp_path):
    space = space_of(Sabotage(faults=("kernel-crashes",), variants=1000))
    result = metasched.tune(SMALL, trials=500, space=space, output=tmp_path / "out")
    assert loop.HOPELESS_AFTER <= result.trials < 30
    assert "SIGABRT" in result.error
    assert result.latency_s == result.untuned_latency_s
    a, b = np.ones((8, 8), "f"), np.ones((8, 16), "f")
    np.testing.assert_array_equal(metasched.load(tmp_path / "out")(a, b), a @ b)


def test_a_space_that_refuses_everything_stops():
    result = metasched.tune(SMALL, trials=500, space=space_of(Sabotage(faults=("rule-refuses",))))
    assert result.trials == 0
    assert result.rejected > 0
    assert "sabotage: not today" in result.error


def test_the_result_is_never_slower_than_the_untuned_program():
    result = metasched.tune(SMALL, space=space_of(Sabotage(faults=("kernel-dawdles",))))
    assert (result.trials, result.failures) == (1, {})
    assert result.latency_s == result.untuned_latency_s
    assert result.traces[0].steps == ()


MANY_CORES = """
import functools, threading
import metasched

def on_every_core(nbytes):
    everyone = threading.Barrier(193, timeout=60)
    def work():
        workspace = bytes(nbytes)  # Mapped, and never touched.
        everyone.wait()
    for _ in range(192):
        threading.Thread(target=work, daemon=True).start()
    everyone.wait()
    return "ran"

with metasched.searching.open_session("matmul:m=1024,n=1024,k=1024", {"threads": 192}) as session:
    bench, workload = session.bench, session.program.tasks[0].workload
    limits = bench._limits(workload, 100)
    print(bench.workers.run(functools.partial(on_every_core, 1024 * 1024 * 8), limits))
    print(bench.workers.run(functools.partial(bytes, 1 << 34), limits).cause)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a worker's memory")
def test_threads_and_their_workspaces_do_not_use_up_a_workers_memory(tmp_path, monkeypatch):
    cores = "import os\nos.sched_getaffinity = lambda _: range(192)\nos.cpu_count = lambda: 192"
    (tmp_path / "sitecustomize.py").write_text(cores)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with_large_stacks = ["sh", "-c", 'ulimit -S -s 262144; exec "$@"', "sh"]
    command = [*with_large_stacks, sys.executable, "-c", MANY_CORES]
    assert subprocess.check_output(command, text=True).split() == ["ran", "memory"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a worker's memory")
def test_a_large_tasks_arrays_do_not_count_against_the_next_task(monkeypatch):
    monkeypatch.setattr(Limits, "memory", 192 << 20)
    table, rows = te.placeholder((1 << 13, 1 << 10), name="table"), te.var("rows")
    large = metasched.Workload.of([table, te.compute((rows,), lambda i: table[i % 8, 0])])
    large = large.for_sizes([{"rows": 9}], [{"rows": n} for n in range(1, 7)])
    with open_session(SMALL, {}) as session:
        for workload in (large, session.program.tasks[0].workload):
            (built,) = session.bench.build_once([(workload, UNTUNED)])
            assert session.bench.check(workload, built) is None
