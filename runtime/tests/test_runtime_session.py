"""`InferenceSession` on artifacts."""

import shutil

import numpy as np
import pytest

import metasched
import metasched_runtime
from metasched_runtime import UsageError

onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))

EITHER = pytest.mark.parametrize("package", [metasched_runtime, metasched])


@pytest.fixture
def example(artifacts):
    arrays = np.load(artifacts / "model.npz")
    return {"x": arrays["x"]}, arrays["y"]


@pytest.mark.parametrize("package", ["metasched_runtime", "metasched"])
def test_it_needs_no_compiler_and_imports_no_framework(in_fresh_process, tmp_path, package):
    (tmp_path / "torch.py").touch()
    script = f"""
import {package}
providers = [("CPUExecutionProvider", dict())]
session, example = {package}.InferenceSession("model", providers=providers), np.load("model.npz")
assert np.array_equal(session.run(None, dict(x=example["x"]))[0], example["y"])
result = list(sys.modules)
import torch
"""
    nowhere = dict.fromkeys(("PATH", "HOME", "TMPDIR", "METASCHED_CACHE"), "/proc/nowhere")
    modules = in_fresh_process(script, PYTHONPATH=str(tmp_path), **nowhere)
    assert not {"tvm", "torch", "onnx", "onnxruntime", "xgboost"}.intersection(modules)
    assert ("metasched" in modules) == (package == "metasched")


@EITHER
def test_it_describes_its_model_as_onnx_runtime_does(package, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17], producer_name: "me", metadata_props: ["k": "v"]>
        pair (float[n, 4] x, int64[4] i) => (double[n, 4] y, int64[4] j) {
            y = Cast<to = 11>(x)
            j = Neg(i)
        }""")
    metasched.build(model, output=tmp_path)
    ours = package.InferenceSession(tmp_path, providers=["CPUExecutionProvider"])
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    for getter in ("get_inputs", "get_outputs"):
        own, other = (
            [(x.name, x.shape, x.type) for x in getattr(s, getter)()] for s in (ours, theirs)
        )
        assert own == other
    metadata = vars(ours.get_modelmeta())
    assert metadata == {key: getattr(theirs.get_modelmeta(), key) for key in metadata}
    feed = {"i": np.arange(4), "x": np.ones((3, 4), "f")}
    np.testing.assert_equal(ours.run(["j", "y"], feed), theirs.run(["j", "y"], feed))
    with pytest.raises(UsageError, match="no output 'z'"):
        ours.run(["z"], feed)
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("n", 5)
    fixed = package.InferenceSession(tmp_path, options)
    assert fixed.get_inputs()[0].shape == [5, 4]
    with pytest.raises(UsageError, match="is fixed at 5"):
        fixed.run(None, feed)


@EITHER
def test_it_honours_options_or_refuses_them(package, artifacts, example):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = package.InferenceSession(artifacts / "model", options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", example[0]["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_equal(binding.copy_outputs_to_cpu()[0], example[1])
    weight = onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((128, 128), "f"))
    options.add_initializer("w", weight)
    with pytest.raises(UsageError, match="replaces the initializer 'w'"):
        package.InferenceSession(artifacts / "model", options)


@EITHER
def test_a_patch_finds_artifacts_by_their_models_content(package, artifacts, example, tmp_path):
    path = shutil.copy(artifacts / "model.onnx", tmp_path / "moved.onnx")
    with package.patch_onnxruntime(artifacts=artifacts.glob("m*l")):
        for model in (path, path.read_bytes()):
            session = onnxruntime.InferenceSession(model)
            np.testing.assert_equal(session.run(None, example[0])[0], example[1])
            assert session._artifact.folder.name == "model"


def test_another_model_is_not_taken_for_it(artifacts):
    model = onnx.load(artifacts / "model.onnx")
    model.graph.initializer[0].raw_data = bytes(4 * 128 * 128)
    with pytest.raises(UsageError, match="none in `artifacts` has it"):
        metasched_runtime.InferenceSession(model, artifacts=artifacts / "model")


def test_the_tuner_explains_it(artifacts, example):
    session = metasched.InferenceSession(artifacts / "model")
    session.run(None, example[0])
    report = metasched.explain(session)
    assert report.compiled_calls == 1 and report.graphs[0].tasks
