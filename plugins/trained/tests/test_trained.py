"""The trained model, its data and its command."""

import dataclasses
import json
import lzma
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import metasched
from metasched import testing
from metasched.commands import Registry
from metasched.rules import Choice, Rule, Space
from metasched.searching import Deadline, Recipe, Trial, nest_rows, open_session
from metasched_trained import collecting, files
from metasched_trained.command import train
from metasched_trained.judging import judge
from metasched_trained.model import SHIPPED, TrainedModel
from metasched_trained.samples import Nests, Sample
from metasched_trained.trees import FROM_NOTHING, Trees
from metasched_trained.workloads import FAMILIES, generate

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def samples():
    return files.read_all(DATA)


@pytest.fixture(scope="module")
def drawn():
    """A product, with its default and then programs drawn with no priors."""
    workload = testing.workload("matmul:m=192,n=256,k=256")
    recipes = [Recipe(), *(Recipe(seed, explore=1, wide=True) for seed in range(48))]
    with open_session(workload, {"target": "cpu:haswell", "threads": 2}) as session:
        return workload, list(filter(None, session.proposer(workload).propose(recipes, Deadline())))


def test_it_is_small_and_is_the_default_for_processors_only():
    registry = Registry.discover()
    assert SHIPPED.stat().st_size < 2 << 20
    assert (registry.pretrained("cpu"), registry.pretrained("cuda")) == ("trained", None)
    assert isinstance(registry.get("cost model", "trained")(), TrainedModel)


def test_with_no_trial_it_knows_a_good_product_from_random_ones(drawn):
    speeds = TrainedModel().predict(*drawn)
    assert speeds[0] > 0.8
    assert np.median(speeds) < 0.5


def test_trials_overrule_what_it_was_taught(drawn):
    workload, candidates = drawn
    model = TrainedModel()
    before = model.predict(workload, candidates)
    costs = np.array([nest_rows(c.features)[0, 0] for c in candidates])
    latencies = np.where(costs > np.median(costs), 0.3, 1) / before
    model.update(workload, list(map(Trial, candidates, map(float, latencies))))
    after = model.predict(workload, candidates)
    assert np.std(np.log(after * latencies)) < 0.6 * np.std(np.log(before * latencies))


def test_the_data_has_every_family_and_matches_the_shipped_model(samples):
    assert {sample.family for sample in samples} == set(FAMILIES)

    def error(trees):
        return np.mean([np.std(trees.estimate(x.nests) - np.log(x.latencies)) for x in samples])

    assert error(Trees.load(SHIPPED)) < 0.9 * error(Trees())


@pytest.mark.slow
def test_it_ranks_families_and_processors_that_it_has_not_seen(samples):
    judgements = judge(samples)
    assert len(judgements) >= len(FAMILIES) + 2
    assert np.mean([x.correlation for x in judgements]) > 0.45


def test_differences_within_the_noise_teach_nothing(samples):
    nests = Nests.of([rows[:1] for rows in samples[0].nests.programs()])
    rough = np.exp(Trees().estimate(nests)) / 3e9
    noisy = rough * np.random.default_rng(0).uniform(0.992, 1.008, len(rough))
    trees = Trees().trained([Sample("a", "b", nests, noisy)], FROM_NOTHING)
    np.testing.assert_allclose(trees.estimate(nests), Trees().estimate(nests))


def test_timings_are_added_to_their_processors_file(samples, tmp_path):
    given = [dataclasses.replace(samples[n], processor=name) for n, name in enumerate("aba")]
    for sample in given:
        files.add(tmp_path, [sample])
    assert sorted(path.name for path in tmp_path.glob("*.xz")) == ["a.npz.xz", "b.npz.xz"]
    for read, sample in zip(files.read_all(tmp_path), [given[n] for n in (0, 2, 1)], strict=True):
        np.testing.assert_array_equal(read.nests.rows, sample.nests.rows)
        np.testing.assert_array_equal(read.latencies, sample.latencies)


@pytest.mark.parametrize("content", [None, b"", b"text", lzma.compress(b"text")])
def test_a_bad_model_file_is_named(content, drawn, tmp_path, monkeypatch):
    if content is not None:
        (tmp_path / "own").write_bytes(content)
    monkeypatch.setenv("METASCHED_TRAINED", str(tmp_path / "own"))
    with pytest.raises(metasched.UsageError, match=r"cannot read the trained model .*own"):
        TrainedModel().predict(*drawn)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_the_same_workload_and_others_give_others(family):
    keys = [generate(family, seed).key for seed in (0, 0, 1, 2)]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


@pytest.mark.slow
def test_one_command_collects_trains_and_reports(drawn, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.cpu_percent", lambda _: 0)
    monkeypatch.setattr("metasched_trained.survey._CLIMBS", 0)
    metasched.tune("matmul:m=16,n=32,k=16", trials=5, db=tmp_path / "own.db")
    arguments = [tmp_path / "data", "--time", "0.5", "--db", tmp_path / "own.db"]
    result = CliRunner().invoke(train, [*map(str, arguments), "-o", f"{tmp_path}/model", "--json"])
    assert result.exit_code == 0, result.output
    assert [x["left_out"] for x in json.loads(result.stdout)] == ["contraction", "store"]
    assert len(files.read_all(tmp_path / "data")[0].latencies) > 8

    shipped = TrainedModel().predict(*drawn)
    monkeypatch.setenv("METASCHED_TRAINED", str(tmp_path / "model"))
    assert (TrainedModel().predict(*drawn) != shipped).any()


def test_nothing_is_collected_while_the_processor_is_busy(tmp_path, monkeypatch):
    loads, surveyed = [90, 50, 0, 90], []
    monkeypatch.setattr("psutil.cpu_percent", lambda _: loads.pop(0) if loads else 90)
    monkeypatch.setattr(collecting, "survey", lambda *_: surveyed.append(len(loads)) or [])
    assert list(collecting.collect(tmp_path, 2, None, None)) == []
    assert surveyed == [1]


class Strided(Rule):
    """Nothing like it is among the rules that the model was trained with."""

    name = "strided"

    def tile(self, sch, block):
        if sch.sample("swap", Choice([False, True])):
            sch.reorder(*reversed(sch.loops(block)))


def test_it_ranks_the_schedules_of_a_rule_that_it_has_never_met():
    workload = testing.workload("einsum:ij->ij:i=1024,j=1024")
    vectorize = testing.load_space("cpu").library["vectorize"]
    space = Space("own", "cpu", (Strided(), vectorize()))
    recipes = [Recipe(pinned={"b0/strided/swap": swap}) for swap in (False, True)]
    with open_session(workload, {"space": space}) as session:
        candidates = session.proposer(workload).propose(recipes, Deadline())
    along, across = TrainedModel().predict(workload, candidates)
    assert along > 2 * across
