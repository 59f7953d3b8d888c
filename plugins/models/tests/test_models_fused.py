"""ONNX Runtime's own operators, as NumPy runs our reading of them."""

import numpy as np
import pytest

from open_graphs import assert_right, opened, run, session
from small_models import Graph

MS = {"domain": "com.microsoft"}
HEADS = {"num_heads": 2, **MS}
WIDTH = 8


def attention(g, mask="", *rest, **attributes):
    weights = g.random(WIDTH, 3 * WIDTH, scale=0.4), g.random(3 * WIDTH)
    return g.Attention("x", *weights, mask, *rest, **HEADS, **attributes)


def embedding(g):
    tables = (g.random(rows, WIDTH) for rows in (2, 16, 2))
    operands = "mask", "mask", *tables, g.random(WIDTH), g.random(WIDTH), "mask"
    return g.EmbedLayerNormalization(*operands, outputs=3, **MS)


def with_a_cache(g):
    past = g.Transpose(g.Reshape("x", [0, 0, 2, 4]), perm=[0, 2, 1, 3])
    return g.MultiHeadAttention("x", "x", "x", "", "", "", past, past, outputs=3, **HEADS)


FORMS = {
    "attention": attention,
    "masked": lambda g: attention(g, "mask", mask_filter_value=-3.0, scale=0.2),
    "lengths": lambda g: attention(g, "lengths"),
    "causal": lambda g: attention(g, "mask", unidirectional=1),
    "multi-head": lambda g: g.MultiHeadAttention("x", "x", "x", g.random(24), "mask", **HEADS),
    "multi-head causal": lambda g: g.MultiHeadAttention("x", "x", "x", unidirectional=1, **HEADS),
    "cache": with_a_cache,
    "embedding": embedding,
    "skip": lambda g: g.SkipLayerNormalization("x", "x", *g.random(3, WIDTH), outputs=4, **MS)[::3],
    "rms": lambda g: g.SimplifiedLayerNormalization("x", g.random(WIDTH)),
    "skip rms": lambda g: g.SkipSimplifiedLayerNormalization("x", "x", g.random(WIDTH), **MS),
    "gelus": lambda g: [
        g.Gelu("x", **MS),
        g.QuickGelu("x", **MS),
        g.BiasGelu("x", g.random(WIDTH), **MS),
        g.FastGelu("x", g.random(WIDTH), **MS),
    ],
    "matmul": lambda g: g.FusedMatMul("x", "x", transB=1, alpha=0.5, **MS),
    "gemm": lambda g: g.FusedGemm(g.Flatten("x", axis=2), g.random(8, 3), activation="Relu", **MS),
    "conv": lambda g: g.FusedConv(
        g.Transpose("x", perm=[0, 2, 1]),
        g.random(4, WIDTH, 1),
        activation="Clip",
        activation_params=[0.0, 1.0],
        **MS,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_is_right_at_any_size(form, tmp_path):
    g = Graph()
    g.input("x", ["batch", "length", WIDTH])
    g.input("mask", ["batch", "length"], "int32")
    g.input("lengths", ["batch"], "int32")
    outputs = FORMS[form](g)

    def feed(length, *real):
        mask = np.int32(np.arange(length) < np.c_[list(real)])
        return {"x": g.random(len(real), length, WIDTH), "mask": mask, "lengths": np.int32(real)}

    path = g.save(tmp_path / "m.onnx", *([outputs] if isinstance(outputs, str) else outputs))
    assert_right(path, feed(1, 1), feed(5, 5, 2, 3))


def quantised(g, name, scale):
    return name, np.float32(scale), np.uint8(g.rng.integers(100, 150))


QUANTISED = {
    "QLinearAdd": lambda g: [*quantised(g, "a", 0.1), *quantised(g, "b", 0.07), 0.3, np.uint8(9)],
    "QLinearMul": lambda g: [*quantised(g, "a", 0.1), *quantised(g, "b", 0.07), 0.9, np.uint8(99)],
    "QLinearSigmoid": lambda g: [*quantised(g, "a", 0.03), 0.004, np.uint8(0)],
    "QLinearLeakyRelu": lambda g: [*quantised(g, "a", 0.03), 0.02, np.uint8(30)],
    "QLinearGlobalAveragePool": lambda g: [*quantised(g, "a", 0.03), 0.02, np.uint8(128)],
}


@pytest.mark.parametrize("operator", QUANTISED)
def test_a_quantised_one_differs_only_at_ties(operator, tmp_path):
    g = Graph()
    feed = {
        g.input(x, [2, 8, 5, 5], "uint8"): g.rng.integers(256, size=(2, 8, 5, 5), dtype="uint8")
        for x in "ab"
    }
    path = g.save(tmp_path / "m.onnx", getattr(g, operator)(*QUANTISED[operator](g), **MS))
    ((mine,), (theirs,)) = run(opened(path), feed), session(path).run(None, feed)
    assert np.abs(mine.astype(int) - theirs).max() <= 1 and (mine == theirs).mean() > 0.97


def weights(g):
    return g.rng.integers(-60, 60, (8, 6), dtype="int8")  # Larger ones saturate in ONNX Runtime.


def gemm(g, *result):
    scales, bias = np.linspace(0.01, 0.02, 6, dtype="f"), np.arange(6, dtype="int32") * 50
    right = weights(g), scales, np.zeros(6, "int8")
    return g.QGemm(*quantised(g, "a", 0.1), *right, bias, *result, alpha=0.5, **MS)


MATRICES = {
    "QGemm to floats": gemm,
    "QGemm": lambda g: gemm(g, 0.3, np.uint8(120)),
    "QLinearConcat": lambda g: g.QLinearConcat(
        0.09, np.uint8(110), *quantised(g, "a", 0.1), *quantised(g, "a", 0.07), axis=1, **MS
    ),
    "MatMulIntegerToFloat": lambda g: g.MatMulIntegerToFloat(
        "a", weights(g), 0.1, 0.02, np.uint8(120), np.int8(3), g.random(6), **MS
    ),
}


@pytest.mark.parametrize("form", MATRICES)
def test_one_of_quantised_matrices(form, tmp_path):
    g = Graph()
    feed = {g.input("a", [40, 8], "uint8"): g.rng.integers(256, size=(40, 8), dtype="uint8")}
    path = g.save(tmp_path / "m.onnx", MATRICES[form](g))
    ((mine,), (theirs,)) = run(opened(path), feed), session(path).run(None, feed)
    assert mine.dtype == theirs.dtype
    np.testing.assert_allclose(mine.astype("f"), theirs, atol=1 if mine.dtype == "uint8" else 1e-4)
    assert np.isclose(mine, theirs, atol=1e-4).mean() > 0.97


@pytest.mark.parametrize("has_past", [False, True])
def test_a_causal_mask_starts_after_the_past_however_many_keys_follow(tmp_path, has_past):
    g = Graph()
    q, k = g.input("q", [1, "queries", WIDTH]), g.input("k", [1, "keys", WIDTH])
    past = [g.input("past", [1, 2, 3, 4])] * 2 if has_past else []
    y, *_ = g.MultiHeadAttention(q, k, k, "", "", "", *past, unidirectional=1, outputs=3, **HEADS)
    calls = [
        {"q": g.random(1, queries, WIDTH), "k": g.random(1, keys, WIDTH)}
        | dict.fromkeys(past, g.random(1, 2, 3, 4))
        for queries, keys in ((3, 5), (5, 3), (1, 4), (4, 4))
    ]
    assert_right(g.save(tmp_path / "m.onnx", y), *calls)
