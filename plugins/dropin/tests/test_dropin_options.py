"""Each of ONNX Runtime's options is honoured, or sends the work there with a warning."""

import gc
import json
import queue
import warnings
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import scaling
from metasched import InferenceSession, UsageError
from scaling import FEED, X, calls, factor_of

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
value_of = ort.OrtValue.ortvalue_from_numpy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """All tests share one build."""
    folder = tmp_path_factory.mktemp("options")
    scaling.save(folder / "model.onnx", is_external=True)
    return folder


@pytest.fixture
def start(folder, monkeypatch):
    monkeypatch.setenv("METASCHED_CACHE", str(folder))

    def start(*args, warning=None, **keywords):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            session = InferenceSession(folder / "model.onnx", *args, db=folder / "db", **keywords)
        ours = [str(x.message) for x in caught if str(x.message).startswith("metasched:")]
        assert [warning and warning in text for text in ours] == [True] * bool(warning), ours
        return session

    return start


def options_with(entries=(), **properties):
    options = ort.SessionOptions()
    for name, value in properties.items():
        setattr(options, name, value)
    for key, value in dict(entries).items():
        options.add_session_config_entry(key, value)
    return options


def test_the_options_that_clients_usually_give_leave_it_compiled(start, capfd):
    options = options_with(
        {"session.intra_op.allow_spinning": "0", "session.disable_prepacking": "1"},
        enable_cpu_mem_arena=False,
        inter_op_num_threads=2,
        graph_optimization_level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    )
    session = start(options, [(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    run_options = ort.RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session.disable_fallback()
    session.set_providers(ort.get_available_providers())
    assert session.get_providers() == ort.get_available_providers()
    assert (factor_of(session, run_options), calls(session)) == (2, (1, 0))
    assert session.get_session_options().inter_op_num_threads == 2
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("way", ["shared", "external", "in memory"])
@pytest.mark.parametrize("is_warm", [False, True])
def test_weights_in_the_options_are_used(start, way, is_warm, monkeypatch, tmp_path):
    start() if is_warm else monkeypatch.setenv("METASCHED_CACHE", str(tmp_path))
    options, weight = ort.SessionOptions(), value_of(scaling.weight(3))
    content = scaling.weight(3).tobytes() + bytes(16)
    if way == "shared":
        options.add_initializer("w", weight)
    elif way == "external":
        options.add_external_initializers(["w"], [weight])
    else:
        options.add_external_initializers_from_files_in_memory(["w.bin"], [content], [80])
    session = start(options, warning="SessionOptions")
    assert (factor_of(session), calls(session)) == (3, (0, 1))


def test_weights_come_from_the_folder_that_the_options_name(start, tmp_path):
    scaling.save(tmp_path / "other.onnx", 5, is_external=True)
    key = "session.model_external_initializers_file_folder_path"
    session = start(options_with({key: str(tmp_path)}))
    scaling.save(tmp_path / "other.onnx", 7, is_external=True)
    assert (factor_of(session), calls(session)) == (5, (1, 0))
    with pytest.warns(UserWarning, match="took a call"):
        assert session.run(["y"], {"x": X.tolist()})[0][0, 1] == 5


class LaterOptions(ort.SessionOptions):
    rounding = property(lambda self: "down")


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"sess_options": options_with({"session.later": "a  b: c"})}, "'session.later'"),
        ({"sess_options": LaterOptions()}, "SessionOptions.rounding"),
        ({"providers": [CUDA]}, CUDA),
        ({"providers": [CPU], "provider_options": [{"later": 1}]}, "'later'"),
        ({"read_config_from_model": 1}, "from the model"),
        ({"later": True}, "'later'"),
    ],
)
def test_what_is_not_honoured_goes_to_onnx_runtime(start, keywords, named):
    session = start(**keywords, warning=named)
    assert (factor_of(session), calls(session)) == (2, (0, 1))
    assert named in session.fallbacks[0].reason
    with pytest.raises(UsageError, match=named):
        start(**keywords, fallback=False)


def test_a_gpu_is_left_to_onnx_runtime_only_where_that_has_it(start, monkeypatch):
    session = start(None, [CUDA, CPU], warning=f"has no {CUDA}")
    assert (factor_of(session), calls(session)) == (2, (1, 0))
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    with pytest.warns(UserWarning, match=CUDA):
        session.set_providers([CUDA, CPU])
    session.set_providers([CPU])
    assert (factor_of(session), calls(session)) == (2, (1, 1))


