"""A decoder's caches grow in place, and no array that a caller holds ever changes."""

import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import metasched
from metasched.backends import ModelOptions
from metasched_models.readers import OnnxReader
from metasched_runtime import caches as cache_memory
from open_graphs import session
from small_decoders import HIDDEN, VOCABULARY, decoder, empty_caches, inputs_for
from small_models import Graph

PROMPT = [5, 17, 250, 3, 99]
SHORT = {"length": (1, 8)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    path = decoder(folder / "decoder.onnx")
    result = metasched.build(path, output=folder / "out", db=folder / "db", dims=SHORT)
    assert (result.warnings, result.fallbacks) == ([], [])
    return folder


@pytest.fixture
def model(built):
    return metasched.load(built / "out")


@pytest.fixture
def step(built, model):
    """Calls the model, compares it with ONNX Runtime, and gives the caches."""
    judge = session(built / "decoder.onnx")

    def checked(tokens, caches):
        inputs = inputs_for(tokens, caches)
        expected = judge.run(None, {a.name: x for a, x in zip(model.inputs, inputs, strict=True)})
        results = model.run(inputs)
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, 1e-4, 1e-5, strict=True)
        return results[1:]

    return checked


def is_in_place(before, after):
    return all(map(np.shares_memory, before, after))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_prompt_and_its_steps_share_one_cache(step, batch):
    first = caches = step([PROMPT] * batch, empty_caches(batch))
    for tokens in ([1], [2], [3, 4], [5]):
        caches = step(np.add(tokens, np.arange(batch)[:, None]), caches)
    assert is_in_place(first, caches)


def test_branches_from_one_cache_leave_each_other_alone(step):
    trunk = step(PROMPT, empty_caches())
    left = step([1], trunk)
    saved = [x.copy() for x in (*trunk, *left)]
    right = step([2], trunk)
    assert is_in_place(trunk, left) and not is_in_place(trunk, right)
    step([3], left)
    assert is_in_place(right, step([4], right))
    assert all(map(np.array_equal, saved, (*trunk, *left)))


def test_a_slice_keeps_its_branch_alive_and_a_dead_branch_makes_room(step):
    trunk = step(PROMPT, empty_caches())
    newest = step([1], trunk)[0][:, :, -1]
    saved = newest.copy()
    assert not is_in_place(trunk, step([2], trunk))
    np.testing.assert_array_equal(newest, saved)
    del newest
    assert is_in_place(trunk, step([2], trunk))


def test_caches_may_be_reordered_cut_or_swapped(step):
    caches = step([PROMPT, PROMPT[::-1]], empty_caches(2))
    step([[1], [2]], [x[[1, 1]] for x in caches])
    step([[1], [2]], [x[:, :, :3] for x in caches])
    step([[1], [2]], caches[::-1])
    with pytest.raises(ValueError, match="read-only"):
        caches[0][...] = 0


def test_a_cache_moves_when_its_room_is_full(step, monkeypatch):
    monkeypatch.setattr(cache_memory, "_ROOM_BYTES", 0)
    first = step(PROMPT, empty_caches())
    assert not is_in_place(first, step([1], step(list(range(200)), first)))


def test_threads_may_branch_from_one_cache_at_once(step):
    trunk = step(PROMPT, empty_caches())
    with ThreadPoolExecutor(4) as pool:
        branches = list(pool.map(lambda token: step([token], trunk), range(24)))
    for token, branch in enumerate(branches):
        assert all(map(np.array_equal, branch, step([token], trunk)))


def test_callers_see_the_models_own_shapes(model, step):
    assert str(model.inputs[2]) == "past_key_values.0.key: float32[batch, 2, past, 16]"
    inputs = inputs_for([1], step(PROMPT, empty_caches()))
    results = model(**{a.name: x for a, x in zip(model.inputs, inputs, strict=True)})
    places = tuple(np.empty(x.shape, x.dtype) for x in results)
    assert model(*inputs, out=places) is places
    assert all(map(np.array_equal, places, results))
    with pytest.raises(metasched.UsageError, match=r"0\.key' has the dtype float64"):
        model.run([*inputs[:2], inputs[2].astype("float64"), *inputs[3:]])
    with pytest.raises(metasched.UsageError, match="disagree"):
        model.run([*inputs[:2], inputs[2][:, :, 1:], *inputs[3:]])
    with pytest.raises(metasched.UsageError, match="holds the index 300"):
        model.run([np.array([[VOCABULARY]]), *inputs[1:]])


