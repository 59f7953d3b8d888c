"""A model's arithmetic against ONNX Runtime, on special values, and in long sums."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import metasched
from small_models import Graph

FLOATS = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2.5, 3, 2**-60, 2**100, 2**24])
INTEGERS = np.int32([-(2**31), -(2**31) + 1, -7, -1, 0, 1, 4, 2**16, 2**30, 2**31 - 1])


def grid(values, names):
    """Every pair of `values`."""
    sides = np.meshgrid(values, values)
    return {name: np.resize(side, FLOATS.size**2) for name, side in zip(names, sides, strict=True)}


def as_written(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def compiled(path, inputs, **options):
    result = metasched.build(path, output=f"{path}.out", **options)
    assert set(result.sources) == {"defaults"}, result.warnings
    return metasched.load(result.artifact)(**inputs)


def declared(g, inputs):
    return [g.input(name, x.shape, x.dtype) for name, x in inputs.items()]


def random_graph(g, floats, integers, size):
    """Of operators whose results are exact on these values, so that any difference is a fault."""
    pools = {"f": list(floats), "i": list(integers), "b": [g.Less(*floats)]}
    numbers = {"f": np.float32([0, 1, -1, 4, np.inf]), "i": np.int32([0, 1, -1, 4, 2**30])}
    operators = [
        *((name, "ff", "f") for name in ("Add", "Sub", "Sub", "Max", "Min")),
        *((name, "f", "f") for name in ("Neg", "Abs", "Relu", "Floor", "Round", "Sign")),
        *((name, "ii", "i") for name in ("Add", "Sub", "Mul", "Max", "Min")),
        *((name, "i", "i") for name in ("Neg", "Abs")),
        *((name, 2 * kind, "b") for name in ("Less", "GreaterOrEqual", "Equal") for kind in "fi"),
        *((name, "bb", "b") for name in ("And", "Or", "Xor")),
        *(("Where", f"b{kind}{kind}", kind) for kind in "fi"),
        ("Not", "b", "b"),
        ("IsNaN", "f", "b"),
        ("Scale", "f", "f"),
        *(("Cast", *kinds) for kinds in ("fb", "ib", "bf", "bi", "if")),
    ]
    types = {"f": TensorProto.FLOAT, "i": TensorProto.INT32, "b": TensorProto.BOOL}

    def operand(kind, may_be_fixed):
        if may_be_fixed and kind in numbers and g.rng.random() < 0.25:
            return np.array(g.rng.choice(numbers[kind]))
        return pools[kind][-min(g.rng.geometric(0.5), len(pools[kind]))]

    for n in g.rng.integers(len(operators), size=size):
        name, takes, gives = operators[n]
        operands = [operand(kind, position > 0) for position, kind in enumerate(takes)]
        if name == "Scale":  # By other numbers, a fused multiply-add could round differently.
            name, operands = "Mul", [*operands, float(g.rng.choice([0, 1, -1, np.inf]))]
        attributes = {"to": types[gives]} if name == "Cast" else {}
        pools[gives].append(getattr(g, name)(*operands, **attributes))
    return [pool[-1] for pool in pools.values() if pool[-1] not in (*floats, *integers)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_on_special_values(tmp_path, seed):
    g, inputs = Graph(), grid(FLOATS, "xy") | grid(INTEGERS, "mn")
    g.rng = np.random.default_rng(seed)
    x, y, m, n = declared(g, inputs)
    outputs = [output for _ in range(6) for output in random_graph(g, (x, y), (m, n), 10)]
    path = g.save(tmp_path / "model.onnx", *dict.fromkeys(outputs))
    for actual, expected in zip(compiled(path, inputs), as_written(path, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.slow
@pytest.mark.nvcc
def test_random_graphs_on_an_emulated_gpu(tmp_path):
    """The build compares the emulator's results for these inputs with ONNX Runtime's."""
    g, inputs = Graph(), grid(FLOATS, "xy") | grid(INTEGERS, "mn")
    x, y, m, n = declared(g, inputs)
    outputs = [output for _ in range(4) for output in random_graph(g, (x, y), (m, n), 10)]
    known = g.Max(x, y), g.Sub(x, x), g.Not(g.Less(x, y)), g.Less(g.Add(m, np.int32(4)), m)
    path = g.save(tmp_path / "model.onnx", *dict.fromkeys([*outputs, *known]))
    result = metasched.build(path, output=tmp_path / "o", target="cuda:sm_90", sample_inputs=inputs)
    assert (set(result.sources), result.relative_error) == ({"defaults"}, 0), result.warnings


@pytest.mark.slow
def test_functions_on_special_values(tmp_path):
    g, inputs = Graph(), grid(FLOATS, "xy")
    x, y = declared(g, inputs)
    names = "Sinh Cosh Tanh Atanh Sign Elu Selu Celu Softplus HardSigmoid LeakyRelu Sqrt Reciprocal"
    outputs = [
        *(getattr(g, name)(x) for name in names.split()),
        g.Div(0.0, x),
        g.Pow(x, 0.5),
        g.PRelu(x, y),
        g.Mod(x, y, fmod=1),
        g.Clip(x, -1.0, 2.0),
        g.ReduceLogSumExp(g.Concat(g.Unsqueeze(x, [1]), g.Unsqueeze(y, [1]), axis=1), axes=[1]),
    ]
    path = g.save(tmp_path / "model.onnx", *outputs)
    for actual, expected in zip(compiled(path, inputs), as_written(path, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-12)


def test_what_onnx_runtime_leaves_open_is_as_in_numpy(tmp_path):
    g, inputs = Graph(), grid(FLOATS, "xy") | grid(INTEGERS, "mn")
    x, y, m, _ = declared(g, inputs)
    rows = g.Reshape(g.Add(x, y), [FLOATS.size, -1])
    outputs = [
        g.Elu(x),
        g.ReduceMax(rows, axes=[1], keepdims=0),
        g.ArgMin(rows, axis=1, keepdims=0),
        g.Cast(x, to=TensorProto.INT32),
        g.Cast(x, to=TensorProto.UINT8),
        g.ReduceMean(m, keepdims=0),
    ]
    elu, *actual = compiled(g.save(tmp_path / "model.onnx", *outputs), inputs)
    x, y, m, _ = inputs.values()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(elu, np.where(x < 0, np.expm1(x), x), rtol=2e-6)
        rows = (x + y).reshape(FLOATS.size, -1)
        whole = np.where(np.abs(x) < 2**31, x, -(2**31)).astype("int32")
    expected = [rows.max(1), rows.argmin(1), whole, whole.astype("uint8"), int(m.mean())]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_integer_division_by_zero_gives_zero(tmp_path):
    g, inputs = Graph(), grid(INTEGERS, "mn")
    m, n = declared(g, inputs)
    path = g.save(tmp_path / "model.onnx", g.Div(m, n), g.Mod(m, n))
    quotient, modulo = compiled(path, inputs)
    m, n = (side.astype("int64") for side in inputs.values())
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(quotient, ((m - np.fmod(m, n)) // n).astype("int32"))
        np.testing.assert_array_equal(modulo, m % n)


def test_a_rounding_after_a_layer_or_a_mean_is_kept(tmp_path):
    g, inputs = Graph(), {"x": np.full((2, 49), 1, "float32")}
    (x,) = declared(g, inputs)
    rounder = 1.5 * 2**23
    outputs = [
        g.Sub(g.Add(g.MatMul(x, g.random(49, 8)), rounder), rounder),
        g.Floor(g.ReduceMean(x, axes=[1])),
    ]
    path = g.save(tmp_path / "model.onnx", *outputs)
    for actual, expected in zip(compiled(path, inputs), as_written(path, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_batch_norm_with_statistics_for_each_element(tmp_path):
    g = Graph(opset=7)
    inputs = {"x": g.random(2, 3, 4, 5)}
    statistics = [*g.random(3, 3, 4, 5), 1 + g.random(3, 4, 5) ** 2]
    y = g.BatchNormalization(*declared(g, inputs), *statistics, spatial=0)
    path = g.save(tmp_path / "model.onnx", y)
    np.testing.assert_allclose(compiled(path, inputs), *as_written(path, inputs), atol=1e-5)


@pytest.mark.slow
def test_long_sums_are_as_accurate_as_onnx_runtimes(tmp_path):
    g = Graph()
    shapes = {"image": (1, 2, 509, 512), "row": (2, 100_003), "column": (100_003, 3)}
    inputs = {name: np.full(shape, 0.7, "float32") for name, shape in shapes.items()}
    image, row, column = declared(g, inputs)
    exact = {
        g.GlobalAveragePool(g.Conv(image, np.ones((8, 2, 1, 1), "float32"))): 2 * 0.7,
        g.AveragePool(image, kernel_shape=[250, 256], strides=[250, 256]): 0.7,
        g.ReduceSum(row, [1]): 100_003 * 0.7,
        g.ReduceMean(column, axes=[0]): 0.7,
        g.MatMul(row, column): 100_003 * 0.7**2,
    }
    path = g.save(tmp_path / "model.onnx", *exact)
    results = zip(exact.values(), compiled(path, inputs), as_written(path, inputs), strict=True)
    for value, ours, theirs in results:
        error, allowed = (np.abs(x.astype("f8") / value - 1).max() for x in (ours, theirs))
        assert error <= max(allowed, 5e-7)
