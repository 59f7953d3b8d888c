"""The search loop, with a MOCK of a cluster: a measurer that leaves requests under way."""

import signal
import sys

import pytest

import metasched
from metasched.rules import Choice, Rule, Space
from metasched.searching import Measurer, SearchState

QUEUEING = """
import metasched

submissions = []

class Queueing(metasched.searching.Measurer):
    capacity, pace = 40, 4
    def __init__(self, bench):
        self.target, self.pending = bench.builder.target, []
    def submit(self, requests):
        submissions.append((len(self.pending), [r.workload.name for r in requests]))
        self.pending += requests
    def collect(self, deadline):
        for _ in range(len(self.pending) if deadline.passed else min(self.pace, len(self.pending))):
            yield self.pending.pop(0), 1e-3
    def race(self, workload, finalists, seconds):
        return [1e-3] * len(finalists)

@metasched.hookimpl
def metasched_measurers():
    return {"queueing": Queueing}
"""


class Dial(Rule):
    name = "dial"

    def finish(self, sch, block):
        sch.annotate(block, "dial", sch.sample("dial", Choice(range(1000))))


@pytest.fixture
def tune(install_plugin):
    install_plugin("queueing", QUEUEING)
    space = Space("dial", "cpu", (Dial(),))
    options = {"space": space, "measurer": "queueing", "strategy": "random"}
    return lambda workload, **more: metasched.tune(workload, **options, **more)


def test_it_proposes_while_trials_are_under_way_and_keeps_to_the_budget(tune):
    assert tune("matmul:m=4,n=4,k=4", trials=50).trials == 50
    waiting = [count for count, _ in sys.modules["acme_queueing"].submissions]
    assert waiting[:5] == [0, 0, 16, 32, 36]


def test_a_clusters_large_turns_begin_once_the_task_has_as_many_trials(tune, monkeypatch):
    monkeypatch.setattr("metasched.search.loop.Cluster", Measurer)
    monkeypatch.setattr(Measurer, "large_turn", 20, raising=False)
    monkeypatch.setattr("acme_queueing.Queueing.pace", 40)
    tune("matmul:m=4,n=4,k=4", trials=81)
    turns = [(waiting, len(names)) for waiting, names in sys.modules["acme_queueing"].submissions]
    assert turns[:6] == [(0, 1), (0, 16), (16, 16), (32, 8), (0, 20), (0, 20)]


def test_what_has_finished_by_the_deadline_is_kept(tune):
    def interrupt(progress):
        if progress.trials == 5:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(metasched.Interrupted) as interruption:
        tune("matmul:m=4,n=4,k=4", trials=500, on_progress=interrupt)
    assert interruption.value.result.trials == 41


def test_evolution_draws_less_only_while_a_cluster_stands_idle(install_plugin, monkeypatch):
    install_plugin("queueing", QUEUEING)
    hurried, propose = [], SearchState.draw

    def draw(state, recipes):
        hurried.append(state.is_hurried)
        return propose(state, recipes)

    monkeypatch.setattr(SearchState, "draw", draw)
    space = Space("dial", "cpu", (Dial(),))
    metasched.tune("matmul:m=4,n=4,k=4", space=space, measurer="queueing", trials=50)
    assert hurried[0] and not hurried[-1]