def test_the_example_generates_what_greedy_steps_give(built, model, monkeypatch, capsys):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(built / "tokenizer.json"))
    arguments = built / "out", built / "tokenizer.json", "w5 w17", "--tokens", 6
    monkeypatch.setattr(sys, "argv", ["generate.py", *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/generate.py"), run_name="__main__")
    tokens = [5, 17]
    for _ in range(6):
        tokens.append(model.run(inputs_for(tokens, empty_caches()))[0][0, -1].argmax())
    text, speeds = capsys.readouterr()
    assert text.split() == [f"w{n}" for n in tokens] and "tokens a second" in speeds


def test_c_appends_in_place_or_copies(built, model, tmp_path):
    program, source = tmp_path / "steps", Path(__file__).with_name("steps.c")
    subprocess.run(["cc", "-I", built / "out", source, "-o", program, "-ldl"], check=True)
    printed = subprocess.check_output([program, built / "out"], text=True)
    expected = model.run(inputs_for([1, 2, 3, 4], empty_caches()))[0][0, :, 0]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, 1e-4, 1e-6)


def read(path, **options):
    return OnnxReader().read_model(path, ModelOptions(ranges=SHORT, extends_caches=True, **options))


def test_no_kernel_of_a_step_writes_as_much_as_a_cache(tmp_path):
    program = read(decoder(tmp_path / "decoder.onnx"))
    step = program.model.variants[0]
    cache = next(argument for argument in step.arguments if argument.extends)
    results = (program.tasks[call.task].workload.arguments[-1] for call in step.calls)
    assert list(step.sizes) == ["past"] and max(x.nbytes for x in results) < cache.nbytes / 4


def test_a_decoder_that_cannot_take_a_single_token_says_so_and_builds(tmp_path, caplog):
    g = Graph()
    x, past = g.input("x", ["length", 32]), g.input("past", ["past", 32])
    rows = g.MatMul(x, g.random(32, 32))
    pairs = g.Reshape(rows, np.array([-1, 64]))
    program = read(g.save(tmp_path / "m.onnx", pairs, g.Concat(past, rows, axis=0)))
    assert all("length" in variant.sizes for variant in program.model.shipped)
    assert "a step of one token gets no kernels of its own" in caplog.text


def test_the_search_values_a_step_more_than_a_prompt(tmp_path):
    program = read(decoder(tmp_path / "decoder.onnx"))
    step, *_, prompt = (program.tasks[x.calls[-1].task] for x in program.model.shipped)
    assert step.weight == prompt.weight and step.priority > 10 * prompt.priority


@pytest.mark.parametrize(
    ("bits", "weights", "stored_bits"), [(None, None, 32), (4, None, 5), (None, "int8", 9)]
)
def test_a_tied_embedding_is_one_weight(bits, weights, stored_bits, tmp_path):
    program = read(decoder(tmp_path / "decoder.onnx", bits=bits), weights=weights)
    calls, stored = program.model.variants[0].calls, program.model.weights
    table, head = (stored.keys() & call.operands for call in (calls[0], calls[-1]))
    assert table == head
    assert sum(stored[name].nbytes for name in table) == 320 * HIDDEN * stored_bits // 8


@pytest.mark.slow
def test_a_gated_mlp_shares_its_weights_with_the_single_products_of_one_row(tmp_path):
    g = Graph()
    x = g.input("x", ["rows", 256])
    gate, up = (g.random(256, 640, scale=1 / 16) for _ in range(2))
    path = g.save(tmp_path / "m.onnx", g.Mul(g.Sigmoid(g.MatMul(x, gate)), g.MatMul(x, up)))
    shapes = {"x": [(1, 256), (96, 256)]}
    assert metasched.build(path, inputs=shapes, output=tmp_path / "out").warnings == []
    (stored,) = (tmp_path / "out").glob("weights*")
    assert stored.stat().st_size < 1.1 * (gate.nbytes + up.nbytes)


def test_a_tied_table_may_also_be_multiplied_as_it_is(tmp_path):
    g = Graph()
    table = g.random(200, 90)
    rows = g.Gather(table, g.input("ids", [3], "int64"))
    path = g.save(tmp_path / "m.onnx", g.MatMul(g.MatMul(rows, table.T), g.nodes[0].input[0]))
    assert metasched.build(path, output=tmp_path / "out").relative_error < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "weights"), [(4, None), (None, "int8")])
def test_a_quantised_decoder_builds_and_stays_packed(bits, weights, tmp_path):
    path, out = decoder(tmp_path / "decoder.onnx", bits=bits), tmp_path / "out"
    result = metasched.build(path, output=out, dims=SHORT, weights=weights)
    assert result.warnings == [] and 1e-4 < result.relative_error < 0.03
    (stored,) = out.glob("weights*")
    assert stored.stat().st_size < Path(path).stat().st_size * (1 if bits else 0.25)
    model, inputs = metasched.load(out), inputs_for(PROMPT, empty_caches())
    whole = model.run(inputs)[0]
    _, *caches = model.run(inputs_for(PROMPT[:-1], empty_caches()))
    np.testing.assert_allclose(
        model.run(inputs_for(PROMPT[-1:], caches))[0], whole[:, -1:], 0, 0.05
    )
