"""What the importer takes operators to mean, against ONNX Runtime. Nothing is compiled here."""

import itertools
import tracemalloc

import numpy as np
import onnxruntime
import pytest

from metasched.backends import Argument
from metasched_models.graph.nodes import in_order
from metasched_models.onnx.file import OnnxFile
from metasched_models.onnx.importer import import_graph
from onnx_standard import interpreted
from small_models import Graph

TRANSFORMATIONS = [
    *("asymmetric", "align_corners", "tf_crop_and_resize"),
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
]
MODES = [
    *(
        {"nearest_mode": way}
        for way in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    ),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]


@pytest.fixture
def agree(tmp_path):
    def check(g, outputs, tolerance=2e-5, **inputs):
        for name, x in inputs.items():
            g.input(name, x.shape, x.dtype)
        path = g.save(tmp_path / "model.onnx", *outputs)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        expected = onnxruntime.InferenceSession(path, options).run(None, inputs)
        actual = interpreted(path, inputs)
        for name, mine, theirs in zip(outputs, actual, expected, strict=True):
            np.testing.assert_allclose(mine, theirs, tolerance, tolerance, True, name, strict=True)
        return actual

    return check


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_resize(agree, transformation):
    g = Graph(opset=19)
    roi = np.float32([0, 0, 0.2, -0.1, 1, 1, 0.9, 1]) if "crop" in transformation else ""
    sizes = [("", [1, 1, *size]) for size in ((56, 28), (1, 18), (18, 20))]
    scales = [(np.float32([1, 1, *scale]),) for scale in ((0.7, 0.7), (1.4, 0.35), (2, 2))]
    outputs = [
        g.Resize("x", roi, *amounts, coordinate_transformation_mode=transformation, **mode)
        for amounts, mode in itertools.product(sizes + scales, MODES)
    ]
    agree(g, outputs, x=g.random(1, 1, 40, 20))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_with_antialiasing(agree, mode):
    g = Graph(opset=19)
    scales = (np.float32([1, 1, *scale]) for scale in ((0.1, 0.7), (1.01, 0.5), (1.5, 0.3)))
    outputs = [g.Resize("x", "", scale, mode=mode, antialias=1) for scale in scales]
    agree(g, outputs, x=g.random(1, 2, 40, 20))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_and_upsample_of_old_opsets(agree, mode):
    g = Graph(opset=10)
    x, scales = g.random(1, 2, 14, 10), [1.0, 1.0, 1.4, 2.5]
    agree(g, [g.Resize("x", np.float32([1, 1, 0.6, 1.3]), mode=mode)], x=x)
    g = Graph(opset=9)
    agree(g, [g.Upsample("x", np.float32(scales), mode=mode)], x=x)
    g = Graph(opset=7)
    agree(g, [g.Upsample("x", scales=scales, mode=mode)], x=x)


@pytest.mark.parametrize("opset", [11, 13])
def test_constants_fold_with_the_meaning_of_their_opset(agree, opset):
    g = Graph(opset=opset)
    x, as_torch = g.random(2, 3, 14), {"coordinate_transformation_mode": "asymmetric"}
    nothing = np.float32([])
    outputs = [
        *(f(x, **a) for f in (g.Softmax, g.LogSoftmax, g.Hardmax) for a in ({}, {"axis": 1})),
        g.Resize(x, nothing, nothing, [2, 3, 18], nearest_mode="floor", **as_torch),
    ]
    agree(g, outputs)


@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("filler", [None, "-inf", "least"])
def test_attention_rows_that_are_wholly_masked(agree, opset, dtype, filler):
    g = Graph(dtype, opset)
    mask = np.ones((2, 1, 4, 4), bool)
    mask[0, ..., :2] = mask[1, :, 1] = False
    if filler:
        mask = np.where(mask, 0, -np.inf if filler == "-inf" else np.finfo(dtype).min).astype(dtype)
    outputs = [g.Attention(*"qkv", "mask", is_causal=causal) for causal in (0, 1)]
    for mode in (2, 3):
        outputs += g.Attention(*"qkv", "mask", is_causal=1, qk_matmul_output_mode=mode, outputs=4)[
            3:
        ]
    inputs = {name: g.random(2, heads, 4, 8) for name, heads in zip("qkv", (4, 2, 2), strict=True)}
    first, *_ = agree(g, outputs, 1e-2 if dtype == "float16" else 2e-5, mask=mask, **inputs)
    assert filler == "least" or not first[1, :, 1].any()


