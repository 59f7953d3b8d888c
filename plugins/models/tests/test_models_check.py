"""The check of a whole model: it refuses what is wrong, and nothing that is right.

Most of these put outputs straight to the referee, so that nothing is compiled.
"""

import dataclasses
import pickle

import numpy as np
import pytest
from onnx import TensorProto

import metasched
import small_models
from metasched import MetaschedError, UsageError, WrongResult
from metasched.backends import ModelOptions, relative_error
from metasched_models import importing
from metasched_models.graph import interpreter
from metasched_models.graph.nodes import MatMul
from metasched_models.graph.tensors import apply
from metasched_models.onnx.file import OnnxFile
from metasched_models.onnx.ops import CONVERTERS
from metasched_models.readers import OnnxReader
from small_models import Graph


def read(g, folder, *outputs, **options):
    path = g.save(folder / "model.onnx", *outputs)
    (variant,) = OnnxReader().read_model(path, ModelOptions(**options)).model.variants
    return variant


def right(variant, inputs):
    """What right kernels would give."""
    graph = variant.referee.graph
    return dict(zip(graph, interpreter.run(list(graph.values()), inputs), strict=True))


def review_specials(variant, kernels):
    """The warnings, if the kernels gave these outputs. They get the right ones, and the inputs."""
    return [
        warning
        for number, inputs in enumerate(variant.specials)
        for warning in variant.referee.review_special(
            number, kernels(right(variant, inputs), inputs)
        )
    ]


def unchanged(outputs, inputs):
    return outputs


def cancelling(g, offset):
    """Sums of about `offset`, of which only the differences are kept."""
    x = g.Add(g.input("x", [8, 256]), 4.0)
    product = g.MatMul(x, offset / 1024 + g.random(256, 64, scale=1 / 64))
    return g.Tanh(g.Sub(product, g.ReduceMean(product, axes=[-1])))


def test_an_ill_conditioned_model_builds_and_shows_its_steps(cli):
    g = Graph()
    outcome = cli("build", g.save("m.onnx", cancelling(g, 16000)), "-o", "out", "--json")
    assert set(outcome.json["sources"]) == {"defaults"} and outcome.json["relative_error"] > 1e-4
    steps = [line.partition(" s] ")[2].split()[0] for line in outcome.err.splitlines()]
    assert {"reading", "compiling", "packing", "checking", "measuring"} <= set(steps)


def test_the_allowance_follows_the_conditioning(tmp_path):
    def review(offset, fault):
        g = Graph()
        variant = read(g, tmp_path, cancelling(g, offset))
        outputs = right(variant, variant.examples[0])
        return variant.referee.review(0, {name: x + fault for name, x in outputs.items()})

    assert review(1000, 5e-4) == []
    assert "a fault of that size would go unseen" in review(16000, 5e-3)[0]
    with pytest.raises(WrongResult, match=r"Rounding explains 0\.0001 at most"):
        review(1, 5e-4)
    with pytest.raises(WrongResult, match="differs from ONNX Runtime's by"):
        review(1000, 2e-2)
    with pytest.raises(MetaschedError, match=r"too far for a check\.\n.*--sample-inputs"):
        review(1e7, 0.5)


