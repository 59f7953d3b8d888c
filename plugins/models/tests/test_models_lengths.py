"""Lengths and windows: what they mean, and that the check's inputs exercise them."""

import numpy as np
import pytest

from metasched import UsageError
from metasched.backends import ModelOptions
from metasched_models.readers import OnnxReader
from open_graphs import assert_right
from small_models import Graph

HEADS = {"num_heads": 2, "kv_num_heads": 2, "domain": "com.microsoft", "outputs": 3}


def windowed(path, window, **others):
    g = Graph()
    x, past = g.input("x", ["batch", "new", 16]), g.input("past", ["batch", 2, "old", 8])
    lengths = g.input("last", ["batch"], "int32"), g.input("total", [], "int32")
    outputs = g.GroupQueryAttention(
        x, x, x, past, past, *lengths, local_window_size=window, **HEADS, **others
    )
    return g.save(path, *outputs)


def call(new, old, last):
    g = Graph()
    tensors = {"x": g.random(len(last), new, 16), "past": g.random(len(last), 2, old, 8)}
    return tensors | {"last": np.int32(last), "total": np.array(new + old, "int32")}


def variants(path, **options):
    return OnnxReader().read_model(path, ModelOptions(**options)).model.variants


@pytest.mark.parametrize("softcap", [0.0, 30.0])
@pytest.mark.parametrize("window", [0, 2])
def test_windows_and_rows_of_padding_are_the_installed_onnx_runtimes(tmp_path, window, softcap):
    path = windowed(tmp_path / "m.onnx", window, softcap=softcap)
    assert_right(path, call(6, 0, [2, 5]), call(1, 7, [7, 4]), call(3, 4, [6]))


@pytest.mark.parametrize("samples", [None, call(1, 9, [9])])
def test_the_check_has_valid_lengths_and_reaches_beyond_a_window(tmp_path, samples):
    ranges = {"batch": (1, 1), "new": (1, 4), "old": (0, 16)}
    found = variants(windowed(tmp_path / "m.onnx", 300), ranges=ranges, samples=samples)
    examples = [x for variant in found for x in (*variant.examples, *variant.specials)]
    assert all(x["total"] == x["x"].shape[1] + x["past"].shape[2] for x in examples)
    assert all((x["last"] < x["total"]).all() for x in examples)
    assert any((x["last"] > 300).any() for x in examples)
    assert samples or any((x["last"] < x["total"] - 1).any() for x in examples)


def test_the_check_varies_a_recurrent_layers_lengths(tmp_path):
    g = Graph()
    weights = g.random(1, 4, 3), g.random(1, 4, 4)
    y = g.RNN(g.input("x", [9, 5, 3]), *weights, "", g.input("n", [5], "int32"), hidden_size=4)
    ((whole, padded),) = (variant.examples for variant in variants(g.save(tmp_path / "m.onnx", y)))
    assert set(whole["n"]) == {9} and len(set(padded["n"])) > 2


@pytest.mark.parametrize("name", ["?", "-1", "None"])
def test_dimensions_that_an_exporter_calls_unknown_are_not_equal(tmp_path, name):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", g.Relu(g.input("x", [name, name])))
    assert assert_right(path, {"x": g.random(2, 5)}).names == ["x_0", "x_1"]


def test_a_range_may_be_for_a_dimension_that_is_named_like_an_input(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", g.Relu(g.input("x", ["x", 3])))
    assert variants(path, ranges={"x": (200, 200)})[0].arguments[0].shape == (200, 3)


def test_a_tensor_beyond_32_bit_indices_is_refused_before_it_is_filled(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", g.Relu(g.input("x", [1 << 16, 1 << 15])))
    with pytest.raises(UsageError, match=r"limit is 2\^31"):
        variants(path)
