"""An `If` that the inputs decide is compiled, branch by branch."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import metasched
from metasched import UsageError
from metasched.backends import ModelOptions
from metasched_models.readers import OnnxReader
from metasched_runtime.artifact import Artifact
from metasched_runtime.executable import WEIGHTS
from small_models import Graph, assert_agrees

WIDTH = 128


def branch(g, condition, **sides):
    """Each side adds its nodes to `g`, and gives its outputs. Its weights become its own."""
    bodies = {}
    for side, make in sides.items():
        nodes, weights = len(g.nodes), len(g.weights)
        outputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in make()]
        bodies[side] = helper.make_graph(g.nodes[nodes:], side, [], outputs, g.weights[weights:])
        del g.nodes[nodes:], g.weights[weights:]
    return g.If(condition, outputs=len(outputs), **bodies)


def read(path, **options):
    return OnnxReader().read_model(path, ModelOptions(**options))


@pytest.mark.slow
def test_a_merged_decoder_compiles_whole_with_one_copy_of_its_weights(tmp_path):
    g = Graph()
    x, past = g.input("x", [1, "new", WIDTH]), g.input("past", [1, "old", WIDTH])
    weights = g.Identity(g.random(WIDTH, WIDTH, scale=0.02))

    def attend(*earlier):
        keys = g.Concat(*earlier, g.MatMul(x, weights), axis=1)
        return g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(keys, perm=[0, 2, 1]))), keys), keys

    is_cached = g.input("is_cached", [1], "bool")
    outputs = branch(g, is_cached, then_branch=lambda: attend(past), else_branch=attend)
    path = g.save(tmp_path / "m.onnx", *outputs)
    result = metasched.build(path, output=tmp_path / "out", dims={"new": (1, 8)}, fallback=False)
    assert Artifact.read(result.artifact).files[WEIGHTS].stat().st_size < 5 * WIDTH**2
    model, cache = metasched.load(result.artifact), g.random(1, 0, WIDTH)
    for new in (5, 1, 1, 3):
        feed = {"x": g.random(1, new, WIDTH), "past": cache, "is_cached": np.array([new < 5])}
        assert_agrees(model, path, feed)
        _, cache = model(**feed)
    assert cache.shape == (1, 10, WIDTH)


def test_computed_and_nested_conditions_choose_their_branches(tmp_path):
    g = Graph()
    x, rate = g.input("x", [2, 8]), g.input("rate", [], "int64")

    def layer():
        return [g.MatMul(x, g.random(8, 8))]

    def inner():
        return [branch(g, g.Less(rate, 0), then_branch=lambda: [g.Neg(x)], else_branch=layer)]

    y = branch(g, g.Equal(rate, 16000), then_branch=layer, else_branch=inner)
    path = g.save(tmp_path / "m.onnx", g.Relu(y))
    result = metasched.build(path, output=tmp_path / "out", fallback=False)
    model = metasched.load(result.artifact)
    for value in (16000, 8000, -1):
        assert_agrees(model, path, {"x": g.random(2, 8), "rate": np.array(value)})
    assert not list(result.artifact.glob("*.h"))


def test_a_node_in_a_branch_falls_back_alone(tmp_path):
    g = Graph()
    x = g.input("x", [WIDTH, WIDTH])

    def layer():
        return g.MatMul(x, g.random(WIDTH, WIDTH))

    sides = {"then_branch": lambda: [layer()], "else_branch": lambda: [g.Det(layer())]}
    path = g.save(tmp_path / "m.onnx", branch(g, g.input("flag", [], "bool"), **sides))
    assert {node.op_type for node in read(path, fallback=True).fallbacks} == {"Det", "Identity"}
    with pytest.raises(UsageError, match="Det in node"):
        read(path)


def test_a_condition_that_takes_a_layer_to_compute_is_left_to_the_framework(tmp_path):
    g = Graph()
    hidden = g.linear(g.input("x", [64, WIDTH]), WIDTH, WIDTH)
    sides = {"then_branch": lambda: [g.Abs(hidden)], "else_branch": lambda: [g.Neg(hidden)]}
    y = branch(g, g.Greater(g.ReduceSum(hidden, keepdims=0), 0.0), **sides)
    program = read(g.save(tmp_path / "m.onnx", y), fallback=True)
    assert [node.op_type for node in program.fallbacks] == ["If"]


@pytest.mark.parametrize("options", [{}, {"samples": {"x": np.ones((3, 8), "f")}}])
def test_a_branch_demands_nothing_of_an_input_that_it_does_not_read(tmp_path, options):
    g = Graph()
    x, past = g.input("x", ["n", 8]), g.input("past", ["n", 8])
    sides = {"then_branch": lambda: [g.Add(x, past)], "else_branch": lambda: [g.Neg(x)]}
    path = g.save(tmp_path / "m.onnx", branch(g, g.input("flag", [], "bool"), **sides))
    taken = {
        tuple(a.name for a in x.signature.passed) for x in read(path, **options).model.variants
    }
    assert taken == {("x",), ("x", "past")}


def test_a_branch_may_read_no_input(tmp_path):
    g = Graph()
    x = g.input("x", [4])
    sides = {"then_branch": lambda: [g.Neg(x)], "else_branch": lambda: [g.Neg(g.random(4))]}
    path = g.save(tmp_path / "m.onnx", branch(g, g.input("flag", [], "bool"), **sides))
    model = metasched.load(metasched.build(path, output=tmp_path / "out", fallback=False).artifact)
    for flag in (False, True):
        assert_agrees(model, path, {"x": g.random(4), "flag": np.array(flag)})
