"""`--precision bf16`."""

import dataclasses

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import metasched
import small_models
from metasched import UsageError, testing
from metasched.backends import ModelOptions
from metasched_models.readers import OnnxReader
from small_models import Graph, contraction_types, tokens

NARROW = {("bfloat16", "bfloat16", "float32")}


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype("f")


@pytest.mark.slow
def test_only_the_operands_of_contractions_are_narrowed(tmp_path):
    path = small_models.transformer(tmp_path / "bert.onnx")
    shapes = {"ids": ((1, 8),)}
    assert contraction_types(path, **shapes) == {("float32",) * 3}
    assert contraction_types(path, "bf16", **shapes) == NARROW
    assert contraction_types(small_models.convolutional(tmp_path / "net.onnx"), "bf16") == NARROW
    wide, narrow = (
        OnnxReader().read_model(path, ModelOptions(shapes, precision=precision))
        for precision in ("fp32", "bf16")
    )
    # Only the layer norms that a residual reads as well need a kernel for the cast.
    # And each of the two attentions is three kernels, where in float32 it is one.
    assert len(narrow.model.variants[0].calls) == len(wide.model.variants[0].calls) + 4 + 2 * 2


@pytest.mark.slow
def test_the_run_reports_its_error_against_fp32(cli):
    path = small_models.transformer("bert.onnx")
    np.savez("x.npz", **tokens(16))
    command = "build", path, "--sample-inputs", "x.npz", "--precision", "bf16", "-o", "out"
    result = cli(*command, "--json").json
    assert set(result["sources"]) == {"defaults"}
    (expected,) = onnxruntime.InferenceSession(path).run(None, tokens(16))
    actual = metasched.load("out")(**tokens(16)).astype("f8")
    cosine = np.vdot(actual, expected) / np.linalg.norm(actual) / np.linalg.norm(expected)
    assert 1e-4 < result["relative_error"] < 3e-2
    assert result["relative_error"] == pytest.approx(
        abs(actual - expected).max() / np.ptp(expected), rel=1e-3
    )
    assert result["cosine_similarity"] == pytest.approx(cosine, abs=1e-6)


@pytest.mark.slow
def test_a_convolutional_network_tunes(cli):
    path = small_models.convolutional("net.onnx")
    outcome = cli("tune", path, "--precision", "bf16", "--trials", 12)
    assert outcome.status == 0 and "failures" not in outcome.out
    # A processor without the instructions gets one warning, which says so.
    is_lacking = "avx512bf16" not in testing.target().features
    assert outcome.err.count("warning") == outcome.err.count("needs avx512bf16") == is_lacking
    assert "against its framework in fp32" in outcome.out and "\ncosine    " in outcome.out


def test_casts_round_to_nearest_even_and_keep_nan(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "model.onnx", g.MatMul(g.input("x", [4099, 1]), np.ones((1, 8), "f")))
    metasched.build(path, output=tmp_path / "out", precision="bf16")
    bits = g.rng.integers(1 << 32, size=(4099, 1), dtype="u4")
    bits[:1000] = bits[:1000] & 0xFFFF0000 | 0x8000  # Ties.
    bits[-6:, 0] = 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F800000, 0x7F7FFFFF, 0xFF800001
    bits[(bits & 0x7F800000) == 0] = 0  # Processors' own instructions flush subnormal numbers.
    with np.errstate(invalid="ignore"):
        expected = rounded(bits.view("f"))
    np.testing.assert_array_equal(metasched.load(tmp_path / "out")(bits.view("f"))[:, :1], expected)


@pytest.mark.slow
def test_the_check_sees_a_fault_below_the_error_of_bf16(tmp_path):
    g = Graph()
    hidden = g.Relu(g.Add(g.MatMul(g.input("x", [16, 32]), g.random(32, 24, scale=0.2)), 0.5))
    path = g.save(tmp_path / "model.onnx", g.linear(hidden, 24, 8))
    program = OnnxReader().read_model(path, ModelOptions(precision="bf16"))
    weights = dict(program.model.weights)
    name = next(name for name, weight in weights.items() if weight.nbytes == 2 * 32 * 24)
    weights[name] = weights[name].copy()
    weights[name].view("u2")[:24] += 1  # The last bit of one row.
    drifted = dataclasses.replace(program.model, weights=weights)
    with pytest.raises(metasched.MetaschedError, match="by more than a tie explains"):
        metasched.build(dataclasses.replace(program, model=drifted), output=tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune paper:GMM --precision bf16", "--precision is for model files"),
        ("sample paper:GMM --precision bf16", "dtype=bfloat16"),
        ("tasks relu.onnx --precision bf16", "has no matmul or convolution in float32"),
        ("tasks relu.onnx --precision int8", "is not one of 'fp32', 'bf16'"),
    ],
)
def test_bad_input(cli, arguments, message):
    g = Graph()
    g.save("relu.onnx", g.Relu(g.input("x", [4])))
    outcome = cli(*arguments.split())
    assert outcome.status == 2 and message in outcome.err


def test_an_unknown_precision_from_python():
    with pytest.raises(UsageError, match="Did you mean 'bf16'"):
        metasched.tasks("model.onnx", precision="bfl16")
