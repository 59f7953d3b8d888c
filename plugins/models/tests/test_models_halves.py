"""A float16 model overflows only where it does in ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

import metasched
from metasched.backends import ModelOptions
from metasched_models.graph import interpreter
from metasched_models.graph.nodes import Conv, MatMul, in_order
from metasched_models.readers import OnnxReader
from open_graphs import session
from small_models import Graph, assert_agrees, convolutional, transformer

WIDTH = 64


def rms_norm(g, x):
    return g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), axes=[-1]), 1e-5)))


def squares(g, x):
    return g.Cast(g.Pow(g.Cast(x, to=TensorProto.FLOAT), np.float32(2)), to=TensorProto.FLOAT16)


MODELS = {
    "rms norm": rms_norm,
    "layer norm": lambda g, x: g.layer_norm(x, WIDTH),
    "product": lambda g, x: g.Mul(g.MatMul(x, g.Transpose(x)), 1e-3),
    "operand": lambda g, x: g.MatMul(g.Mul(x, x), g.random(WIDTH, 8, scale=1e-3)),
    "a cast down": lambda g, x: g.Sqrt(squares(g, x)),
    "a cast down and up": lambda g, x: g.Cast(g.Transpose(squares(g, x)), to=TensorProto.FLOAT),
    "a test for overflow": lambda g, x: g.IsInf(g.Mul(x, x)),
}


def outliers(g):
    return {"x": g.random(6, WIDTH) * np.where(np.arange(WIDTH) % 31, 1, 600).astype("float16")}


def graph_of(path, **options):
    variant, *_ = OnnxReader().read_model(path, ModelOptions(**options)).model.variants
    return list(variant.referee.graph.values())


@pytest.mark.parametrize(
    ("model", "multiplies_halves"), [*((name, False) for name in MODELS), ("rms norm", True)]
)
def test_intermediates_do_not_overflow(tmp_path, model, multiplies_halves):
    g = Graph("float16", opset=20 if "test" in model else 17)
    path = g.save(tmp_path / "m.onnx", MODELS[model](g, g.input("x", [6, WIDTH])))
    feed, graph = outliers(g), graph_of(path, multiplies_halves=multiplies_halves)
    ((ours,), (theirs,)) = interpreter.run(graph, feed), session(path).run(None, feed)
    assert np.isfinite(theirs).all() == (model != "a cast down and up")
    np.testing.assert_allclose(ours, theirs, rtol=1e-2, atol=1e-2, strict=True)


def test_a_compiled_layer_takes_outliers(tmp_path):
    g = Graph("float16")
    y = g.linear(rms_norm(g, g.input("x", [6, WIDTH])), WIDTH, WIDTH)
    path = g.save(tmp_path / "m.onnx", y)
    result = metasched.build(path, output=tmp_path / "out")
    assert not result.fallbacks and not result.warnings
    assert_agrees(metasched.load(result.artifact), path, outliers(g), 1e-2)


@pytest.mark.parametrize("multiplies_halves", [False, True])
def test_weights_stay_narrow_and_tensor_cores_get_narrow_operands(tmp_path, multiplies_halves):
    models = {
        transformer(tmp_path / "t.onnx", "float16", layers=1): {"ids": ((1, 8),)},
        convolutional(tmp_path / "c.onnx", dtype="float16"): {},
    }
    for path, shapes in models.items():
        nodes = in_order(graph_of(path, shapes=shapes, multiplies_halves=multiplies_halves))
        operands = [y for x in nodes if isinstance(x.op, MatMul | Conv) for y in x.inputs]
        assert {x.dtype for x in operands if multiplies_halves or x.is_weight} == {"float16"}


def test_a_cache_is_extended_as_it_is(tmp_path):
    g = Graph("float16")
    x, past = g.input("x", [1, WIDTH]), g.input("past", ["n", WIDTH])
    present = g.Concat(past, g.linear(x, WIDTH, WIDTH), axis=0)
    path = g.save(tmp_path / "m.onnx", present, g.MatMul(x, g.Transpose(present)))
    variant, *_ = OnnxReader().read_model(path, ModelOptions(extends_caches=True)).model.variants
    assert variant.tails.keys() & {name for call in variant.calls for name in call.operands}