@pytest.mark.parametrize("order", [0, 1])
def test_the_indices_of_max_pool_are_the_first_of_equals(agree, order):
    g = Graph()
    sliding = {"strides": [2, 1], "pads": [1, 0, 1, 1], "dilations": [1, 2], "ceil_mode": 1}
    outputs = g.MaxPool("x", kernel_shape=[3, 2], storage_order=order, outputs=2, **sliding)
    agree(g, outputs, x=g.rng.integers(3, size=(2, 3, 6, 7)).astype("float32"))


def test_what_no_output_needs_is_not_read(agree):
    g = Graph()
    peaks, _ = g.MaxPool("x", kernel_shape=[2], outputs=2)
    g.NonZero("x")
    agree(g, [peaks], x=g.random(1, 2, 5))


@pytest.mark.parametrize("operator", ["CumSum", "CumProd"])
def test_a_special_value_reaches_only_the_scans_that_include_it(agree, operator):
    g = Graph(opset=26)
    x = 1 + g.random(5, 300, scale=0.05)
    x[1:, 40], x[1:, 270] = [0, np.inf, np.nan, -1], [np.inf, -np.inf, 0, 0]
    ways = itertools.product((0, 1), repeat=3)
    outputs = [getattr(g, operator)("x", axis, exclusive=e, reverse=r) for axis, e, r in ways]
    agree(g, outputs, x=x)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_with_repeated_and_negative_indices(agree, reduction):
    g = Graph(opset=18)
    at, rows = g.rng.integers(-4, 4, (2, 6)), np.array([[1], [-2], [0]])
    outputs = [
        *(g.ScatterElements("x", i, "u", axis=1, reduction=reduction) for i in (at, "at")),
        *(g.ScatterND("x", i, g.random(3, 4), reduction=reduction) for i in (rows, "rows")),
    ]
    agree(g, outputs, x=g.random(3, 4), u=g.random(2, 6), at=at, rows=rows)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_far_outside_and_at_ties(agree, mode):
    g = Graph(opset=20)
    outputs = [
        g.GridSample("x", "grid", mode=mode, padding_mode=padding, align_corners=is_aligned)
        for padding, is_aligned in itertools.product(("zeros", "border", "reflection"), (0, 1))
    ]
    agree(g, outputs, 1e-4, x=g.random(2, 3, 4, 5), grid=np.round(g.random(2, 6, 6, 2) * 12) / 8)


def imported(g, output, folder, **shapes):
    arguments = [Argument(g.input(name, s, dtype), dtype, s) for name, (s, dtype) in shapes.items()]
    source = OnnxFile.read(folder / g.save(folder / "model.onnx", output))
    return import_graph(source, arguments)[0][output]


LINEAR = {
    "nearest": lambda g: g.Resize("x", "", np.float32([1, 1, 2])),
    "linear": lambda g: g.Resize("x", "", np.float32([1, 1, 2]), mode="linear"),
    "antialias": lambda g: g.Resize("x", "", np.float32([1, 1, 0.01]), mode="cubic", antialias=1),
    "sum": lambda g: g.CumSum("x", 2),
    "product": lambda g: g.CumProd("x", 2, reverse=1),
    "scatter": lambda g: g.ScatterElements("x", [[g.rng.permutation(1 << 16)]], "x", axis=2),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_long_signal_takes_linear_memory_and_time(name, tmp_path):
    g, length = Graph(opset=26), 1 << 16
    tracemalloc.start()
    try:
        output = imported(g, LINEAR[name](g), tmp_path, x=((1, 1, length), "float32"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1000 * length
    assert max(x.size for x in in_order([output])) <= 16 * length


def test_a_large_scatter_takes_linear_time(agree):
    g, count = Graph(opset=18), 1 << 18
    at = g.rng.integers(-count, count, count)
    agree(g, [g.ScatterElements("x", "at", "x", reduction="add")], x=g.random(count), at=at)
