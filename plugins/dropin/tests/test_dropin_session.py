"""`InferenceSession`, beside ONNX Runtime's."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import metasched
import simulated
from metasched import InferenceSession, UsageError
from metasched_dropin import builds
from metasched_runtime.frameworks import onnx_runtime
from small_models import Graph

DIMS = {"batch": (2, 8)}


def two_outputs(path, seed=0, **options):
    g = Graph()
    g.rng = np.random.default_rng(seed)
    hidden = g.linear(g.input("x", ["batch", 16]), 16, 32)
    return g.save(path, hidden, g.Add(g.Relu(hidden), g.input("y", ["batch", 32])), **options)


def feed(batch):
    g = Graph()
    return {"x": g.random(batch, 16), "y": g.random(batch, 32)}


def assert_same(ours, theirs, *args):
    for mine, expected in zip(ours.run(*args), theirs.run(*args), strict=True):
        np.testing.assert_allclose(mine, expected, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    path = two_outputs(folder / "model.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("METASCHED_CACHE", str(folder))
        ours = InferenceSession(path, None, ["CPUExecutionProvider"], dims=DIMS, db=folder / "db")
    return ours, onnxruntime.InferenceSession(path), folder


@pytest.fixture
def made(monkeypatch):
    """What each build since has given."""
    notes, original = [], builds._built
    monkeypatch.setattr(
        builds, "_built", lambda *a, **k: notes.append(original(*a, **k)) or notes[-1]
    )
    return notes


def test_it_describes_and_runs_the_model_as_onnx_runtime_does(shared):
    ours, theirs, _ = shared
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        mine, expected = (
            [(x.name, x.shape, x.type) for x in getattr(s, method)()] for s in shared[:2]
        )
        assert mine == expected
    assert ours.get_modelmeta().graph_name == theirs.get_modelmeta().graph_name == "test"
    assert (ours.get_providers(), ours.fallbacks) == (["CPUExecutionProvider"], [])
    last = theirs.get_outputs()[1].name
    for names in (None, [], [last], [last, last]):
        assert_same(ours, theirs, names, feed(3))
    assert_same(ours, theirs, None, {k: np.asfortranarray(x) for k, x in feed(5).items()})


def test_many_threads_may_run_it(shared):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: assert_same(*shared[:2], None, feed(n % 23)), range(200)))
    assert metasched.explain(shared[0]).compiled_calls >= 200


def test_a_call_that_only_onnx_runtime_takes_is_still_answered(shared):
    with pytest.warns(UserWarning, match="disagree on batch"):
        assert_same(*shared[:2], None, feed(4) | {"y": feed(1)["y"]})


@pytest.mark.parametrize(
    "args",
    [(None, {"x": feed(2)["x"]}), (["z"], feed(2)), (None, feed(2) | {"x": np.ones((2, 16))})],
)
def test_a_bad_call_raises_what_either_library_would(shared, args):
    with pytest.raises(Exception, match=r".") as theirs:
        shared[1].run(*args)
    with pytest.raises(theirs.type) as ours:
        shared[0].run(*args)
    for error in (ours.value, pickle.loads(pickle.dumps(ours.value))):
        assert isinstance(error, UsageError) and isinstance(error, theirs.type)
        assert str(error) == str(ours.value)


def test_a_second_start_needs_no_compiler(shared):
    folder = shared[2]
    code = f"""