@pytest.fixture
def misread_tanh(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Tanh", lambda x: apply("tanh", apply("mul", x, 1.05)))


def test_a_misread_operator_is_refused_by_name_before_any_build(cli, misread_tanh):
    g = Graph()
    outcome = cli("build", g.save("m.onnx", cancelling(g, 1000)), "--no-fallback", "-o", "out")
    assert outcome.status == 2 and "linking" not in outcome.err
    assert "Tanh in node 'Tanh_v" in outcome.err and "differs from ONNX Runtime's" in outcome.err


def test_only_a_misread_operator_falls_back(tmp_path, misread_tanh):
    g = Graph()
    y = g.linear(g.Tanh(g.linear(g.input("x", [64, 128]), 128, 128)), 128, 128)
    path = g.save(tmp_path / "m.onnx", y)
    result = metasched.build(path, output=tmp_path / "out")
    assert [node.op_type for node in result.fallbacks] == ["Tanh"]
    small_models.assert_agrees(metasched.load(result.artifact), path, {"x": g.random(64, 128)})


def rare_event(g):
    return g.Sigmoid(g.Add(g.MatMul(g.input("x", [16, 32]), g.random(32, 8, scale=0.1)), -30.0))


def test_a_coarse_framework_excuses_no_kernel(tmp_path):
    g = Graph()
    name = rare_event(g)
    variant = read(g, tmp_path, name)
    (value,) = right(variant, variant.examples[0]).values()
    assert relative_error(variant.examples[0][name], value) > 0.1
    assert variant.referee.review(0, {name: value}) == review_specials(variant, unchanged) == []
    with pytest.raises(WrongResult):
        variant.referee.review(0, {name: value * 1.01})


def test_a_coarse_framework_hides_no_misreading_before_it(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Add", lambda a, b: apply("add", apply("mul", a, 1.01), b))
    g = Graph()
    with pytest.raises(UsageError, match="Add in node"):
        read(g, tmp_path, rare_event(g))


def test_a_coarse_framework_hides_no_faulty_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "fold_scales", lambda nodes: [apply("mul", *nodes, 1.01)])
    g = Graph()
    variant = read(g, tmp_path, rare_event(g))
    with pytest.raises(MetaschedError, match="misreads"):
        variant.referee.review(0, right(variant, variant.examples[0]))


def test_an_unsorted_top_k_may_come_in_any_order(tmp_path):
    g = Graph()
    variant = read(g, tmp_path, *g.TopK(g.input("x", [4, 300]), [90], sorted=0, outputs=2))
    assert variant.referee.review(0, right(variant, variant.examples[0])) == []


def test_a_framework_that_shows_no_inner_values_may_order_ties_otherwise(tmp_path):
    g = Graph()
    values, order = g.TopK(g.Floor(g.input("x", [40])), [40], outputs=2)
    variant = read(g, tmp_path, values, order)
    referee, example = dataclasses.replace(variant.referee, audit=None), variant.examples[0]
    example[order] = np.argsort(np.floor(example["x"]), kind="stable")[::-1]
    assert referee.review(0, right(variant, example)) == []
    example[values] = example[values][::-1]
    with pytest.raises(MetaschedError, match="misreads"):
        referee.review(0, right(variant, example))


def test_rounding_that_the_model_relies_on_is_no_noise(tmp_path):
    g = Graph()
    name = g.Sub(g.Add(g.input("x", [64]), 1.5 * 2**23), 1.5 * 2**23)
    variant = read(g, tmp_path, name)
    with pytest.raises(WrongResult):
        variant.referee.review(0, {name: variant.examples[0]["x"]})


def test_the_framework_may_drift_in_a_long_sum_and_the_kernels_may_not(tmp_path, monkeypatch):
    x = np.full(1 << 20, 0.7, "f")
    exact, drifted = np.float32([x.sum(dtype="f8")]), np.cumsum(x)[-1:]
    assert relative_error(drifted, exact) > 1e-3

    def review(framework, kernels):
        monkeypatch.setattr(OnnxFile, "run", lambda self, inputs: [framework])
        g = Graph()
        name = g.ReduceSum(g.input("x", [x.size]))
        return read(g, tmp_path, name, samples={"x": x}).referee.review(0, {name: kernels})

    assert "with float64 sums by 0 of its range" in review(drifted, exact)[0]
    with pytest.raises(WrongResult):
        review(exact, drifted)


def test_classes_may_differ_where_rounding_decides_them(tmp_path):
    g = Graph()
    scores = g.MatMul(g.Add(g.input("x", [4096, 64]), 4.0), 4 + g.random(64, 8, scale=1 / 64))
    name = g.ArgMax(scores, axis=1)
    variant = read(g, tmp_path, name)
    classes = variant.examples[0][name].copy()
    classes[:1] ^= 1
    assert "of its elements" in variant.referee.review(0, {name: classes})[0]
    classes[:400] ^= 1
    with pytest.raises(WrongResult):
        variant.referee.review(0, {name: classes})


def test_every_special_value_reaches_even_a_scalar(tmp_path):
    g = Graph()
    outputs = [g.Neg(g.input(dtype, [], dtype)) for dtype in ("float32", "int64", "int8")]
    variant = read(g, tmp_path, *outputs, g.Gather(g.random(9), g.input("i", [40], "int32")))
    floats, *integers, indices = (
        np.array([inputs[argument.name] for inputs in variant.specials])
        for argument in variant.arguments[:4]
    )
    assert np.isnan(floats).any() and {np.inf, -np.inf} <= set(floats)
    assert set(np.signbit(floats[floats == 0])) == {True, False}
    assert ((abs(floats) > 1e29) & np.isfinite(floats)).any() and (abs(floats) < 1e-29).sum() > 3
    for values in integers:
        assert {np.iinfo(values.dtype).min, np.iinfo(values.dtype).max} <= set(values)
    assert (indices.min(), indices.max()) == (-9, 8)
    assert all(np.isfinite(example["float32"]) for example in variant.examples)


@pytest.mark.parametrize(
    ("dtype", "model", "simplified"),
    [
        ("float32", lambda g, x, y: g.Mul(x, 0.0), lambda x, y: np.zeros_like(x)),
        ("float32", lambda g, x, y: g.Sub(x, x), lambda x, y: np.zeros_like(x)),
        ("float32", lambda g, x, y: g.Div(0.0, x), lambda x, y: np.zeros_like(x)),
        ("float32", lambda g, x, y: g.Sub(g.Add(x, y), x), lambda x, y: y),
        ("float16", lambda g, x, y: g.Equal(x, x), lambda x, y: np.ones(x.shape, bool)),
        ("float64", lambda g, x, y: g.Not(g.Less(x, y)), lambda x, y: x >= y),
        ("float32", lambda g, x, y: g.Max(x, y), np.fmax),
        ("int64", lambda g, x, y: g.Less(g.Add(x, 4), x), lambda x, y: np.zeros(x.shape, bool)),
        ("int64", lambda g, x, y: g.Div(g.Mul(x, 4), 4), lambda x, y: x),
        ("float32", lambda g, x, y: g.Tanh(x), lambda x, y: 1 - 2 / (np.exp(2 * x) + 1)),
        # Huge elements beside them excuse nothing.
        ("float32", lambda g, x, y: g.Abs(x), lambda x, y: abs(x) + (abs(x) < 1e-20)),
    ],
)
@np.errstate(all="ignore")
def test_special_values_catch_faulty_arithmetic(tmp_path, dtype, model, simplified):
    g = Graph(dtype)
    name = model(g, g.input("x", [4]), g.input("y", [4]))
    variant = read(g, tmp_path, name)
    assert review_specials(variant, unchanged) == []
    with pytest.raises(WrongResult, match="with extreme input values"):
        review_specials(variant, lambda outputs, inputs: {name: simplified(*inputs.values())})


def test_a_build_runs_the_special_inputs_and_reports_only_the_ordinary(tmp_path):
    g, out = Graph(), tmp_path / "out"
    path = g.save(tmp_path / "model.onnx", g.Less(g.input("x", [64]), np.full(64, 1e20, "f")))
    program = OnnxReader().read_model(path, ModelOptions())
    result = metasched.build(program, output=out)
    assert (result.relative_error, result.warnings) == (0, [])
    weights = {name: (w.view("f") * 1e15).view("B") for name, w in program.model.weights.items()}
    faulty = dataclasses.replace(program, model=dataclasses.replace(program.model, weights=weights))
    with pytest.raises(MetaschedError, match=r"^with extreme input values.*\nA kernel is at fault"):
        metasched.build(faulty, output=out)
    assert pickle.loads(pickle.dumps(program.model)).variants[0].referee is None


@np.errstate(all="ignore")
def test_the_liberties_of_a_kernel_are_not_held_against_it(tmp_path):
    g = Graph()
    x, y, w = g.input("x", [16, 4]), g.input("y", [16, 4]), np.triu(g.random(4, 4))
    image, window = g.input("image", [1, 1, 6, 6]), {"kernel_shape": [2, 2]}
    conv = g.Conv(image, g.random(1, 1, 3, 3))

    def spread_by_winograd(outputs, x, y, image):
        return outputs[conv] + image.sum() - image.sum() + 1e-6 * abs(image).max()

    others = {
        g.Add(g.Mul(x, y), x): lambda _, x, y, image: (x.astype("f8") * y + x).astype("f"),
        g.ReduceSum(x, [1]): lambda _, x, y, image: x[:, ::-1].cumsum(1)[:, -1:],
        g.MatMul(x, w): lambda _, x, y, image: np.where(w != 0, x[..., None] * w, 0).sum(1),
        g.Cast(x, to=TensorProto.INT32): lambda _, x, y, image: (
            np.nan_to_num(x).clip(-2e9, 2e9).astype("i")
        ),
        conv: spread_by_winograd,
    }
    inconsistent = [
        g.MaxPool(image, **window),
        g.ReduceMax(x, axes=[1]),
        g.ArgMin(x),
        g.Clip(x, 0.0),
        g.Relu(x),
        g.ReduceSum(g.input("n", [4, 4], "int64"), [1]),
    ]
    variant = read(g, tmp_path, *others, *inconsistent)

    def kernels(outputs, inputs):
        floats = {name: inputs[name] for name in ("x", "y", "image")}
        return outputs | {name: other(outputs, **floats) for name, other in others.items()}

    assert review_specials(variant, kernels) == []


def attention(g, dtype):
    mask = g.input("mask", [1, 6, 6], dtype)
    bias = mask if dtype == "float32" else g.Where(g.Cast(mask, to=TensorProto.BOOL), 0.0, -np.inf)
    weights = g.Softmax(g.Add(g.MatMul(g.input("q", [1, 6, 8]), g.random(8, 6)), bias))
    x = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), g.input("v", [1, 6, 8]))
    for _ in range(12):  # Deep enough for intervals to lose sight of it.
        x = g.layer_norm(g.Add(g.linear(x, 8, 8), x), 8)
    return x


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_a_mask_with_empty_rows_catches_a_misread_softmax(tmp_path, monkeypatch, dtype):
    g = Graph()
    name = attention(g, dtype)
    assert review_specials(read(g, tmp_path, name), unchanged) == []
    monkeypatch.setitem(CONVERTERS, "IsNaN", lambda x: apply("less", x, x))
    variant = read(g, tmp_path, name)
    with pytest.raises(MetaschedError, match=r"(?s)^with a mask with empty rows.*--sample-inputs"):
        review_specials(variant, unchanged)
    samples = {key: variant.examples[0][key] for key in ("mask", "q", "v")}
    warnings = review_specials(read(g, tmp_path, name, samples=samples), unchanged)
    assert bool(warnings) == (dtype != "int64")  # Given integers are kept.


