"""Models of which ONNX Runtime has to run some nodes."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import metasched
from metasched import UsageError
from metasched.backends import ModelOptions
from metasched_models.readers import OnnxReader
from small_models import Graph, assert_agrees

WIDTH = 128


def filtering(path):
    """The rows that pass a test go on to a second layer, whose shape so depends on values."""
    g = Graph()
    hidden = g.linear(g.input("x", ["rows", WIDTH]), WIDTH, WIDTH)
    is_kept = g.Greater(g.Gather("x", np.int64(0), axis=1), 0.5)
    kept = g.Gather(hidden, g.Squeeze(g.NonZero(is_kept), [0]))
    result = g.Relu(g.linear(kept, WIDTH, 4 * WIDTH))
    corners = g.Det(g.Reshape(hidden, g.Concat(g.Shape("x", end=1), [-1, 2, 2], axis=0)))
    return g.save(path, result, corners)


def fallbacks(path, **options):
    program = OnnxReader().read_model(str(path), ModelOptions(fallback=True, **options))
    return {node.op_type: node for node in program.fallbacks}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    path, dims = filtering(folder / "m.onnx"), {"rows": (130, 200)}
    return path, metasched.build(path, output=folder / "out", db=folder / "db", dims=dims)


def test_a_shape_that_depends_on_values_is_the_next_parts_open_size(built):
    path, result = built
    assert {"NonZero", "Det"} <= {node.op_type for node in result.fallbacks}
    assert "MatMul" not in {node.op_type for node in result.fallbacks}
    model, g = metasched.load(result.artifact), Graph()
    for x in g.random(1, WIDTH) + 9, g.random(50, WIDTH), g.random(301, WIDTH):
        assert_agrees(model, path, {"x": x})
    assert model(np.zeros((4, WIDTH), "f"))[0].shape == (0, 4 * WIDTH)
    with pytest.raises(UsageError, match="shape"):
        model(np.zeros((4, 3), "f"))


def test_the_framework_takes_a_shape_that_the_next_part_refuses(tmp_path):
    g = Graph()
    x = g.input("x", [300, WIDTH])
    is_kept = g.Greater(g.Gather(x, np.int64(0), axis=1), 0.5)
    kept = g.Gather(x, g.Squeeze(g.NonZero(is_kept), [0]))
    path = g.save(tmp_path / "m.onnx", g.linear(g.Add(x, kept), WIDTH, WIDTH))
    samples = {"x": g.random(300, WIDTH) + 9}
    result = metasched.build(path, output=tmp_path / "out", sample_inputs=samples)
    assert "Add" not in {node.op_type for node in result.fallbacks}
    one_row = np.eye(300, WIDTH, dtype="f")  # It broadcasts, which an open dimension cannot.
    assert_agrees(metasched.load(result.artifact), path, {"x": one_row})


def test_its_artifact_says_what_it_needs(built):
    code = (
        "import sys, metasched_runtime as m; sys.modules['onnxruntime'] = None; m.load(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", code, built[1].artifact], capture_output=True)
    assert b"ArtifactError" in done.stderr and b"pip install onnxruntime" in done.stderr


@pytest.mark.slow
def test_tasks_lists_each_fallback_with_its_reason_and_share(built, cli):
    listed = cli("tasks", built[0], "--input", "x=200x128", "--json").json
    nodes = {node["op_type"]: node for node in listed["fallbacks"]}
    assert nodes["Det"]["reason"] == "the operator is not supported"
    assert 0 < nodes["Det"]["share"] <= sum(node["share"] for node in listed["fallbacks"]) < 1
    assert any("matmul" in task["name"] for task in listed["tasks"])


def test_no_fallback_refuses_and_lists_them_all(built, cli):
    outcome = cli("build", built[0], "--no-fallback", "-o", "out")
    assert outcome.status == 2 and "2 nodes cannot be compiled" in outcome.err
    assert "NonZero 'NonZero_" in outcome.err and "Det 'Det_" in outcome.err


def test_a_part_too_small_to_pay_stays_with_the_framework(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", g.Det(g.Relu(g.input("x", [3, 3]))))
    assert "too small" in fallbacks(path)["Relu"].reason
    model = metasched.load(metasched.build(path, output=tmp_path / "out").artifact)
    assert model(np.eye(3, dtype="f") * 2) == 8


@pytest.mark.slow
def test_branches_and_random_numbers(tmp_path):
    g = Graph()
    hidden = g.linear(g.input("x", [64, WIDTH]), WIDTH, WIDTH)
    result = [helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, None)]
    arms = {
        f"{arm}_branch": helper.make_graph([helper.make_node(op, [hidden], ["r"])], arm, [], result)
        for arm, op in (("then", "Abs"), ("else", "Neg"))
    }
    chosen = g.If(g.Greater(g.ReduceSum("x", keepdims=0), 0.0), **arms)
    noisy = g.Add(hidden, g.Mul(g.RandomUniformLike(hidden), g.input("noise", [])))
    path = g.save(tmp_path / "m.onnx", g.linear(g.Add(chosen, noisy), WIDTH, WIDTH))
    result = metasched.build(path, output=tmp_path / "out")
    assert {node.op_type for node in result.fallbacks} == {"RandomUniformLike"}
    model, x = metasched.load(result.artifact), g.random(64, WIDTH)
    for sign in (1, -1):
        assert_agrees(model, path, {"x": sign * x, "noise": np.zeros((), "f")})
    assert (model(x, np.float32(1)) != model(x, np.float32(1))).mean() > 0.9


def test_a_model_in_memory_is_read_and_left_unchanged(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", g.linear(g.input("x", [4, 8]), 8, 8))
    proto = onnx.load(path)
    model = metasched.load(metasched.build(proto, output=tmp_path / "out").artifact)
    assert_agrees(model, path, {"x": g.random(4, 8)})
    assert proto == onnx.load(path)
