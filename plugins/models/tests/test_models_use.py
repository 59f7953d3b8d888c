"""Models as users meet them."""

import dataclasses
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import metasched
import small_models
from metasched import UsageError
from metasched.backends import ModelOptions
from metasched.rules import Space
from metasched_models.readers import OnnxReader
from small_models import VOCABULARY, Graph, assert_agrees, tokens

EXAMPLE = Path(__file__).parents[3] / "examples" / "call.c"
LENGTHS = (5, 24)
EXTERNAL = {"save_as_external_data": True, "location": "weights.data"}
OVERHANGING = {key: [2] for key in ("kernel_shape", "strides", "dilations")}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """The file, with external data, and its artifact for two lengths."""
    folder = tmp_path_factory.mktemp("bert")
    path = small_models.transformer(folder / "bert.onnx", width=96, **EXTERNAL)
    shapes = {"ids": [(1, length) for length in LENGTHS]}
    result = metasched.build(path, output=folder / "out", inputs=shapes, db=folder / "db")
    assert set(result.sources) == {"defaults"}, result.warnings
    assert len(result.shape_latencies_s) == 2 and 0 < result.relative_error < 1e-5
    return path, result.artifact


def test_the_call_picks_the_shape(bert):
    path, artifact = bert
    model = metasched.load(artifact)
    for length in LENGTHS:
        assert_agrees(model, path, tokens(length))
    with pytest.raises(UsageError, match=r"got ids=1x7, .* built for ids=1x5, .* or ids=1x24"):
        model(**tokens(7))
    with pytest.raises(UsageError, match="missing the input mask"):
        model(tokens(5)["ids"])


def test_the_shapes_share_their_weights(bert):
    path, artifact = bert
    source = sum(file.stat().st_size for file in Path(path).parent.glob("*.data"))
    assert next(artifact.glob("weights-*")).stat().st_size < 1.1 * source


@pytest.mark.parametrize("token", [VOCABULARY, -VOCABULARY - 1, 2**32])
def test_a_token_out_of_range_is_an_error(bert, token):
    inputs = tokens(5)
    inputs["ids"][0, 3] = token
    with pytest.raises(UsageError, match=f"'ids' holds the index {token}"):
        metasched.load(bert[1])(**inputs)


def test_so_is_an_index_that_the_model_computes(tmp_path):
    g = Graph()
    rows = g.Gather(g.random(8, 4), g.Add(g.input("i", [3], "int64"), 2))
    metasched.build(g.save(tmp_path / "model.onnx", rows), output=tmp_path / "out")
    model = metasched.load(tmp_path / "out")
    assert_agrees(model, tmp_path / "model.onnx", {"i": np.array([5, -10, 0])})
    with pytest.raises(UsageError, match=r"index 8, and Gather in node 'Gather_\w+' takes only"):
        model(np.array([0, 6, 0]))


