"""Calls of linked models. The machine and CuPy are MOCKS, and the GPU is the emulator."""

import ctypes
import sys

import numpy as np
import onnxruntime
import pytest

import metasched
import mock_cupy as cupy
import small_models
from cuda_machine import Machine
from metasched_cuda.library import DeviceFault

pytestmark = pytest.mark.slow

_CAPTURE = """
extern "C" int begin(cudaStream_t on) { return cudaStreamBeginCapture(on, 0); }
extern "C" cudaGraph_t end() { cudaGraph_t made; return cudaStreamEndCapture(0, &made), made; }
extern "C" int replay(cudaGraph_t graph) { return cudaGraphLaunch(graph, 0); }
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        machine = Machine(tmp_path_factory.mktemp("gpu") / "machine", is_exclusive=False).enter(
            patch
        )
        machine.edit_sources((r"\Z", _CAPTURE))
        yield machine


@pytest.fixture(scope="module")
def lookup(machine, tmp_path_factory):
    """A model of several kernels, and what it computes."""
    folder, g = tmp_path_factory.mktemp("lookup"), small_models.Graph()
    x = g.Gather(g.random(20, 16), g.Add(g.input("ids", ["n"], "int64"), np.int64(1)))
    path = g.save(folder / "m.onnx", g.linear(g.Relu(g.linear(x, 16, 8)), 8, 8))
    options = {"target": "cuda", "space": "cuda", "dims": {"n": (4, 6)}, "db": folder / "db"}
    metasched.build(path, output=folder / "out", **options)
    session = onnxruntime.InferenceSession(path)
    return folder / "out", lambda ids: session.run(None, {"ids": ids})[0]


def test_a_size_that_recurs_is_replayed_wherever_its_arrays_are(lookup):
    kernel, expected = metasched.load(lookup[0]), lookup[1]
    calls = [np.arange(size) + step for step, size in enumerate((5, 3, 5, 5, 3, 2))]
    kernel(cupy.asarray(np.arange(9)))  # The workspace has its full size from here on.
    cupy.allocations.clear()
    results = [kernel(cupy.asarray(ids)) for ids in calls]
    assert kernel.replays == 3 and len(cupy.allocations) == 2 * len(calls)
    for ids, result in zip(calls, results, strict=True):
        np.testing.assert_allclose(result.get(), expected(ids), atol=1e-5)
    for ids in calls:
        np.testing.assert_allclose(kernel(ids), expected(ids), atol=1e-5)


def test_a_call_can_be_captured(lookup):
    kernel, expected, stream = metasched.load(lookup[0]), lookup[1], ctypes.c_void_p(64)
    dll, ids = kernel._library._dll, cupy.asarray(np.arange(5))
    dll.end.restype = ctypes.c_void_p
    kernel(ids), kernel(ids)
    assert dll.begin(stream) == 0
    with cupy.cuda.Stream(ptr=stream.value, is_capturing=True):
        y = kernel(ids)
    graph = ctypes.c_void_p(dll.end())
    assert np.isnan(y.get()).all()
    ids[...] = cupy.asarray(np.arange(5) + 7)
    assert dll.replay(graph) == 0
    np.testing.assert_allclose(y.get(), expected(np.arange(5) + 7), atol=1e-5)


def test_an_index_that_it_computes_is_checked(lookup):
    kernel, ids = metasched.load(lookup[0]), np.int64([1, 19])
    for _ in range(3):
        with pytest.raises(metasched.UsageError, match="takes only -20 to 19"):
            kernel(ids)
        np.testing.assert_allclose(kernel(ids - 1), lookup[1](ids - 1), atol=1e-5)
    with pytest.raises(DeviceFault, match="trap"):
        kernel(cupy.asarray(ids))


def test_an_operator_checks_its_indices_on_the_gpu(machine, tmp_path):
    from tvm import te

    table, ids = te.placeholder((8,), name="table"), te.placeholder((4,), "int32", "ids")
    metasched.build(
        [table, ids, te.compute((4,), lambda i: table[ids[i]])], target="cuda", output=tmp_path
    )
    kernel, values = metasched.load(tmp_path), cupy.asarray(np.arange(8, dtype="f") * 2)
    assert kernel(values, cupy.asarray(np.int32([7, 0, 1, 2]))).get().tolist() == [14, 0, 2, 4]
    with pytest.raises(DeviceFault, match="trap"):
        kernel(values, cupy.asarray(np.int32([8, 0, 1, 2])))


def test_caches_grow_in_place(machine, tmp_path):
    g = small_models.Graph()
    past, new = g.input("past", [2, "past", 4]), g.input("new", [2, 1, 4])
    present = g.Concat(past, g.Relu(new), axis=1)
    path = g.save(tmp_path / "m.onnx", g.ReduceSum(present, [1]), present)
    metasched.build(path, target="cuda", output=tmp_path / "out", dims={"past": (2, 3)})
    kernel, rows = metasched.load(tmp_path / "out"), np.random.default_rng(0).random((2, 5, 4), "f")
    caches = [cupy.asarray(rows[:, :1])]
    for n in range(1, 5):
        total, cache = kernel(caches[-1], cupy.asarray(rows[:, n : n + 1]))
        np.testing.assert_allclose(total.get()[:, 0], rows[:, : n + 1].sum(1), rtol=1e-6)
        caches.append(cache)
    assert len({cache.data.ptr for cache in caches[1:]}) == 1
    _, branch = kernel(caches[2], cupy.asarray(rows[:, :1]))
    np.testing.assert_array_equal(branch.get(), rows[:, [0, 1, 2, 0]])
    np.testing.assert_array_equal(caches[-1].get(), rows)
    np.testing.assert_array_equal(kernel(rows[:, :4].copy(), rows[:, 4:].copy())[1], rows)


def test_a_session_with_the_cuda_provider_builds_for_the_gpu(machine, tmp_path):
    g = small_models.Graph()
    path = g.save(tmp_path / "m.onnx", g.Tanh(g.input("x", [300])))
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    session, x = metasched.InferenceSession(path, providers=providers), np.ones(300, "f")
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.tanh(x), rtol=1e-6)
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    assert metasched.explain(session).compiled_calls == 1 and session._kernel.replays == 0
    with pytest.warns(UserWarning, match="another device"):
        session.set_providers(["CPUExecutionProvider"])
