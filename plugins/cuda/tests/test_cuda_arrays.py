"""Calls on arrays that are already on the GPU. CuPy is a MOCK, and the GPU is the emulator."""

import sys

import numpy as np
import pytest

import mock_cupy as cupy
from metasched import Kernel, UsageError, WrongResult
from metasched.backends import Argument, Signature
from metasched_cuda import emulator
from metasched_cuda.executable import CudaExecutable
from metasched_cuda.host import render
from metasched_cuda.module import CudaModule, Function, Launch, Parameter
from metasched_cuda.runs import OwnedLibrary

# Its vector load faults on a misaligned `x`, and its read of x[7 - t] on one that is also `y`.
# A negative `total` makes it write to two inputs.
SOURCE = """
extern "C" __global__ void turn(float* w, int* ids, float* x, float* total, float* count,
                                float* y, float* new_total, float* new_count) {
  int t = threadIdx.x;
  y[t] = w[ids[t]] + x[7 - t] + ((float4*)x)[0].x + count[0];
  new_total[t] = total[t] + 1;
  new_count[t] = count[t] + 100;
  if (total[t] < 0) w[ids[t]] = total[t] = -1;
}"""
ARGUMENTS = (
    Argument("w", "float32", (8,), "constant"),
    Argument("ids", "int32", (8,), index_limit=8, limit_is_strict=True),
    Argument("x", "float32", (8,)),
    Argument("total", "float32", (8,)),
    Argument("count", "float32", (8,), is_state=True),
    Argument("y", "float32", (8,), "output"),
    Argument("new_total", "float32", (8,), "output", updates="total"),
    Argument("new_count", "float32", (8,), "output", updates="count"),
)
W, IDS, X = (
    np.arange(8, dtype="f4") * 10,
    np.int32([3, 1, 4, 1, 5, 0, 2, 6]),
    np.arange(1, 9, dtype="f4"),
)
Y = W[IDS] + X[::-1] + X[0]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    parameters = tuple(Parameter(a.name, a.dtype, a.shape, a.nbytes) for a in ARGUMENTS)
    launch = Launch("turn", (1, 1, 1), (8, 1, 1), 0, tuple(range(8)))
    source = render(CudaModule("sm_90", SOURCE, (Function("run", parameters, (), (launch,)),)))
    return emulator.compile_library(source, "sm_90", tmp_path_factory.mktemp("step") / "step.so")


@pytest.fixture(autouse=True)
def imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)


class Spy:
    def __init__(self, function, note):
        vars(self).update(function=function, note=note)

    def __setattr__(self, name, value):
        setattr(self.function, name, value)

    def __call__(self, *values):
        self.note(*values)
        return self.function(*values)


def load(built, *, is_pure=False, has_streams=True, **constants):
    """The kernel, and a list that gets the name and the arguments of each call of the C API."""
    arguments = [Argument(a.name, a.dtype, a.shape, a.kind) for a in ARGUMENTS]
    signature = Signature(tuple(arguments) if is_pure else ARGUMENTS, kept=(0,))
    executable, calls = CudaExecutable(OwnedLibrary(built), signature), []
    executable.library.has_streams = has_streams
    state = None if is_pure else executable.state(signature.state, np.zeros(64, np.uint8))
    kernel = executable.serve(
        lambda bound: Kernel("step", executable, signature, bound, state), {"w": W} | constants
    )
    find = executable.library._symbol

    def spy(name):
        if name == "last_error":
            return find(name)
        return Spy(find(name), lambda *values: calls.append((name, values)))

    executable.library._symbol = spy
    return kernel, calls


def on_gpu(*arrays):
    return [cupy.asarray(array) for array in arrays]


@pytest.mark.parametrize("bound", [{}, {"count": 0 * X}], ids=["quick", "careful"])
def test_a_call_is_one_launch_on_the_callers_stream(built, bound):
    kernel, calls = load(built, is_pure=True, w=cupy.asarray(W), **bound)
    inputs = on_gpu(IDS, X, X, *[0 * X] * (not bound))
    kernel(*inputs)
    calls.clear()
    for stream in (0x7F00_0000_1230, 16):
        with cupy.cuda.Stream(ptr=stream):
            y, total, _ = kernel(*inputs)
        name, (_, packed, _, used, _) = calls[-1]
        pointers = np.frombuffer(packed, np.uint64)
        assert (name, used) == ("start", stream)
        assert (pointers[2], pointers[5]) == (inputs[1].data.ptr, y.data.ptr)
        np.testing.assert_array_equal([y.get(), total.get()], [Y, X + 1])
    assert {name for name, _ in calls} == {"start", *["workspace_bytes"] * bool(bound)}
    np.testing.assert_array_equal(kernel.run(inputs)[0].get(), Y)


