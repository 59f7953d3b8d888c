"""`build` with a trained cost model, with the race's timings made up."""

import pytest

import metasched
from metasched.commands import schedules_of
from metasched.searching import Failure, LocalMeasurer
from metasched_runtime.artifact import Artifact

LARGE = "matmul:m=192,n=256,k=256"


@pytest.fixture
def build(tmp_path, monkeypatch, racing_builds):
    def run(rivals, workload=LARGE, **options):
        """The default takes 1 s. Gives the result, and the fields that were raced."""
        fields = []

        def race(self, workload, finalists, seconds):
            fields.append(finalists)
            return [1.0, *[rivals] * (len(finalists) - 1)]

        with monkeypatch.context() as patch:
            patch.setattr(LocalMeasurer, "race", race)
            return metasched.build(workload, output=tmp_path / "out", **options), fields

    return run


def test_a_clear_winner_is_exported(build):
    result, [field] = build(0.9)
    [(_, trace)] = schedules_of(Artifact.read(result.artifact))
    assert result.sources == ["cost model"]
    assert not field[0].departures()
    assert trace.decisions == field[1].decisions != field[0].decisions


@pytest.mark.slow
@pytest.mark.parametrize("rivals", [0.97, Failure("wrong", "")])
def test_the_default_stays_unless_it_is_clearly_beaten(build, rivals):
    result, fields = build(rivals)
    assert (result.sources, len(fields)) == (["defaults"], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"workload": "matmul:m=16,n=16,k=16"},
        {"disable_plugins": ["trained"]},
        {"target": "cpu:neoverse-v1"},
    ],
)
def test_nothing_is_raced_where_that_would_tell_nothing(build, options):
    result, fields = build(0.5, **options)
    assert (result.sources, fields) == (["defaults"], [])


@pytest.mark.slow
def test_a_record_is_taken_as_it_is_and_its_relatives_are_tried(build):
    metasched.tune(LARGE, trials=4, wide=True)
    result, fields = build(0.5)
    assert (result.sources, fields) == (["records"], [])
    [_, [with_store]], [_, [without]] = (
        build(0.5, "matmul:m=384,n=256,k=256", **db) for db in ({}, {"db": "absent.db"})
    )
    assert with_store[1].fingerprint not in [candidate.fingerprint for candidate in without]