def test_threads_may_share_a_model(bert):
    model, inputs = metasched.load(bert[1]), [tokens(length) for length in LENGTHS] * 20
    expected = [model(**each) for each in inputs]
    with ThreadPoolExecutor(2) as threads:
        for actual, wanted in zip(threads.map(lambda x: model(**x), inputs), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def test_loading_needs_neither_the_compiler_nor_onnx(bert):
    script = (
        "import sys, metasched, numpy; ones = numpy.ones((1, 5), 'int64');"
        "metasched.load(sys.argv[1])(ones, ones); assert not {'tvm', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, bert[1]], check=True)


def test_from_c(bert, tmp_path):
    subprocess.run(["cc", "-I", bert[1], EXAMPLE, "-o", tmp_path / "call", "-ldl"], check=True)

    def call(inputs):
        for name, array in inputs.items():
            array.tofile(tmp_path / name)
        command = ["./call", bert[1], "--", *inputs, "y"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    for inputs in map(tokens, LENGTHS):
        assert call(inputs).returncode == 0
        expected = metasched.load(bert[1])(**inputs)
        np.testing.assert_array_equal(np.fromfile(tmp_path / "y", "f"), expected.ravel())
    inputs["ids"][0, 0] = VOCABULARY
    assert f"'ids' holds the index {VOCABULARY}" in call(inputs).stderr


@pytest.mark.slow
def test_tuning_leaves_records_and_reports_the_whole(cli):
    path = small_models.convolutional("net.onnx")
    result = cli("tune", path, "--trials", 16, "-o", "out", "--json").json
    assert result["trials"] == 16 and not result["failures"] and result["relative_error"] < 1e-5
    manifest = json.loads(Path("out/metasched.json").read_text())
    assert result["latency_s"] == manifest["notes"]["latency_s"]
    image = np.random.default_rng(0).standard_normal((1, 3, 20, 20), "f")
    assert_agrees(metasched.load("out"), path, {"image": image})

    tasks = cli("tasks", path, "--json").json
    assert all(task["has_record"] and task["basis"] == "measured" for task in tasks)
    assert sum(task["share"] for task in tasks) == pytest.approx(1)
    elsewhere = cli("tasks", path, "--target", "cpu:neoverse-n1").out
    assert " no " in elsewhere and " yes " not in elsewhere and "Nothing was timed" in elsewhere


@pytest.mark.slow
def test_a_model_that_disagrees_leaves_the_old_artifact(tmp_path):
    g, out = Graph(), tmp_path / "out"
    path = g.save(tmp_path / "model.onnx", g.linear(g.input("x", [4, 8]), 8, 8))
    metasched.build(path, output=out)
    before = {file: file.read_bytes() for file in out.iterdir()}
    program = OnnxReader().read_model(path, ModelOptions())
    weights = {name: (w.view("f") * 1.001).view("B") for name, w in program.model.weights.items()}
    drifted = dataclasses.replace(program.model, weights=weights)
    with pytest.raises(metasched.MetaschedError, match="differs from ONNX Runtime's"):
        metasched.build(dataclasses.replace(program, model=drifted), output=out)
    assert before == {file: file.read_bytes() for file in out.iterdir()}


def test_sample_inputs_give_the_shapes_and_the_check(bert, tmp_path):
    program = OnnxReader().read_model(bert[0], ModelOptions(samples=tokens(9)))
    ((example,),) = (variant.examples for variant in program.model.variants)
    np.testing.assert_array_equal(example["ids"], tokens(9)["ids"])


def test_with_a_range_sample_inputs_leave_the_dimensions_open(bert):
    options = ModelOptions(samples=tokens(9), ranges={"length": (1, 64)})
    variants = OnnxReader().read_model(bert[0], options).model.variants
    (sampled,) = (variant for variant in variants if variant.sizes == {"batch": 1, "length": 9})
    (example,) = sampled.examples
    np.testing.assert_array_equal(example["ids"], tokens(9)["ids"])
    assert all(np.isin(x["ids"], example["ids"]).all() for v in variants for x in v.examples)


def test_the_flags_offered_for_dimensions_that_cannot_stay_open_are_complete(cli):
    g = Graph()
    g.save("m.onnx", g.Squeeze(g.Add(g.input("a", ["n", 4]), g.input("b c", [None, 4]))))
    refusal = cli("build", "m.onnx", "-o", "out", "--no-fallback")
    flags = shlex.split(refusal.err.splitlines()[-1])
    assert refusal.status == 2 and flags == ["--input", "a=1x4", "--input", "b c=1x4"]
    assert cli("build", "m.onnx", "-o", "out", *flags).status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "unsupported.onnx --no-fallback",
            "NonZero in node 'NonZero_v0': a shape that depends",
        ),
        ("foreign.onnx --no-fallback", "com.microsoft.Inverse in node"),
        ("dynamic.onnx", "Reshape in node 'Reshape_v0': a size, axis or weight that depends"),
        ("ambiguous.onnx", "divide the last window by different counts"),
        ("undefined.onnx", "gives only NaN"),
        ("truncated.onnx", "is truncated, or is not an ONNX model"),
        ("absent.onnx", "there is no such file"),
        ("no_data.onnx --input ids=1x8", "weights.data, which is missing or truncated"),
        ("bert.onnx --input idz=1x8", "Did you mean 'ids'?"),
        ("bert.onnx --input ids=8", "the shape 8 does not fit the input ids[batch, length]"),
        ("bert.onnx --input ids=1x-1", "Write it like ids=1x128"),
        ("bert.onnx --input ids=1x99", "Add in node"),  # There are only 64 positions.
        ("bert.onnx --input ids=1x4,1x5 --input mask=1x4,1x5,1x6", "one shape or 3"),
        ("bert.onnx --input ids=1x4 --sample-inputs eight.npz", "holds ids=1x8"),
        ("bert.onnx --sample-inputs bert.onnx", "is not an .npz file"),
        ("bert.onnx --const ids", "--const is for operators"),
        ("paper:GMM --input a=1x8", "are for model files"),
    ],
)
def test_bad_input(cli, arguments, message):
    small_models.transformer("bert.onnx", layers=0)
    small_models.transformer("no_data.onnx", **EXTERNAL)
    Path("weights.data").unlink()
    Path("truncated.onnx").write_bytes(Path("bert.onnx").read_bytes()[:3000])
    np.savez("eight.npz", **tokens(8))
    for name, make in {
        "unsupported": lambda g, x: g.NonZero(x),
        "undefined": lambda g, x: g.Sqrt(g.Sub(x, 100.0)),
        "ambiguous": lambda g, x: g.AveragePool(
            g.Reshape(x, [1, 1, 4]), ceil_mode=1, count_include_pad=1, **OVERHANGING
        ),
        "foreign": lambda g, x: g.Inverse(g.Reshape(x, [2, 2]), domain="com.microsoft"),
        "dynamic": lambda g, x: g.Reshape(x, g.input("shape", [2], "int64")),
    }.items():
        g = Graph()
        g.save(f"{name}.onnx", make(g, g.input("x", [4])))
    outcome = cli("build", *arguments.split(), "-o", "out")
    assert outcome.status == 2 and message in outcome.err and not Path("out").exists()


@pytest.mark.slow
def test_tuning_a_model_borrows_no_record_from_other_spaces(tmp_path):
    graph = Graph()
    product = graph.MatMul(graph.input("x", ("rows", 32)), graph.random(32, 32))
    path, options = graph.save(tmp_path / "m.onnx", product), {"inputs": {"x": (16, 32)}}
    assert metasched.tune(path, trials=1, **options).traces[0].steps
    options["space"] = Space("bare", "cpu", ())
    assert not metasched.tune(path, trials=1, **options).traces[0].steps
    (bare,) = metasched.ablate(path, trials=1, **options)
    assert (bare.rule, bare.gain) == (None, None)


def test_tensors_given_as_shapes_are_pointed_elsewhere(tmp_path):
    with pytest.raises(metasched.UsageError, match="example_inputs"):
        metasched.build("model.onnx", inputs=[np.ones(3)], output=tmp_path / "out")
