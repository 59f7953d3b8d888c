import contextlib
import dataclasses
import sqlite3

import pytest

from metasched import StoreError, testing
from metasched.search.proposer import draw
from metasched.searching import Failure, Recipe, Trial
from metasched.store.store import Store

SMALL = "matmul:m=32,n=64,k=16"


@pytest.fixture
def store():
    with contextlib.closing(Store()) as opened:
        yield opened


@pytest.fixture(scope="module")
def candidates():
    setup = testing.load_space("cpu"), testing.workload(SMALL), testing.processor()
    return [draw(*setup, Recipe(seed, explore=1)).candidate for seed in range(3)]


def test_trials_come_back_as_they_went_in(store, candidates):
    study = store.study(testing.workload(SMALL), testing.processor(), "space")
    outcomes = [2e-6, Failure("wrong", "by a mile")]
    for candidate, outcome in zip(candidates, outcomes, strict=False):
        study.add(Trial(candidate, outcome))
    study.add(Trial(None, Failure("rule", "a bug")))
    first, second, third = study.trials()
    assert [first.outcome, second.outcome, third.candidate] == [*outcomes, None]
    assert first.candidate.decisions == candidates[0].decisions
    assert (first.candidate.features == candidates[0].features).all()


def test_a_record_serves_only_its_structure_processor_threads_and_constants(store, candidates):
    workload, target = testing.workload(SMALL), testing.processor()
    store.study(workload, target, "space").add(Trial(candidates[0], 1e-6))
    assert store.best(testing.workload("einsum:xz,zy->xy:x=32,y=64,z=16"), target)
    for other in ("matmul:m=32,n=64,k=17", f"{SMALL},dtype=float64"):
        assert not store.best(testing.workload(other), target)
    assert not store.best(workload.with_constants(["b"]), target)
    for change in (
        {"threads": 3},
        {"arch": "haswell"},
        {"device": "another model"},
        {"features": target.features[1:]},
    ):
        assert not store.best(workload, dataclasses.replace(target, **change))


def test_a_final_supersedes_lucky_timings(store, candidates):
    workload, target = testing.workload(SMALL), testing.processor()
    study = store.study(workload, target, "space")
    for candidate, latency in zip(candidates, (1.0, 2.0, 2.5), strict=True):
        study.add(Trial(candidate, latency))
    study.settle([Trial(candidates[0], Failure("wrong", "now")), Trial(candidates[1], 3.0)])
    (best,) = store.best(workload, target, limit=9)
    assert (best.candidate.fingerprint, best.latency) == (candidates[1].fingerprint, 3.0)
    assert len(study.trials()) == 3


def test_a_final_spares_what_another_tuner_finds_meanwhile(store, candidates):
    workload, target = testing.workload(SMALL), testing.processor()
    ours, theirs = (store.study(workload, target, "space") for _ in range(2))
    ours.add(Trial(candidates[0], 2.0))
    final = ours.contenders(5)
    theirs.add(Trial(candidates[1], 1.0))
    ours.settle(final)
    assert [trial.latency for trial in theirs.contenders(5)] == [1.0, 2.0]


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 2", "format 2.*Upgrade"), ("PRAGMA application_id = 0", "another")],
)
def test_a_newer_or_foreign_database_is_left_alone(store, statement, message):
    with contextlib.closing(sqlite3.connect(store.path)) as database:
        database.execute(statement)
    before = store.path.read_bytes()
    with pytest.raises(StoreError, match=message):
        Store(store.path)
    assert store.path.read_bytes() == before


def test_relatives_share_a_structure_and_a_target_and_come_nearest_first(store, candidates):
    def study(spec, target=None, has_record=True):
        opened = store.study(testing.workload(spec), target or testing.processor(), "space")
        opened.add(Trial(candidates[0], 1e-6 if has_record else Failure("crash", "")))
        return opened

    near, far = study("dense:m=32,n=64,k=24,act=relu"), study("matmul:m=512,n=512,k=512")
    study("matmul:m=32,n=64,k=17", has_record=False)
    study("matmul:m=32,n=64,k=18", testing.processor(threads=3))
    study("matmul:m=32,n=64,k=19,dtype=float64")
    study("einsum:ik,jk->ij:i=32,j=64,k=16")
    assert study(SMALL).relatives(9) == [near, far]
