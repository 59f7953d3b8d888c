"""Kernels that are joined into one task, for the search to fuse."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import metasched
from metasched import testing
from metasched.backends import ModelOptions
from metasched_models.onnx.file import OnnxFile
from metasched_models.pipeline import to_program
from open_graphs import assert_right
from small_models import Graph


def attention(g, length):
    q, k, v = (g.input(name, [1, 2, length, 16]) for name in "qkv")
    weights = g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.25), axis=-1)
    return weights, g.MatMul(weights, v)


def task_count(path):
    return len(to_program(OnnxFile.read(Path(path)), ModelOptions()).tasks)


def test_attention_is_one_task_unless_its_weights_are_wanted(tmp_path):
    g = Graph()
    weights, y = attention(g, 96)
    assert task_count(g.save(tmp_path / "alone.onnx", y)) == 1
    assert task_count(g.save(tmp_path / "both.onnx", y, weights)) == 3


def test_a_gated_mlp_is_one_task(tmp_path):
    g = Graph()
    x = g.input("x", [24, 32])
    gate, up = (g.MatMul(x, g.random(32, 64)) for _ in range(2))
    assert task_count(g.save(tmp_path / "m.onnx", g.Mul(g.Mul(gate, g.Sigmoid(gate)), up))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("length", [400, "length"])
def test_causal_attention_builds_from_its_defaults(length, tmp_path):
    g = Graph(opset=23)
    q, k, v = (
        g.input(name, [1, heads, length, 16]) for name, heads in zip("qkv", (4, 2, 2), strict=True)
    )
    path = g.save(tmp_path / "m.onnx", g.Attention(q, k, v, is_causal=1))
    result = metasched.build(path, output=tmp_path / "out")
    assert (set(result.sources), result.warnings) == ({"defaults"}, [])
    feed = {
        "q": g.random(1, 4, 400, 16),
        "k": g.random(1, 2, 400, 16),
        "v": g.random(1, 2, 400, 16),
    }
    (expected,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(metasched.load(tmp_path / "out")(**feed), expected, atol=1e-5)


def points(g, rows, columns):
    x, y = g.input("x", [rows, 1, 3]), g.input("y", [columns, 3])
    difference = g.Sub(x, y)
    return difference, g.ReduceSum(g.Mul(difference, difference), [-1], keepdims=0)


def kernel_sum(g, rows, columns):
    return g.MatMul(g.Exp(g.Neg(points(g, rows, columns)[1])), g.input("b", [columns]))


def forces(g, rows, columns):
    difference, squared = points(g, rows, columns)
    pull = g.Unsqueeze(g.Reciprocal(g.Add(squared, 0.5)), [-1])
    return g.ReduceSum(g.Mul(pull, difference), [1], keepdims=0)


def nearest(g, rows, columns):
    return g.ReduceMin(points(g, rows, columns)[1], axes=[1], keepdims=0)


@pytest.mark.parametrize("pairwise", [kernel_sum, forces, nearest])
def test_a_sum_over_all_pairs_is_one_task(pairwise, tmp_path):
    g = Graph()
    assert task_count(g.save(tmp_path / "m.onnx", pairwise(g, 300, 200))) == 1


def test_layers_with_weights_stay_apart(tmp_path):
    g = Graph()
    hidden = g.Relu(g.MatMul(g.input("x", [512, 64]), g.random(64, 256)))
    assert task_count(g.save(tmp_path / "m.onnx", g.MatMul(hidden, g.random(256, 64)))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(301, 203), ("n", "m")], ids=["fixed", "open"])
@pytest.mark.parametrize("pairwise", [kernel_sum, forces, nearest])
def test_a_sum_over_all_pairs_is_fused_and_right(pairwise, sizes, tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", pairwise(g, *sizes))
    dims = dict.fromkeys(filter(lambda size: isinstance(size, str), sizes), (200, 400))
    result = metasched.build(path, output=tmp_path / "out", dims=dims)
    assert (set(result.sources), result.warnings) == ({"defaults"}, [])
    model = metasched.load(tmp_path / "out")
    values = {"x": g.random(301, 1, 3), "y": g.random(203, 3), "b": g.random(203)}
    feed = {argument.name: values[argument.name] for argument in model.inputs}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(model(**feed), expected, atol=1e-4)


def workloads_of(path):
    program = to_program(OnnxFile.read(Path(path)), ModelOptions())
    return [task.workload for task in program.tasks]


def test_attention_that_replaces_nan_is_one_pass_at_any_length(tmp_path):
    g = Graph()
    q, k, v = (g.input(name, [1, 2, "length", 16]) for name in "qkv")
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
    weights = g.Softmax(g.Add(scores, g.input("mask", ["length", 1])), axis=-1)
    path = g.save(tmp_path / "m.onnx", g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), v))
    products = [x for x in workloads_of(path) if "matmul" in x.name]
    (whole,) = {x.func: x for x in products}.values()
    sch = testing.draw(whole.for_sizes([dict.fromkeys(whole.size_names, 512)]))
    assert any(".step." in decision.site for decision in sch.trace().decisions)
    feed = {name: g.random(1, 2, 5, 16) for name in "qkv"}
    assert_right(path, feed | {"mask": np.float32([[0], [-np.inf], [0], [np.nan], [np.inf]])})


def test_sums_along_either_axis_each_compute_the_pairs(tmp_path):
    g = Graph()
    gaps = g.Sub(g.input("x", [1500, 1, 3]), g.input("y", [2000, 3]))
    near = g.Exp(g.Neg(g.ReduceSumSquare(gaps, axes=[2], keepdims=0)))
    rows = g.ReduceSum(near, [1]), g.MatMul(near, g.input("b", [2000, 8]))
    tasks = workloads_of(g.save(tmp_path / "m.onnx", *rows, g.ReduceMax(near, axes=[0])))
    assert [sum(a.kind == "output" for a in task.arguments) for task in tasks] == [2, 1]
    assert all(a.nbytes < 1 << 17 for task in tasks for a in task.arguments)


def test_pairs_that_are_matched_with_their_extreme_are_computed_once(tmp_path):
    g = Graph()
    gaps = g.Sub(g.input("x", [1500, 1, 3]), g.input("y", [2000, 3]))
    far = g.ReduceSumSquare(gaps, axes=[2], keepdims=0)
    is_nearest = g.Cast(g.Equal(far, g.ReduceMin(far, axes=[1])), to=1)
    tasks = workloads_of(g.save(tmp_path / "m.onnx", g.ReduceSum(is_nearest, [0])))
    assert sum(task.name.startswith("sub") for task in tasks) == 1
