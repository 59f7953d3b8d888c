"""Stores and artifacts of every format that was ever written must open. Never change a fixture."""

import contextlib
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import metasched
from metasched import testing
from metasched.searching import Store
from metasched.store import database
from metasched.store.records import study_summaries
from metasched.store.store import Study
from metasched_runtime.artifact import FORMAT

FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("format-*"))
BASELINE = {"target": "cpu:x86-64", "threads": 1}
X, W, BIAS = (np.random.default_rng(0).normal(size=s).astype("f") for s in ((8, 8), (8, 16), 16))

on_x86 = pytest.mark.skipif(
    testing.target().machine != "x86_64" or not Path("/proc").exists(),
    reason="the fixtures are for x86-64 Linux",
)


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def old(request, tmp_path):
    """A copy, whose store is the default one."""
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def assert_is_dense_gelu(artifact):
    linear = X @ W + BIAS
    expected = linear / 2 * (1 + np.vectorize(math.erf)(linear / math.sqrt(2)))
    kernel = metasched.load(artifact, constants={"w": W})
    np.testing.assert_allclose(kernel(X, BIAS), expected, atol=1e-5)


def test_the_present_formats_have_fixtures():
    assert FIXTURES[-1].name == f"format-{max(FORMAT, database.FORMAT)}"


@on_x86
def test_an_operator_loads(old, cli):
    assert_is_dense_gelu(old / "operator")
    assert "def schedule" in cli("show", old / "operator").out


@on_x86
def test_an_operator_that_needs_nothing_of_tvms_loads():
    assert_is_dense_gelu(FIXTURES[1] / "portable")


@on_x86
@pytest.mark.parametrize("fixture", FIXTURES[2:], ids=lambda path: path.name)
def test_a_model_for_several_processors_loads(fixture):
    assert metasched.load(fixture / "several")(np.ones((2, 4), "f")).tolist() == [[18, 22, 26]] * 2


@on_x86
def test_a_model_loads(old):
    x = X[:2, :4]
    expected = np.maximum(x @ np.arange(12).reshape(4, 3), 0)
    np.testing.assert_allclose(metasched.load(old / "model")(x), expected, atol=1e-5)


@on_x86
@pytest.mark.parametrize("fixture", FIXTURES[1:], ids=lambda path: path.name)
def test_a_model_with_state_loads(fixture):
    model, seen = metasched.load(fixture / "stateful"), np.zeros((2, 3), "f")
    results = [model(np.array(ids), np.array(0), seen).tolist() for ids in ([0], [1, 2])]
    assert results == [[11, 22], [38, 64]] and (seen == 2).all()


def test_a_store_is_listed_reported_and_merged(old, cli):
    (study,) = cli("records", "--json").json
    assert study["trials"] == 3
    assert cli("report").status == 0
    assert cli("records", "merge", "records.db", "--db", "new.db", "--json").json["added"] >= 3


def test_stored_features_are_as_long_as_todays(old):
    (fresh,) = metasched.sample("matmul:m=8,n=16,k=8", 1).samples
    with contextlib.closing(Store()) as store:
        (summary,) = study_summaries(store)
        lengths = {trial.candidate.features.size for trial in Study(store, summary.id).trials()}
    assert lengths == {fresh.candidate.features.size}


@on_x86
def test_a_store_is_built_from_and_resumed(old):
    with contextlib.closing(Store()) as store:
        (summary,) = study_summaries(store)
        workload = Study(store, summary.id).workload()
        # As if it had been tuned on this model of processor, and with today's rules.
        target = testing.processor("x86-64", threads=1)
        keys = target.key, testing.load_space("cpu").key
        store.execute("UPDATE studies SET target = ?, space = ?", keys)
    assert metasched.build(workload, output=old / "out", **BASELINE).sources == ["records"]
    assert_is_dense_gelu(old / "out")
    resumed = metasched.tune(workload, trials=5, **BASELINE)
    assert (resumed.reused, resumed.trials) == (3, 2)
