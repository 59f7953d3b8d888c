"""Loading and calling a model that updates its buffers and its inputs in place."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import metasched
import stateful_models
from metasched import UsageError
from metasched.backends import ModelOptions

FIRST, BOTH, ZERO = np.array([0]), np.array([1, 2]), np.array(0)


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    program = stateful_models.tally(folder)
    return metasched.build(program, output=folder / "out", db=folder / "db").artifact


@pytest.fixture
def model(artifact):
    return metasched.load(artifact)


@pytest.fixture
def seen():
    return np.zeros((2, 3), "float32")


def test_all_shapes_share_one_state_until_it_is_reset(model, seen):
    assert [a.name for a in (*model.inputs, *model.outputs)] == ["ids", "shift", "seen", "y"]
    for _ in range(2):
        results = [model(ids, ZERO, seen).tolist() for ids in (FIRST, BOTH, FIRST)]
        assert results == [[11, 22], [38, 64], [60, 102]]
        assert model.state["total"].tolist() == [20, 34]
        model.reset()
    assert (seen == 6).all()


def test_each_loaded_model_has_its_own_state(artifact, model, seen):
    model(FIRST, ZERO, seen)
    assert metasched.load(artifact).state["calls"] == 0 and model.state["calls"] == 1


def test_a_strided_input_is_updated(model):
    whole = np.zeros((3, 4), "float32")
    model(seen=whole[:, ::2].T, ids=FIRST, shift=ZERO)
    assert whole.tolist() == [[1, 0, 1, 0]] * 3


def test_a_call_that_fails_changes_nothing(model, seen):
    model(FIRST, ZERO, seen)
    frozen = seen.view()
    frozen.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(seen, strides=(0, 4))
    for arguments, out, message in [
        ((BOTH, np.array(1), seen), None, "lead to the index 3"),
        ((FIRST, ZERO, frozen), None, "updates 'seen' in place, and it is read-only"),
        ((FIRST, ZERO, repeated), None, "broadcast view"),
        ((FIRST, ZERO, seen), seen[0, :2], "overlaps 'out'"),
    ]:
        with pytest.raises(UsageError, match=message):
            model(*arguments, out=out)
    assert (seen == 1).all()
    assert model(BOTH, ZERO, seen).tolist() == [38, 64]


def test_an_updated_input_is_no_constant(artifact, seen):
    with pytest.raises(UsageError, match="cannot be a constant"):
        metasched.load(artifact, constants={"seen": seen})


def test_threads_take_turns(model, seen):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: model(FIRST, ZERO, seen.copy())[0], range(400)))
    assert sorted(results) == [(10 + n) * n for n in range(1, 401)]


def test_a_model_with_nothing_but_state(tmp_path):
    text = "tick (int64 n) => (int64 new_n) <int64 one = {1}> { new_n = Add(n, one) }"
    program = stateful_models.program(tmp_path / "m.onnx", text, {"n": np.array(7)}, ModelOptions())
    checked = [int(example["n"]) for example in program.model.variants[0].examples]
    assert {7, 8, 9, 23} < set(checked) and max(checked) > 100_000
    model = metasched.load(metasched.build(program, output=tmp_path / "out").artifact)
    assert model() is None and model() is None
    assert model.state == {"n": 9}


def test_older_readers_refuse_it(artifact):
    assert json.loads((artifact / "metasched.json").read_text())["format"] == 2
    assert (artifact / "metasched.txt").read_text().startswith("format 2\n")


def test_from_c(artifact, tmp_path):
    source = Path(__file__).with_name("tally.c")
    strict, links = ["-Wall", "-Wextra", "-Werror"], ["-ldl", "-pthread"]
    subprocess.run(["cc", *strict, "-I", artifact, source, *links], cwd=tmp_path, check=True)
    output = subprocess.check_output([tmp_path / "a.out", artifact], text=True)
    assert output.splitlines() == [
        "ids 0, shift 0, seen 1, y 0, ",
        "11 22 1",
        "the inputs lead to the index 3, and Gather in the node that gives ['found'] takes only "
        "-3 to 2.",
        "'seen' is updated in place, and it overlaps 'y'.",
        "38 64 2",
        "11 22 3",
        "2001",
    ]