def test_a_remembered_form_still_minds_addresses(built):
    kernel, _ = load(built, is_pure=True)
    ids, memory, zeros, *others = on_gpu(IDS, np.zeros(32, "f4"), 0 * X, X, X)
    for x, y in ((memory[:8], memory[16:24]), (memory[1:9], memory[16:24]), (memory[:8],) * 2):
        x[...] = cupy.asarray(X)
        kernel(ids, x, zeros, zeros, out=(y, *others))
        np.testing.assert_array_equal(y.get(), Y)


def test_weights_and_state_follow_the_arrays_to_another_gpu(built):
    kernel, calls = load(built)
    for step, device in enumerate((0, 3, 3, 0)):
        with cupy.cuda.Device(device):
            inputs = on_gpu(IDS, X, X)
        y = kernel(*inputs)
        np.testing.assert_array_equal(y.get(), Y + 100 * step)
        assert y.data.device_id == device == [x[-1] for name, x in calls if name == "start"][-1]


def test_state_stays_on_the_gpu_and_streams_take_turns_at_it(built):
    kernel, calls = load(built)
    kernel(*(inputs := on_gpu(IDS, X, X)))
    calls.clear()
    with cupy.cuda.Stream(ptr=32):
        np.testing.assert_array_equal(kernel(*inputs).get(), Y + 100)
    assert [x for x, _ in calls] == ["follow", "workspace_bytes", "start", "copy_on_device", "mark"]
    kernel.reset()
    np.testing.assert_array_equal(kernel(*inputs).get(), Y)


def test_inputs_given_to_load_go_up_once(built):
    kernel, calls = load(built, is_pure=True, ids=IDS, count=0 * X, total=X)
    np.testing.assert_array_equal(kernel(X)[0], Y)
    assert [name for name, _ in calls].count("copy_to_device") == 1


def test_updates_state_and_host_arrays_mix_with_them(built):
    kernel, _ = load(built)
    x, total = on_gpu(X, np.zeros(16, "f4"))
    for step in range(2):
        np.testing.assert_array_equal(kernel(IDS, x, total[::2]).get(), Y + 100 * step)
    np.testing.assert_array_equal(total.get(), [2, 0] * 8)
    y = np.empty(8, "f4")
    assert kernel(IDS, x, total[::2], out=y) is y
    np.testing.assert_array_equal(y, Y + 200)
    assert kernel.state["count"][0] == 300


@pytest.mark.parametrize("place", [slice(1, 9), slice(0, 16, 2), slice(7, None, -1), slice(8)])
def test_a_misaligned_strided_or_overlapping_array_is_copied_there(built, place):
    kernel, _ = load(built)
    ids, memory, total = on_gpu(IDS, np.zeros(16, "f4"), X)
    x = memory[place]
    x[...] = cupy.asarray(X)
    assert kernel(ids, x, total, out=x) is x
    np.testing.assert_array_equal(x.get(), Y)


def test_bad_arrays_are_refused_before_any_launch(built):
    class Foreign:
        def __dlpack_device__(self):
            return 2, 0

    kernel, calls = load(built)
    ids, x, total = on_gpu(IDS, X, X)
    with cupy.cuda.Device(1):
        far = cupy.asarray(X)
    for inputs, message in [
        ((IDS + 2, x, total), "holds the index 8"),
        ((ids, x[:4], total), "has the shape"),
        ((ids, ids, total), "has the dtype int32"),
        ((ids, x, x), "overlaps 'x'"),
        ((ids, far, total), "on one GPU"),
        ((ids, Foreign(), total), "from_dlpack"),
    ]:
        with pytest.raises(UsageError, match=message):
            kernel(*inputs)
    assert not calls


@pytest.mark.parametrize(("total", "written"), [(-1, "w"), (-2, "total")])
def test_a_check_sees_a_write_to_the_copy_of_an_input(built, total, written):
    executable = CudaExecutable(OwnedLibrary(built), Signature(ARGUMENTS, kept=(0,)))
    executable.library.time = lambda name, values, *_: executable.library.call(name, values) or 1
    run = executable.prepare_for_check([W if written == "w" else np.full(8, -1, "f4")])
    values = [np.arange(8, dtype="i4"), X, np.full(8, total, "f4"), X, *np.empty((3, 8), "f4")]
    with pytest.raises(WrongResult, match=f"its input '{written}'"):
        list(map(executable.timer(run, values), (1, 0)))


def test_a_released_artifact_waits_in_each_call(built):
    kernel, calls = load(built, has_streams=False)
    with cupy.cuda.Stream():
        np.testing.assert_array_equal(kernel(*on_gpu(IDS, X, X)).get(), Y)
        with pytest.raises(UsageError, match="holds the index 8"):
            kernel(*on_gpu(IDS + 2, X, X))
    assert {name for name, _ in calls} <= {"allocate", "copy_to_device", "call", "copy_to_host"}