import sys, metasched
session = metasched.InferenceSession("model.onnx", dims={DIMS}, db="db")
assert session.get_inputs()[0].shape == ["batch", 16]
(graph,) = metasched.explain(session).graphs
assert graph.is_cached and graph.tasks and not graph.fallbacks
assert not {{"tvm", "onnx", "onnxruntime"}} & sys.modules.keys()"""
    environment = os.environ | {"METASCHED_CACHE": str(folder), "PATH": "", "CC": ""}
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)


@pytest.mark.slow
def test_the_cache_follows_weights_tuning_and_damage(tmp_path, made, monkeypatch):
    def start(seed):
        Path(tmp_path / "weights").unlink(missing_ok=True)
        options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        path = two_outputs(tmp_path / "model.onnx", seed, **options)
        ours = InferenceSession(path, dims=DIMS)
        assert_same(ours, onnxruntime.InferenceSession(path), None, feed(3))
        return len(made)

    assert [start(0), start(0), start(1)] == [1, 1, 2]
    simulated.Device(monkeypatch)
    metasched.tune("matmul:m=4,n=4,k=4", trials=1)
    assert start(1) == 2
    metasched.tune(tmp_path / "model.onnx", dims=DIMS, trials=2)
    assert [start(1), start(1)] == [3, 3]
    for weights in (tmp_path / "cache").glob("builds/*/artifact/weights-*"):
        weights.unlink()
    assert start(1) == 4


@pytest.mark.slow
def test_callers_that_start_together_share_one_build_and_obey_the_thread_count(tmp_path, made):
    proto, options = onnx.load(two_outputs(tmp_path / "model.onnx")), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with ThreadPoolExecutor(2) as threads:
        models = proto, proto.SerializeToString()
        sessions = list(threads.map(lambda x: InferenceSession(x, options, dims=DIMS), models))
    assert_same(*sessions, None, feed(2))
    (manifest,) = (tmp_path / "cache").glob("builds/*/artifact/metasched.json")
    assert len(made) == 1 and '"threads": 1' in manifest.read_text()


def test_a_model_of_which_nothing_can_be_compiled_still_runs():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> f (string[2] a) => (string[2] b) '
        "{ b = StringConcat(a, a) }"
    )
    with pytest.warns(UserWarning, match="runs all of this model"):
        session = InferenceSession(model)
    assert list(session.run(None, {"a": np.array(["x", "y"], object)})[0]) == ["xx", "yy"]
    assert [node.op_type for node in session.fallbacks] == ["StringConcat"]
    with pytest.raises(UsageError, match="not a tensor of numbers"):
        InferenceSession(model, fallback=False)


def test_the_standards_interface_runs_a_node():
    x = np.float32([[1, -2], [3, 4]])
    (y,) = metasched.OnnxBackend.run_node(helper.make_node("Relu", ["x"], ["y"]), [x])
    np.testing.assert_array_equal(y, np.maximum(x, 0))
    assert not metasched.OnnxBackend.supports_device("CUDA")


def test_it_can_replace_onnx_runtimes_class(tmp_path, monkeypatch):
    g = Graph()
    path = g.save(tmp_path / "model.onnx", g.NonZero(g.Relu(g.input("x", [16]))))
    theirs = onnxruntime.InferenceSession(path)
    monkeypatch.setattr(onnxruntime, "InferenceSession", InferenceSession)
    ours = onnxruntime.InferenceSession(path)
    assert "NonZero" in [node.op_type for node in ours.fallbacks]
    assert_same(ours, theirs, None, {"x": g.random(16)})
    assert ours.io_binding() is not None


def test_a_patch_reaches_modules_that_have_imported_the_class_and_can_be_undone(
    shared, monkeypatch
):
    _, theirs, folder = shared
    monkeypatch.setenv("METASCHED_CACHE", str(folder))
    original, early, late = onnxruntime.InferenceSession, ModuleType("early"), ModuleType("late")
    early.InferenceSession = original
    monkeypatch.setitem(sys.modules, "early", early)
    monkeypatch.setitem(sys.modules, "late", late)
    with metasched.patch_onnxruntime(dims=DIMS, db=folder / "db"):
        late.InferenceSession = onnxruntime.InferenceSession
        ours = early.InferenceSession(folder / "model.onnx")
        assert isinstance(ours, onnxruntime.InferenceSession)
        assert onnx_runtime.InferenceSession is original
    assert {x.InferenceSession for x in (early, late, onnxruntime)} == {original}
    assert_same(ours, theirs, None, feed(3))
    assert metasched.explain(ours).compiled_calls == 1


def test_a_model_in_onnx_runtimes_own_format_runs(shared, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "model.ort")
    theirs = onnxruntime.InferenceSession(shared[2] / "model.onnx", options)
    for model in (path, path.read_bytes()):
        with pytest.warns(UserWarning, match="own format"):
            ours = InferenceSession(model)
        assert_same(ours, theirs, None, feed(3))
        report = metasched.explain(ours)
        assert (report.framework_calls, len(report.graphs[0].fallbacks)) == (1, 1)


@pytest.mark.parametrize("model", ["missing.onnx", b"nonsense", b""])
def test_a_model_that_does_not_open_raises_what_either_library_would(model):
    with pytest.raises(Exception, match=r".") as theirs:
        onnxruntime.InferenceSession(model)
    with pytest.raises(theirs.type) as ours:
        InferenceSession(model)
    assert isinstance(ours.value, UsageError)