def test_profiles_and_optimised_models_are_written(start, tmp_path):
    options = options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    session = start(options, warning="enable_profiling")
    factor_of(session)
    assert any(x["cat"] == "Node" for x in json.loads(Path(session.end_profiling()).read_text()))
    session = start(options_with(optimized_model_filepath=str(tmp_path / "saved.onnx")))
    assert (factor_of(session), calls(session)) == (2, (1, 0))
    assert b"MatMul" in (tmp_path / "saved.onnx").read_bytes()


def test_one_sessions_options_reach_no_other(start):
    options = ort.SessionOptions()
    earlier = start(options)
    options.add_free_dimension_override_by_name("n", 2)
    fixed, later = start(options), start()
    shapes = [x.get_inputs()[0].shape for x in (earlier, fixed, later)]
    assert shapes == [["n", 4], [2, 4], ["n", 4]]
    assert (factor_of(fixed), calls(fixed)) == (2, (1, 0))
    with pytest.raises(InvalidArgument):
        fixed.run(None, {"x": X[:1]})
    with pytest.warns(UserWarning, match="took a call"):
        assert earlier.run(["y"], {"x": X[:1], "w": scaling.weight(3)})[0][0, 1] == 3


def test_an_adapter_is_applied_and_terminate_stops_a_call(start, tmp_path):
    session, file, weight = start(), ort.AdapterFormat(), value_of(scaling.weight(3))
    file.set_parameters({"w": weight})
    file.export_adapter(str(tmp_path / "adapter"))
    adapter, options = ort.LoraAdapter(), ort.RunOptions()
    adapter.Load(str(tmp_path / "adapter"))
    assert factor_of(session, options) == 2
    options.terminate = True
    with pytest.raises(Fail, match="terminate"):
        factor_of(session, options)
    options.terminate = False
    options.add_active_adapter(adapter)
    with pytest.warns(UserWarning, match="adapter"):
        assert factor_of(session, options) == 3
    assert (factor_of(session), calls(session)) == (2, (2, 1))


def test_a_method_that_a_later_release_adds_is_not_bypassed(start, monkeypatch):
    monkeypatch.setattr(ort.InferenceSession, "set_later", lambda self: "set", raising=False)
    session = start()
    assert not hasattr(session, "nonsense") and session.get_profiling_start_time_ns() == 0
    assert factor_of(session) == 2
    with pytest.warns(UserWarning, match="set_later"):
        assert session.set_later() == "set"
    assert (factor_of(session), calls(session)) == (2, (1, 1))


def test_ort_values_and_asynchronous_calls_are_compiled(start):
    session, answers = start(), queue.Queue()
    y, z = session.run_with_ort_values(None, {"x": value_of(X)})
    np.testing.assert_array_equal(session.run(["y"], {"x": y})[0], 4 * X)
    np.testing.assert_array_equal(z.numpy(), X + 1)
    session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
    (y,), *rest = answers.get(timeout=60)
    assert (y[0, 1], rest, calls(session)) == (2, ["mine", ""], (3, 0))


@pytest.mark.parametrize("is_ours", [True, False])
def test_bindings_behave_as_in_onnx_runtime(start, folder, is_ours):
    session = start() if is_ours else ort.InferenceSession(folder / "model.onnx")
    binding, x, y = ort.IOBinding(session), X.copy(), np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    z = binding.get_outputs()[0]
    x += 1
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal([z.numpy(), y], [x + 1, 2 * x])
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [x + 1, 2 * x])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data

    z = z if is_ours else value_of(x + 1)  # Its own would not outlive the clearing.
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", z)
    binding.bind_ortvalue_output("y", z)
    session.run_with_iobinding(binding)
    binding.bind_cpu_input("x", X[:1])
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert not is_ours or calls(session) == (4, 0)
    if is_ours:
        del binding, session
        gc.collect()
        np.testing.assert_array_equal(z.numpy(), 2 * (x + 1))


def test_a_binding_that_compiled_code_refuses_is_answered(start):
    session, y = start(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("w", scaling.weight(3))
    binding.bind_ortvalue_output("y", value_of(y))
    with pytest.warns(UserWarning, match="took a call"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, 3 * X)
