"""A kernel that is ever seen to be wrong never wins, however fast it is."""

import contextlib
from collections import Counter

import numpy as np
import pytest

import made_up
import metasched
from faulty_rules import DAWDLE_SECONDS, Sabotage, space_of
from metasched import testing
from metasched.backends import Program
from metasched.cost.boosted import BoostedTrees
from metasched.errors import WrongResult
from metasched.measure.bench import Bench
from metasched.measure.compare import Expectation, Tolerance
from metasched.search.final import Final
from metasched.searching import (
    Candidate,
    Failure,
    LocalMeasurer,
    Measurer,
    SearchState,
    Store,
    Trial,
    open_session,
)
from metasched_models.check.agreement import nearness, relative_error
from metasched_report.ablation import retime

SMALL = "matmul:m=8,n=16,k=8"
WRONG = Failure("wrong", "now and then")


@pytest.fixture
def study(tmp_path):
    workload = made_up.fill(tmp_path / "db")
    with contextlib.closing(Store(tmp_path / "db")) as store:
        yield store.study(workload, testing.processor(), "space")


def hold_final(study, measurer):
    """The winner and the untuned program's latency. The study remembers the outcome."""
    final = Final(Program.of(study.workload()), measurer, None)
    (ranking,) = final.hold([study.contenders(99)], default=None)
    ranking.record(study)
    return ranking.best[0], ranking.untuned_latency


class Flaky(Measurer):
    """The first race is a noisy one, and only there does the favourite go wrong."""

    capacity = 1
    races = 0

    def submit(self, requests):
        self.requests = requests

    def collect(self, deadline):
        return [(request, 1.0) for request in self.requests]

    def race(self, workload, finalists, seconds):
        self.races += 1
        favourite, other = (WRONG, 9e-6) if self.races == 1 else (1e-6, 1.1e-6)
        return [favourite] + [other] * (len(finalists) - 1)


def test_a_failure_in_one_race_outlasts_a_pass_in_the_next(study):
    favourite = study.contenders(1)[0].candidate.fingerprint
    winner, _ = hold_final(study, Flaky())
    assert winner.latency == 1.1e-6 and winner.candidate.fingerprint != favourite
    assert favourite not in [trial.candidate.fingerprint for trial in study.best(99)]


class Slowed(Flaky):
    """The untuned program loses to the search's timings, and beats those of every race."""

    def collect(self, deadline):
        return [(request, 2e-6) for request in self.requests]

    def race(self, workload, finalists, seconds):
        self.races += 1
        outcomes = [2.9e-6 if each.fingerprint == "untuned" else 3e-6 for each in finalists]
        return [WRONG, *outcomes[1:]] if self.races == 1 else outcomes


def test_the_untuned_program_joins_a_final_that_turns_out_as_slow(study):
    favourite = study.contenders(1)[0].candidate.fingerprint
    winner, untuned_latency = hold_final(study, Slowed())
    assert winner.candidate.fingerprint == "untuned"
    assert winner.latency == untuned_latency == 2.9e-6
    assert favourite not in [trial.candidate.fingerprint for trial in study.best(99)]


class Unlucky(Flaky):
    """Only the kernel that the search timed at 2 us is as fast as it seemed."""

    def race(self, workload, finalists, seconds):
        return [2e-6 if each.decisions[-1].value == 2 else 3e-6 for each in finalists]


def test_a_lucky_timing_keeps_no_faster_kernel_out_of_the_final(tmp_path):
    workload = made_up.fill(tmp_path / "db", noises=[0])
    with contextlib.closing(Store(tmp_path / "db")) as store:
        study = store.study(workload, testing.processor(), "space")
        assert hold_final(study, Unlucky())[0].latency == 2e-6


class Slowing(Unlucky):
    """Each race is slower than the last, until the untuned program's early timing is the best."""

    def collect(self, deadline):
        return [(request, 3e-6) for request in self.requests]

    def race(self, workload, finalists, seconds):
        self.races += 1
        return [(2e-6 if self.races <= 2 else 4e-6)] * len(finalists)


def test_a_winner_is_never_compared_with_a_timing_from_a_quieter_moment(tmp_path):
    workload = made_up.fill(tmp_path / "db", noises=[0])
    with contextlib.closing(Store(tmp_path / "db")) as store:
        study = store.study(workload, testing.processor(), "space")
        winner, untuned_latency = hold_final(study, Slowing())
    assert winner.latency == untuned_latency == 4e-6


