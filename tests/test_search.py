"""The search, against a simulated measurer, so that these tests time nothing."""

import math
import statistics

import numpy as np
import pytest

import metasched
from metasched import Choice, Rule, Space, testing
from metasched.cost.boosted import BoostedTrees
from metasched.measure.timing import Yardstick, calls_for
from metasched.search.proposer import draw

SMALL = "matmul:m=4,n=4,k=4"

SIMULATED = """
import math, metasched

def latency(candidate):
    "A bowl over the dials, with its bottom at 11 on each."
    distance = sum(math.log((d.value + 1) / 12) ** 2 for d in candidate.decisions)
    return 1e-3 * (1 + distance) if candidate.decisions else 1.0

class Simulated(metasched.Measurer):
    capacity = 8
    def __init__(self, bench):
        self.target, self.pending = bench.builder.target, []
    def submit(self, requests):
        self.pending += requests
    def collect(self, deadline):
        "Like a cluster, it leaves some under way."
        for _ in range(min(6, len(self.pending))):
            request = self.pending.pop(0)
            yield request, latency(request.candidate)
    def race(self, workload, finalists, seconds):
        return [latency(candidate) for candidate in finalists]

@metasched.hookimpl
def metasched_measurers():
    return {"simulated": Simulated}
"""


class Dials(Rule):
    name = "dials"
    count: int = 6
    positions: int = 24

    def finish(self, sch, block):
        for dial in range(self.count):
            sch.annotate(
                block, f"dial{dial}", sch.sample(f"dial{dial}", Choice(range(self.positions)))
            )


@pytest.fixture
def tune(install_plugin, tmp_path):
    install_plugin("simulated", SIMULATED)

    def run(db, dials=None, **options):
        space = Space("dials", "cpu", (dials or Dials(),))
        return metasched.tune(SMALL, space=space, measurer="simulated", db=tmp_path / db, **options)

    return run


def test_evolution_beats_random_sampling(tune):
    def excess(strategy):
        runs = [
            tune(f"{strategy}{s}", strategy=strategy, seed=s, trials=160, wide=True)
            for s in (0, 1, 2)
        ]
        assert all(run.trials == 160 for run in runs)
        return statistics.mean(run.latency_s - 1e-3 for run in runs)

    assert excess("evolution") < 0.5 * excess("random")


def test_the_same_seed_searches_the_same_way(tune):
    first, second, other = (tune(db, seed=s, trials=30) for db, s in (("a", 1), ("b", 1), ("c", 2)))
    assert first.traces[0].decisions == second.traces[0].decisions != other.traces[0].decisions


def test_the_first_trial_is_the_default_unless_wide(tune):
    assert all(d.is_default for d in tune("a", trials=1).traces[0].decisions)
    assert not all(d.is_default for d in tune("a", trials=1, wide=True).traces[0].decisions)


def test_a_small_space_is_finished_early_with_no_program_measured_twice(tune):
    assert tune("a", Dials(count=2, positions=3), trials=100).trials == 9


def test_with_no_budget_it_stops_when_it_stops_improving(tune, monkeypatch):
    monkeypatch.setattr("metasched.driver.tune.PATIENCE", 10)
    assert 10 < tune("a", strategy="random").trials < 200


def test_the_model_learns_what_loop_features_say():
    space, target = testing.load_space("cpu"), testing.processor()
    workload = testing.workload("matmul:m=128,n=128,k=128")
    drawn = [
        draw(space, workload, target, metasched.Recipe(s, explore=1, wide=True)) for s in range(90)
    ]
    speeds = np.array([math.prod(candidate.decisions[1].value) for candidate in drawn], float)
    model = BoostedTrees()
    model.update(
        workload, [metasched.Trial(c, 1 / s) for c, s in zip(drawn[:60], speeds, strict=False)]
    )
    assert np.corrcoef(model.predict(workload, drawn[60:]), speeds[60:])[0, 1] > 0.7


def test_a_slow_moment_is_told_from_a_slow_kernel():
    slowdown = 1

    def kernel(latency):
        return lambda calls: calls * latency * slowdown

    yardstick = Yardstick()
    assert yardstick.correct(kernel(1e-3), 1e-3) == 1e-3
    assert yardstick.correct(kernel(1.5e-3), 1.5e-3) == 1.5e-3
    slowdown = 2
    assert yardstick.correct(kernel(1.1e-3), 2.2e-3) == pytest.approx(1.1e-3)
    assert 1e-3 < yardstick.correct(kernel(0.9e-3), 1.8e-3) < 1.01e-3


def test_repeats_are_capped_for_a_kernel_of_nanoseconds():
    assert calls_for(0.0) == calls_for(2e-9) <= 20_000
