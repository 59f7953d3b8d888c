"""Weights in a file beside the model."""

import numpy as np
import onnx
import pytest

from metasched import UsageError
from metasched_models.onnx.file import OnnxFile
from small_models import Graph

WEIGHT = np.arange(1024, dtype="float32").reshape(32, 32)


def saved(folder, is_quantised=False):
    folder.mkdir(parents=True)
    g = Graph()
    x = g.input("x", [32, 32])
    if is_quantised:
        x = g.DequantizeLinear(g.QuantizeLinear(x, 1.0), 1.0)
    g.save(folder / "model.onnx", g.MatMul(x, WEIGHT), save_as_external_data=True, location="data")
    return folder / "model.onnx"


@pytest.mark.parametrize("is_quantised", [False, True])
def test_links_as_in_the_hugging_face_cache(tmp_path, is_quantised):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    saved(blobs, is_quantised)
    snapshot.mkdir(parents=True)
    for name, digest in (("model.onnx", "a1"), ("data", "b2")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    source = OnnxFile.read(snapshot / "model.onnx")
    assert any(np.array_equal(weight, WEIGHT) for weight in source.weights.values())
    np.testing.assert_array_equal(source.run({"x": np.eye(32, dtype="float32")})[0], WEIGHT)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_a_model_cannot_read_outside_its_folder(tmp_path, way):
    path = saved(tmp_path / "model")
    outside = path.with_name("data").rename(tmp_path / "data")
    path.with_name("link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    entry = model.graph.initializer[0].external_data[0]
    entry.value = {"parent": "../data", "absolute": str(outside), "link": "link"}[way]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match=r"must be a relative path|outside the model's folder"):
        OnnxFile.read(path)