class Tied(Flaky):
    """Everything is within a percent of the default, and the untuned program is in between."""

    def collect(self, deadline):
        return [(request, 1e-6) for request in self.requests]

    def race(self, workload, finalists, seconds):
        def latency(candidate):
            if candidate.fingerprint == "untuned":
                return 0.998e-6
            return 0.995e-6 if candidate.departures() else 1e-6

        return list(map(latency, finalists))


def test_no_tie_with_the_default_leaves_a_winner_slower_than_the_untuned_program(study):
    winner, untuned_latency = hold_final(study, Tied())
    assert winner.latency == untuned_latency == 0.998e-6


def test_a_race_names_the_finalist_that_is_wrong():
    spaces = [
        space_of(Sabotage(faults=(fault,))) for fault in ("kernel-is-wrong", "kernel-dawdles")
    ]
    with open_session(SMALL, {}) as session:
        wrong, right = retime(session, [testing.draw(SMALL, s).trace() for s in spaces], 0.05)
    assert wrong.cause == "wrong" and right >= DAWDLE_SECONDS


def test_programs_with_the_same_code_fail_together(study):
    first, second = study.best(2)
    twin = Candidate("twin", first.candidate.packed_trace)
    study.add(Trial(twin, first.latency))
    study.revise([Trial(first.candidate, WRONG)])
    assert study.best(1)[0].latency == second.latency


def test_only_its_digest_and_never_its_timing_makes_a_program_anothers_twin(study):
    first, twin, tied = (trial.candidate for trial in study.best(3))
    study.store.execute("DELETE FROM trials")
    for candidate, code in ((first, b"1"), (twin, b"1"), (tied, b"2")):
        study.add(Trial(candidate, 1e-6, code))
    state = SearchState(study.workload(), None, BoostedTrees(), None, None)
    state.learn(study.trials())
    distinct = [first.fingerprint, tied.fingerprint]
    assert [candidate.fingerprint for candidate in state.fastest(5)] == distinct
    assert [trial.candidate.fingerprint for trial in study.contenders(5)] == distinct
    study.revise([Trial(first, WRONG)])
    assert [trial.candidate.fingerprint for trial in study.best(5)] == [tied.fingerprint]


def test_a_search_stores_which_programs_compile_to_the_same(tmp_path):
    space = space_of(Sabotage(faults=("none", "kernel-dawdles"), variants=2))
    metasched.tune(SMALL, trials=4, space=space, replay=tmp_path / "recordings.db")
    with contextlib.closing(Store()) as store:
        (study,) = store.studies(testing.workload(SMALL), testing.target())
        codes = Counter(trial.code for trial in study.trials())
    assert None not in codes and list(codes.values()) == [2, 2]


def test_a_winner_that_fails_its_export_gives_way(tmp_path, monkeypatch):
    verdicts = iter([WRONG, None])
    monkeypatch.setattr(Bench, "check", lambda *_: next(verdicts))
    result = metasched.tune("matmul:m=32,n=32,k=32", trials=4, output=tmp_path / "out")
    assert "now and then" in result.warnings[0]
    ones = np.ones((32, 32), "f")
    np.testing.assert_array_equal(metasched.load(result.artifact)(ones, ones), ones @ ones)


def test_what_replaces_the_last_finalist_is_timed_and_the_store_remembers(tmp_path, monkeypatch):
    verdicts = iter([WRONG, None])
    monkeypatch.setattr(Bench, "check", lambda *_: next(verdicts))
    monkeypatch.setattr(LocalMeasurer, "race", lambda *_: [next(latencies)])
    monkeypatch.setattr(Final, "_time_untuned", lambda *_: Failure("timeout", "too slow"))
    latencies = iter([1e-9, 5.0])
    result = metasched.tune(SMALL, trials=1, wide=True, output=tmp_path / "out")
    assert result.latency_s == 5.0 and all(d.is_default for d in result.traces[0].decisions)
    with contextlib.closing(Store()) as store:
        (study,) = store.studies(testing.workload(SMALL), testing.target())
        assert [trial.outcome for trial in study.trials()] == [WRONG]


def test_no_declared_error_turns_the_check_off():
    expectation = Expectation("c", np.full(4, 0.5, "f"), Tolerance(1e-6, 1 << 22))
    with pytest.raises(WrongResult):
        expectation.check(np.full(4, 0.7, "f"), declared_error=np.inf)


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo("f").min])
def test_masked_scores_excuse_no_error_in_a_models_other_outputs(mask):
    expected = np.array([mask, mask, mask, 1, -1], "f")
    actual = expected + np.array([0, 0, 0, 0.5, 0], "f")
    assert relative_error(actual, expected) == nearness(actual, expected)[0] == 0.25
