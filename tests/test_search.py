"""The search, against simulated or replayed timings, so that its tests do not depend on speed."""

import math
import random
import statistics
import sys
import types

import numpy as np
import pytest

import metasched
from metasched import testing
from metasched.cost.boosted import BoostedTrees
from metasched.language.sampler import Decision
from metasched.measure.peak import Peak
from metasched.measure.timing import DriftReference, calls_for, quick_latency
from metasched.rules import Choice, Rule, Space
from metasched.search.beliefs import forecast
from metasched.search.lineage import one_of_each_family
from metasched.search.proposer import draw
from metasched.searching import Bench, Candidate, Recipe, Trial

SMALL = "matmul:m=4,n=4,k=4"
NEIGHBOUR = "matmul:m=4,n=8,k=4"
REAL = "matmul:m=16,n=32,k=16"

LISTENING = """
import collections, numpy, metasched

heard = collections.Counter()

class Listening(metasched.searching.CostModel):
    def update(self, workload, trials):
        heard[workload.name] += len(trials)
    def predict(self, workload, candidates):
        return numpy.zeros(len(candidates))

@metasched.hookimpl
def metasched_cost_models():
    return {"listening": Listening}
"""

SIMULATED = """
import math, metasched

def latency(candidate):
    "A bowl over the dials, with its bottom at 11 on each."
    distance = sum(math.log((d.value + 1) / 12) ** 2 for d in candidate.decisions)
    return 1e-3 * (1 + distance) if candidate.decisions else 1.0

class Simulated(metasched.searching.Measurer):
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

    def run(db, dials=None, workload=SMALL, **options):
        options |= {"space": Space("dials", "cpu", (dials or Dials(),)), "db": tmp_path / db}
        return metasched.tune(workload, measurer="simulated", **options)

    return run


@pytest.mark.slow
def test_evolution_beats_random_sampling(tune):
    def excess(strategy):
        runs = [
            tune(f"{strategy}{s}", strategy=strategy, seed=s, trials=160, wide=True)
            for s in (0, 1, 2)
        ]
        assert all(run.trials == 160 for run in runs)
        return statistics.mean(run.latency_s - 1e-3 for run in runs)

    assert excess("evolution-only") < 0.5 * excess("random")


@pytest.mark.slow
def test_the_same_seed_searches_the_same_way(tune):
    first, second, other = (tune(db, seed=s, trials=30) for db, s in (("a", 1), ("b", 1), ("c", 2)))
    assert first.traces[0].decisions == second.traces[0].decisions != other.traces[0].decisions


def test_the_first_trial_is_the_default_unless_wide(tune):
    assert all(d.is_default for d in tune("a", trials=1).traces[0].decisions)
    assert not all(d.is_default for d in tune("a", trials=1, wide=True).traces[0].decisions)


def test_a_small_space_is_finished_early_with_no_program_measured_twice(tune):
    assert tune("a", Dials(count=2, positions=3), trials=100).trials == 9


def test_with_no_budget_it_stops_when_it_stops_improving(tune, monkeypatch):
    monkeypatch.setattr("metasched.search.strategy._PATIENCE", 10)
    assert 10 < tune("a", strategy="random").trials < 100


def test_descent_finds_the_bottom_and_then_stops(tune):
    result = tune("a", wide=True)
    assert result.latency_s < 1.03e-3
    assert result.trials < 400


@pytest.mark.slow
def test_a_similar_workload_starts_from_what_the_store_knows(tune):
    known = tune("warm", trials=120).latency_s
    assert tune("warm", workload=NEIGHBOUR, trials=4).latency_s == known
    assert tune("cold", workload=NEIGHBOUR, trials=4).latency_s > 2 * known
    assert tune("warm", workload=NEIGHBOUR, trials=4, wide=True).latency_s > known
    assert tune("warm", workload="einsum:ij->i:i=4,j=4", trials=4).latency_s > 2 * known


def test_the_records_of_a_similar_workload_train_the_model(tune, install_plugin):
    install_plugin("listening", LISTENING)
    tune("a", trials=20)
    tune("a", workload=NEIGHBOUR, trials=3, cost_model="listening")
    assert sys.modules["acme_listening"].heard == {SMALL: 20, NEIGHBOUR: 3}


@pytest.mark.slow
def test_replayed_timings_repeat_a_real_search_without_a_build(tmp_path, monkeypatch):
    def search(db):
        return metasched.tune(REAL, trials=24, db=tmp_path / db, replay=tmp_path / "recorded")

    first = search("a")
    monkeypatch.setattr(Bench, "build", None)
    again = search("b")
    assert again.traces[0].decisions == first.traces[0].decisions
    assert [latency for _, latency in again.history] == [latency for _, latency in first.history]


def test_programs_that_compile_to_the_same_code_are_timed_once(monkeypatch):
    timed, trial = [], Bench.trial

    def counted(bench, workload, built, *rest):
        timed.append(built.digest())
        return trial(bench, workload, built, *rest)

    monkeypatch.setattr(Bench, "trial", counted)
    result = metasched.tune(SMALL, space=Space("dials", "cpu", (Dials(),)), trials=10)
    assert (result.trials, len(timed)) == (10, 1)


def test_clear_losers_get_few_samples():
    def samples(latency):
        calls = []
        quick_latency(lambda n: calls.append(n) or n * latency, latency, rival=1e-4)
        return len(calls)

    assert samples(1e-4) > samples(1.1e-4) > samples(2e-4) > samples(5e-3) > samples(0.1) == 0


def test_the_model_learns_what_loop_features_say():
    space, target = testing.load_space("cpu"), testing.processor()
    workload = testing.workload("matmul:m=128,n=128,k=128")
    drawn = [
        draw(space, workload, target, Recipe(s, explore=1, wide=True)).candidate for s in range(90)
    ]
    speeds = np.array([math.prod(candidate.decisions[1].value) for candidate in drawn], float)
    model = BoostedTrees()
    model.update(
        workload,
        [Trial(c, 1 / s) for c, s in zip(drawn[:60], speeds, strict=False)],
    )
    assert np.corrcoef(model.predict(workload, drawn[60:]), speeds[60:])[0, 1] > 0.7


def test_a_slow_moment_is_told_from_a_slow_kernel():
    slowdown = 1

    def kernel(latency):
        return lambda calls: calls * latency * slowdown

    reference = DriftReference()
    assert reference.correct(kernel(1e-3), 1e-3) == 1e-3
    assert reference.correct(kernel(1.5e-3), 1.5e-3) == 1.5e-3
    slowdown = 2
    assert reference.correct(kernel(1.1e-3), 2.2e-3) == pytest.approx(1.1e-3)
    assert reference.correct(kernel(0.7e-3), 1.4e-3) == pytest.approx(0.7e-3)
    assert reference.correct(kernel(9e-3), 18e-3) == pytest.approx(9e-3)


def test_lucky_timings_do_not_ratchet_the_scale_down():
    rng = random.Random(0)

    def noisy(calls):
        return calls * 1e-3 * rng.uniform(1, 2)

    reference = DriftReference()
    assert min(reference.correct(noisy, noisy(1)) for _ in range(2000)) > 0.75e-3


def test_a_host_that_speeds_up_does_not_make_a_winner():
    slowdown = 2

    def kernel(latency):
        return lambda calls: calls * latency * slowdown

    reference = DriftReference()
    first = reference.correct(kernel(1e-3), 2e-3)
    slowdown = 1
    assert reference.correct(kernel(1.2e-3), 1.2e-3) == pytest.approx(1.2 * first)
    assert reference.correct(kernel(0.5e-3), 0.5e-3) == pytest.approx(0.5 * first)


def deciding(*values):
    decisions = [Decision(f"b0/rule/site{n}", v, False, 4) for n, v in enumerate(values)]
    return Candidate(str(values), b"", tuple(decisions))


def alike(candidates):
    return np.ones(len(candidates))


def test_a_family_shares_its_first_decisions():
    known, late, early = deciding(0, 0, 0), deciding(0, 0, 1), deciding(1, 0, 0)
    assert one_of_each_family([late, known, early]) == [late, early]


def test_a_program_unlike_those_measured_has_the_better_chance():
    trials = [Trial(deciding("a", "a", n), 1.0) for n in range(8)]
    near, far = forecast(alike, trials, [deciding("a", "a", 9), deciding("b", "b", 9)]).gains
    assert far > 1.5 * near > 0


def test_a_pick_lowers_the_worth_of_its_like():
    candidates = [deciding("b", "b", 1), deciding("b", "b", 2), deciding("c", "c", 30)]
    before = forecast(alike, [Trial(deciding("a", "a", 1), 1.0)], candidates)
    _, twin, other = before.once_measured(0).gains / before.gains
    assert twin < other <= 1


def test_one_lucky_timing_does_not_set_the_bar():
    trials = [Trial(deciding("a", n), 0.95 if n == 20 else 1.0) for n in range(20, 30)]
    assert forecast(alike, trials, [deciding("a", 31)]).bar < 0.98


def test_a_search_says_why_it_stopped(tune):
    assert tune("a", trials=3).stopped == "trials"
    assert tune("b", Dials(count=1, positions=3)).stopped == "exhausted"


@pytest.mark.parametrize(("peak", "is_reached"), [(1.05e12, True), (1.2e12, False)])
def test_the_peak_is_the_best_of_several_timings(monkeypatch, peak, is_reached):
    monkeypatch.setattr("metasched.measure.peak._APART_SECONDS", 0)
    rates = iter([0.7e12, peak, 0.9e12])
    monkeypatch.setattr(Peak, "_time", lambda _: next(rates))
    found = Peak(types.SimpleNamespace(builder=types.SimpleNamespace(target=testing.processor())))
    assert [found.is_reached(1e12) for _ in range(4)] == [False, False, is_reached, is_reached]


@pytest.mark.slow
def test_a_product_at_the_peak_ends_its_search_unless_trials_are_asked_for(monkeypatch):
    rates = []
    monkeypatch.setattr(Peak, "is_reached", lambda peak, _: rates.append(peak._time()) or True)
    result = metasched.tune("matmul:m=32,n=64,k=32", time=60)
    assert (result.stopped, result.trials) == ("peak", 5)
    assert 1e9 < rates[0] < math.inf
    assert metasched.tune("matmul:m=32,n=64,k=32", trials=12).stopped == "trials"


def test_repeats_are_capped_for_a_kernel_of_nanoseconds():
    assert calls_for(0.0) == calls_for(2e-9) <= 20_000
