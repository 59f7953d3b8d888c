"""Intervals for a few elements of an output are those that the whole of it would give."""

import numpy as np
import pytest

from metasched.backends import ModelOptions
from metasched_models.check import intervals
from metasched_models.check.rows import needed_rows
from metasched_models.graph.nodes import in_order
from metasched_models.readers import OnnxReader
from small_models import Graph


def pairwise(g):
    gaps = g.Sub(g.Unsqueeze(g.input("x", [40, 3]), [1]), g.input("y", [50, 3]))
    near = g.Exp(g.Neg(g.ReduceSum(g.Mul(gaps, gaps), [2], keepdims=0)))
    return [g.ReduceSum(g.Mul(near, g.input("heights", [50])), [1], keepdims=0)]


def attention(g):
    q, k, v = (g.input(name, [3, 40, 4]) for name in "qkv")
    scores = g.Add(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), g.input("mask", [40, 40]))
    return [g.Transpose(g.MatMul(g.Softmax(scores), v), perm=[1, 2, 0])]


def symmetric(g):
    x = g.Tanh(g.input("x", [20, 20]))
    return [g.Add(g.MatMul(x, x), g.Transpose(x))]


def regrouped(g):
    return [g.Sqrt(g.Reshape(g.Exp(g.input("x", [12, 5, 6])), [3, 4, 5, 2, 3]))]


def shared(g):
    products = g.Mul(g.input("x", [30, 1]), g.input("y", [1, 30]))
    return [g.ReduceSum(products, [0]), g.ReduceMax(products, axes=[1])]


def read(model, folder):
    g = Graph()
    path = g.save(folder / "model.onnx", *model(g))
    (variant,) = OnnxReader().read_model(path, ModelOptions()).model.variants
    return list(variant.referee.graph.values()), variant.specials


def marking(output, axis, places):
    marks = np.zeros(output.shape, bool)
    np.moveaxis(marks, axis, 0)[places] = True
    return marks


@pytest.mark.parametrize("model", [pairwise, attention, symmetric, regrouped, shared])
def test_rows_have_the_intervals_of_the_whole(tmp_path, model):
    outputs, specials = read(model, tmp_path)
    for inputs in specials:
        whole = intervals.run({x: np.ones(x.shape, bool) for x in outputs}, inputs, portable=False)
        for axis in range(outputs[0].rank):
            wanted = {x: marking(x, axis, slice(None, None, 3)) for x in outputs}
            for x, part in intervals.run(wanted, inputs, portable=False).items():
                marks, is_known = wanted[x], wanted[x] & ~whole[x].is_open
                assert not part.is_open[is_known].any()
                # The whole run gives up after a node that is all open, and so misses some NaNs.
                assert (part.is_open | part.is_surely_nan)[marks & ~is_known].all()
                np.testing.assert_allclose(part.radii[is_known], whole[x].radii[is_known], 0.5)
                actual, expected = part.value[is_known], whole[x].value[is_known]
                assert np.isclose(actual, expected, 0, part.radii[is_known], equal_nan=True).all()


@pytest.mark.parametrize("model", [pairwise, attention])
def test_no_tensor_of_pairs_is_computed_whole_for_one_row(tmp_path, model):
    (output,), _ = read(model, tmp_path)
    rows = needed_rows({output: marking(output, 0, [7])})
    large = [x for x in in_order([output]) if x.size > 1600]
    assert large and all(rows[x].places == (7,) for x in large)