def test_the_framework_may_drop_the_nan_of_an_empty_row(tmp_path):
    g = Graph()
    weights = g.Softmax(g.Add(g.input("scores", [4, 16]), g.input("mask", [4, 16])))
    name = g.ReduceMax(weights, axes=[0])
    variant = read(g, tmp_path, name)
    special = variant.referee.specials[0]
    assert special.is_masked and np.isnan(right(variant, special.inputs)[name]).all()
    special.outputs[name] = np.zeros_like(special.outputs[name])
    assert review_specials(variant, unchanged) == []


def test_the_framework_may_clip_the_infinities_of_a_mask(tmp_path):
    g = Graph()
    mask = g.input("mask", [1, 1, 8, 8])
    weights = g.Softmax(g.Add(g.input("scores", [1, 1, 8, 8]), mask))
    variant = read(g, tmp_path, weights, g.MaxPool(mask, kernel_shape=[3, 3], pads=[1] * 4))
    assert np.isinf(variant.specials[0]["mask"]).any()
    assert review_specials(variant, unchanged) == []


def test_a_small_fault_in_a_deep_model_is_refused(tmp_path):
    path = small_models.transformer(tmp_path / "bert.onnx", layers=8)
    (variant,) = OnnxReader().read_model(path, ModelOptions({"ids": ((1, 8),)})).model.variants
    ((name, output),) = variant.referee.graph.items()

    def faulty(node, operands):
        value = interpreter.evaluate(node, operands)
        return value * 1.001 if isinstance(node.op, MatMul) else value

    (value,) = interpreter.run([output], variant.examples[0], faulty)
    with pytest.raises(WrongResult, match=r"by 0\.000\d+ of its range"):
        variant.referee.review(0, {name: value})


