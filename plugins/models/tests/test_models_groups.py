"""Kernels that are joined into one task, for the search to fuse."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import metasched
from metasched.backends import ModelOptions
from metasched_models.onnx.file import OnnxFile
from metasched_models.pipeline import to_program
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
