"""Quantised models. Integers are compared exactly, with NumPy and with ONNX Runtime."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import metasched
import small_models
from metasched import UsageError, testing
from metasched.backends import ModelOptions
from metasched_models.graph import interpreter
from metasched_models.onnx.file import OnnxFile
from metasched_models.readers import OnnxReader
from small_models import Graph, contraction_types, tokens

U8, I8 = np.uint8, np.int8


def draw(g, dtype, *shape):
    limits = np.iinfo(dtype)
    return g.rng.integers(limits.min, limits.max + 1, shape, dtype)


def scales(g, *shape):
    return g.rng.uniform(0.01, 0.02, shape).astype("f")


def matmuls(g):
    a, signed = g.input("a", [2, 7, 70], U8), g.input("signed", [7, 70], I8)
    b, zero = g.input("b", [2, 70, 9], U8), g.input("zero", [], U8)
    return [
        g.MatMulInteger(a, np.full((70, 16), 127, I8)),  # Pairs of these overflow 16 bits.
        g.MatMulInteger(a, draw(g, I8, 70, 19), zero, draw(g, I8, 19)),
        g.MatMulInteger(signed, draw(g, I8, 70, 19), I8(-5)),
        g.MatMulInteger(a, b, U8(3), zero),
        g.MatMulInteger(a, draw(g, U8, 70), U8(3), U8(128)),
    ]


def convolutions(g):
    x, zero = g.input("x", [1, 4, 7, 6], U8), g.input("zero", [], U8)
    return [
        g.ConvInteger(x, draw(g, U8, 6, 4, 3, 3), zero, U8(77), pads=[1, 0, 2, 1]),
        g.ConvInteger(x, draw(g, U8, 6, 2, 3, 2), U8(9), U8(200), group=2, pads=[1] * 4),
        g.ConvInteger(x, draw(g, U8, 8, 4, 1, 1), U8(9), U8(128), strides=[2, 2]),
    ]


def build(g, outputs, folder):
    path = g.save(folder / "model.onnx", *outputs)
    result = metasched.build(path, output=folder / "out")
    assert set(result.sources) == {"defaults"}, result.warnings
    return path, metasched.load(result.artifact)


def assert_exact(model, path, inputs):
    """ONNX's reference is NumPy."""
    judges = ReferenceEvaluator(path).run(None, inputs), OnnxFile.read(Path(path)).run(inputs)
    for expected in judges:
        for mine, theirs in zip(model(**inputs), expected, strict=True):
            np.testing.assert_array_equal(mine, theirs, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("group", [matmuls, convolutions])
def test_products_of_bytes_are_exact(group, tmp_path):
    g = Graph()
    path, model = build(g, group(g), tmp_path)
    assert contraction_types(path) == {("uint8", "int8", "int32")}
    assert_exact(model, path, {a.name: draw(g, a.dtype, *a.shape) for a in model.inputs})
    highest = {a.name: np.full(a.shape, np.iinfo(a.dtype).max, a.dtype) for a in model.inputs}
    assert_exact(model, path, highest)


def test_only_weights_of_a_reduced_range_are_summed_in_16_bits(tmp_path):
    g = Graph()
    a, x = g.input("a", [7, 70], U8), g.input("x", [1, 8, 5, 5], U8)
    outputs = [g.MatMulInteger(a, np.full((70, 16), most, I8)) for most in (64, -64, 65, -128)]
    outputs.append(g.ConvInteger(x, np.full((16, 8, 3, 3), -64, I8)))
    path, model = build(g, outputs, tmp_path)
    highest = {each.name: np.full(each.shape, 255, U8) for each in model.inputs}
    expected = 64 * 70, -64 * 70, 65 * 70, -128 * 70, -64 * 72
    assert [np.unique(y).item() for y in model(**highest)] == [255 * n for n in expected]
    tasks, haswell = (
        OnnxReader().read_model(path, ModelOptions()).tasks,
        testing.processor("haswell"),
    )
    traces = (testing.draw(task.workload, "cpu-dotprod", haswell).trace() for task in tasks)
    assert sum("vpmaddubsw" in trace.dumps() for trace in traces) == 2


def test_quantising_rounds_ties_to_even_and_saturates(tmp_path):
    g = Graph(opset=21)
    x = g.input("x", [3, 100])
    by_row = g.QuantizeLinear(x, np.float32([0.5, 0.25, 3]), I8([-3, 0, 100]), axis=0)
    outputs = [by_row, g.QuantizeLinear(x, 0.5), *g.DynamicQuantizeLinear(x, outputs=3)]
    outputs += [g.DequantizeLinear(g.QuantizeLinear(x, 0.5, np.int16(7)), 0.25, np.int16(1))]
    path, model = build(g, outputs, tmp_path)
    ties = np.arange(-150, 150, dtype="f").reshape(3, 100) * 1.25
    for values in (ties, 1 + abs(ties), -1 - abs(ties), 1e4 * ties, g.random(3, 100)):
        assert_exact(model, path, {"x": values})
    assert [float(each.max()) for each in model(0 * ties)[2:5]] == [0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [U8, I8])
def test_requantising_operators_are_exact(dtype, tmp_path):
    g = Graph()
    x, zero = g.input("x", [1, 4, 6, 5], dtype), dtype(7)
    weights = draw(g, I8, 8, 4, 3, 3), scales(g, 8), np.zeros(8, I8)
    bias = g.rng.integers(-999, 999, 8, np.int32)
    outputs = [
        g.QLinearConv(x, 0.03, zero, *weights, 0.9, dtype(100), bias, pads=[1] * 4),
        g.QLinearMatMul(x, 0.03, zero, draw(g, I8, 5, 12), 0.013, I8(2), 0.3, dtype(90)),
    ]
    path, model = build(g, outputs, tmp_path)
    assert_exact(model, path, {"x": draw(g, dtype, 1, 4, 6, 5)})


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self._inputs = iter([inputs])

    def get_next(self):
        return next(self._inputs, None)


@pytest.mark.slow
@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_a_convolutional_network_in_qdq_form(activations, per_channel, tmp_path):
    image = {"image": np.random.default_rng(0).standard_normal((1, 3, 20, 20), "f")}
    path = str(tmp_path / "qdq.onnx")
    quantization.quantize_static(
        small_models.convolutional(tmp_path / "float.onnx", batch_norms=False),
        path,
        Calibration(image),
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
    )
    assert contraction_types(path) == {("uint8", "int8", "int32")}
    first, second, *_ = OnnxReader().read_model(path, ModelOptions()).tasks[1:]
    assert first.workload.name.startswith("conv") and second.workload.name.startswith("pool")
    assert {t.workload.arguments[-1].dtype for t in (first, second)} == {"uint8"}
    result = metasched.build(path, output=tmp_path / "out")
    assert set(result.sources) == {"defaults"} and result.cosine_similarity > 0.999


def test_a_transformer_in_qdq_form_multiplies_only_bytes(tmp_path):
    path = str(tmp_path / "qdq.onnx")
    source = small_models.transformer(tmp_path / "float.onnx", layers=1)
    quantization.quantize_static(source, path, Calibration(tokens(8)))
    assert contraction_types(path, ids=((1, 8),)) == {("uint8", "int8", "int32")}


def test_layers_that_differ_in_their_scales_are_one_task_and_one_kernel_each(tmp_path):
    g = Graph()
    x, scale, zero = g.input("x", [4, 8], I8), 0.5, I8(1)
    for layer in range(3):
        weights = g.DequantizeLinear(draw(g, I8, 8, 8), scales(g, 8), axis=0)
        y = g.Relu(g.Gemm(g.DequantizeLinear(x, scale, zero), weights, g.random(8), transB=1))
        scale, zero = 0.1 * (layer + 1), I8(layer + 2)
        x = g.QuantizeLinear(y, scale, zero)
    path = g.save(tmp_path / "model.onnx", g.DequantizeLinear(x, scale, zero))
    tasks = OnnxReader().read_model(path, ModelOptions()).tasks
    assert [(t.workload.name[:4], t.weight) for t in tasks] == [
        ("flip", 1),
        ("matm", 3),
        ("cast", 1),
    ]


def test_a_scale_along_the_sum_leaves_the_product_in_floats(tmp_path):
    g = Graph()
    x = g.DequantizeLinear(g.input("x", [4, 8], U8), 0.1, U8(3))
    weights = g.DequantizeLinear(draw(g, I8, 8, 8), scales(g, 8), axis=0)
    path, _ = build(g, [g.MatMul(x, weights)], tmp_path)
    assert contraction_types(path) == {("float32",) * 3}


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamic")
    source = small_models.transformer(folder / "float.onnx", width=64)
    path = folder / "dynamic.onnx"
    quantization.quantize_dynamic(source, path, per_channel=True, use_external_data_format=True)
    return str(path)


@pytest.mark.slow
def test_a_dynamically_quantised_transformer(dynamic, tmp_path):
    result = metasched.build(dynamic, output=tmp_path / "out", inputs={"ids": (1, 24)})
    assert set(result.sources) == {"defaults"} and result.cosine_similarity > 0.999
    assert ("uint8", "int8", "int32") in contraction_types(dynamic, ids=((1, 24),))


@pytest.mark.slow
def test_the_check_sees_a_fault_far_below_one_step(tmp_path):
    g = Graph()
    x, scale, zero = g.DynamicQuantizeLinear(g.input("x", [32, 64]), outputs=3)
    total = g.Cast(g.MatMulInteger(x, draw(g, I8, 64, 64), zero), to=TensorProto.FLOAT)
    y = g.QuantizeLinear(g.Mul(total, g.Mul(scale, scales(g, 64))), 0.25, U8(128))
    program = OnnxReader().read_model(g.save(tmp_path / "m.onnx", y), ModelOptions())
    weights = {
        name: (w.view("f") * 1.002).view("B") if w.size == 256 and 0.01 < w.view("f")[0] < 1 else w
        for name, w in program.model.weights.items()
    }
    drifted = dataclasses.replace(program.model, weights=weights)
    with pytest.raises(metasched.MetaschedError, match="by more than a tie explains"):
        metasched.build(dataclasses.replace(program, model=drifted), output=tmp_path / "out")


def test_the_check_sees_a_quantisation_that_is_misread(dynamic, monkeypatch):
    right = interpreter._FUNCTIONS["quantise"]
    monkeypatch.setitem(
        interpreter._FUNCTIONS, "quantise", lambda x, scale, z: right(x + scale / 10, scale, z)
    )
    with pytest.raises(UsageError, match=r"DynamicQuantizeLinear in node .* differs"):
        OnnxReader().read_model(dynamic, ModelOptions({"ids": ((1, 8),)}))


def test_an_unsupported_type_is_named(cli):
    g = Graph(opset=21)
    x = g.QuantizeLinear(g.input("x", [4]), 0.5, output_dtype=TensorProto.FLOAT8E4M3FN)
    path = g.save("m.onnx", g.DequantizeLinear(x, 0.5))
    outcome = cli("build", path, "-o", "out", "--no-fallback")
    assert outcome.status == 2 and "the type float8_e4m3fn is not supported" in outcome.err