def test_the_integers_of_sample_inputs_are_kept(tmp_path):
    g = Graph()
    name = g.Mul(g.Cast(g.input("n", [4], "int64"), to=TensorProto.FLOAT), g.input("x", [4]))
    variant = read(g, tmp_path, name, samples={"n": np.arange(4), "x": np.ones(4, "f")})
    assert all((inputs["n"] == np.arange(4)).all() for inputs in variant.specials)
    assert any(np.isnan(inputs["x"]).any() for inputs in variant.specials)


def test_the_framework_is_never_given_a_division_that_traps(tmp_path):
    g = Graph()
    a, b = (g.input(name, [8], "int64") for name in "ab")
    outputs = g.Div(a, b), g.Mod(a, b)
    variant = read(g, tmp_path, *outputs)
    assert any(abs(inputs["b"]).max() > 2**60 for inputs in variant.specials)
    assert all(inputs["b"].all() for inputs in (*variant.examples, *variant.specials))
    for dividend, divisor in ((1, 0), (np.iinfo("int64").min, -1)):
        with pytest.raises(UsageError, match="divides an integer by zero"):
            read(
                g, tmp_path, *outputs, samples={"a": np.full(8, dividend), "b": np.full(8, divisor)}
            )
    negated = read(g, tmp_path, g.Div(a, -1), *outputs)
    assert all(inputs["a"].min() > np.iinfo("int64").min for inputs in negated.specials)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_transformer_passes_with_its_mask_off(tmp_path, dtype):
    path = small_models.transformer(tmp_path / "bert.onnx", dtype)
    (variant,) = OnnxReader().read_model(path, ModelOptions({"ids": ((1, 8),)})).model.variants
    masks = [inputs["mask"].tolist() for inputs in variant.specials]
    assert [[0, 0, 1, 1, 1, 1, 1, 1]] in masks and [[0] * 8] in masks
    assert review_specials(variant, unchanged) == []


def test_only_a_misread_operator_of_a_quantised_model_falls_back(tmp_path, misread_tanh):
    g = Graph()
    scale = np.float32(0.03), np.uint8(128)
    x = g.DequantizeLinear(g.QuantizeLinear(g.input("x", [64, 128]), *scale), *scale)
    path = g.save(tmp_path / "m.onnx", g.linear(g.Tanh(g.linear(x, 128, 128)), 128, 128))
    program = OnnxReader().read_model(path, ModelOptions(fallback=True))
    assert [node.op_type for node in program.fallbacks] == ["Tanh"]


def test_a_narrowed_model_may_have_a_coarse_framework_too(tmp_path):
    g = Graph()
    assert read(g, tmp_path, rare_event(g), precision="bf16").guides
