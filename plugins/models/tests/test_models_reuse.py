"""What models share: compiled kernels on disk, and packed weights in memory."""

import gc
import logging

import numpy as np
import psutil
import pytest

import metasched
from small_models import Graph, assert_agrees

pytestmark = pytest.mark.slow


def layers(path, *weights):
    g = Graph()
    y = g.input("x", [4, len(weights[0])])
    for each in weights:
        y = g.Tanh(g.MatMul(y, each))
    return g.save(path, y)


def drawn(seed, size):
    return np.random.default_rng(seed).normal(0, 0.05, (size, size)).astype("f")


def test_a_sibling_model_compiles_nothing_and_a_damaged_kernel_is_compiled_again(tmp_path, caplog):
    cache, feed = tmp_path / "kernels", {"x": drawn(0, 64)[:4]}
    caplog.set_level(logging.INFO, "metasched")

    def compiles(seed):
        caplog.clear()
        path = layers(tmp_path / "m.onnx", drawn(seed, 64)[:, :48], drawn(seed, 48))
        metasched.build(path, output=tmp_path / "out", kernel_cache=cache)
        assert_agrees(metasched.load(tmp_path / "out"), path, feed)
        return "compiling 2 kernels" in caplog.text

    assert [compiles(1), compiles(2)] == [True, False]
    for code in cache.glob("*/*/*.o"):
        code.write_bytes(code.read_bytes()[:-1])
    assert [compiles(3), compiles(4)] == [True, False]


def test_a_weight_that_two_models_have_is_in_memory_once_and_outlives_either(tmp_path):
    shared, feed = drawn(0, 2048), {"x": drawn(1, 2048)[:4]}
    paths = [layers(tmp_path / f"{n}.onnx", shared, drawn(n, 2048)[:, :16]) for n in (2, 3)]
    folders = [metasched.build(path, output=f"{path}.out").artifact for path in paths]
    first, second = map(metasched.load, folders)
    first(**feed), second(**feed)
    maps = [x for x in psutil.Process().memory_maps() if x.path.startswith(str(tmp_path))]
    assert 1 <= sum(x.rss for x in maps) / shared.nbytes < 1.5
    del first
    gc.collect()
    assert_agrees(second, paths[1], feed)
