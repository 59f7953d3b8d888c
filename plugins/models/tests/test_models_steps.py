"""Fast math keeps out of a kernel whose results another kernel rounds."""

import numpy as np
import pytest

import metasched
import small_models
from metasched.backends import ModelOptions
from metasched_models.readers import OnnxReader


def test_a_stored_quotient_that_is_floored_later_is_exact(tmp_path):
    g = small_models.Graph()
    shares = g.Div(g.input("x", [4, 16]), 41.0)
    path = g.save(tmp_path / "model.onnx", shares, g.Floor(g.Transpose(shares)))
    metasched.build(path, output=tmp_path / "out", db=tmp_path / "db")
    whole = np.arange(64, dtype="f").reshape(4, 16)
    np.testing.assert_array_equal(metasched.load(tmp_path / "out")(whole * 41)[1], whole.T)


@pytest.mark.parametrize(
    ("use", "is_marked"),
    [
        (lambda g, x: g.Cast(g.Neg(x), to=6), True),
        (lambda g, x: g.Equal(x, 1.0), True),
        (lambda g, x: g.Relu(x), False),
        (lambda g, x: g.Floor(g.MatMul(x, g.random(16, 8))), False),
    ],
)
def test_only_what_reaches_a_step_is_marked(use, is_marked, tmp_path):
    g = small_models.Graph()
    stored = g.Exp(g.input("x", [4, 16]))
    path = g.save(tmp_path / "model.onnx", stored, use(g, stored))
    first, last = OnnxReader().read_model(path, ModelOptions({})).tasks
    assert (first.workload.feeds_a_step, last.workload.feeds_a_step) == (is_marked, False)
