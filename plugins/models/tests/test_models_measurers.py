"""A model's final and its latency come from the measurer, like every other timing."""

import onnx
import pytest

import metasched
from metasched.rules import Choice
from metasched.searching import Study

MEASURERS = """
import metasched
from metasched.searching import Measurer, Verdict

def dial(candidate):
    return candidate.decisions[0].value

class Plain(Measurer):
    "It has only the abstract methods. The higher the dial, the luckier its first timing."
    capacity = 8
    def __init__(self, bench):
        self.target, self.pending = bench.builder.target, []
    def submit(self, requests):
        self.pending += requests
    def collect(self, deadline):
        while self.pending:
            yield (request := self.pending.pop()), 1.0 - dial(request.candidate) / 10
    def race(self, workload, finalists, seconds):
        return [1.0 + abs(dial(finalist) - 1) for finalist in finalists]

class Whole(Plain):
    def race_tasks(self, program, finalists, seconds):
        return [[1.0 + dial(finalist) for finalist in own] for own in finalists]
    def measure_linked(self, program, files, seconds):
        return Verdict(0.0, 1.0, [42.0]) if all(f.exists() for f in files.values()) else None

@metasched.hookimpl
def metasched_measurers():
    return {"plain": Plain, "whole": Whole}
"""


def dialled(sch):
    sch.annotate(sch.blocks()[0], "dial", sch.sample("dial", Choice(range(3))))


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measurers")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 17]> '
        "net (float[4, 8] x, float[8, 8] w) => (float[4, 8] y) { y = MatMul(x, w) }"
    )
    onnx.save(model, path := folder / "net.onnx")
    (plugin := folder / "made_up_measurers.py").write_text(MEASURERS)
    return lambda name: metasched.tune(
        path, space=dialled, trials=3, plugins=[plugin], measurer=name
    )


def dials(result):
    return [trace.decisions[0].value for trace in result.traces]


@pytest.mark.slow
def test_a_measurer_that_knows_only_kernels_holds_the_final(tune):
    result = tune("plain")
    assert dials(result) == [1]
    assert list(result.shape_latencies_s.values()) == [result.latency_s] and result.latency_s < 1


def test_a_measurer_can_time_the_whole_model(tune):
    result = tune("whole")
    assert (dials(result), result.latency_s) == ([0], 42.0)


@pytest.mark.slow
def test_the_steps_of_a_run_do_not_talk_through_the_store(tune, monkeypatch):
    for method in ("add", "settle", "revise"):
        monkeypatch.setattr(Study, method, lambda *_: None)
    assert dials(tune("plain")) == [1]
