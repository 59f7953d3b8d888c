"""Faults and limits of the machine, which here is a MOCK."""

import contextlib
import fcntl
from dataclasses import replace

import numpy as np
import pytest

import metasched
from cuda_harness import kernel
from cuda_machine import Machine
from metasched import ArtifactError, MachineError, UsageError, testing
from metasched.backends import Builder
from metasched.measure import bench
from metasched.searching import Store, open_session, study_summaries
from metasched_cuda import executable, nvcc
from metasched_cuda.architecture import describe
from metasched_cuda.backend import CudaBackend
from metasched_cuda.host import render
from metasched_cuda.library import CudaError, DeviceFault
from metasched_cuda.loading import open_library

MATMUL = "matmul:m=16,n=16,k=16"
SM_90 = {"arch": "sm_90", "is_emulated": False}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine").enter(monkeypatch)


def assert_stops(message, tmp_path):
    with pytest.raises(MachineError, match=message):
        metasched.tune(MATMUL, trials=1, target="cuda", db=tmp_path / "db")
    with contextlib.closing(Store(tmp_path / "db")) as store:
        assert [study.trials for study in study_summaries(store)] in ([], [0])


def test_the_target_comes_from_the_driver(machine):
    backend = CudaBackend()
    assert backend.target(None, None) == describe("sm_90", "Mock GPU")
    assert backend.why_cannot_run(backend.target("sm_90", None)) is None
    assert "Mock GPU" in backend.why_cannot_run(backend.target("sm_86", None))


def test_containers_are_told_apart_by_their_gpus_uuid(tmp_path, monkeypatch):
    units = []
    for number, serial in enumerate([1, 2, 1]):
        with monkeypatch.context() as container:
            Machine(tmp_path / str(number), serial=serial).enter(container)
            container.setenv("CUDA_VISIBLE_DEVICES", str(number // 2))
            units.append(CudaBackend().units())
    assert units[0] == units[2] == ["gpu 01010101-0101-0101-0101-010101010101"] != units[1]


@pytest.mark.parametrize(("status", "message"), [(100, "no GPU"), (803, "mismatched versions")])
def test_a_driver_that_does_not_start_says_why(status, message, tmp_path, monkeypatch):
    Machine(tmp_path / "machine", init_status=status).enter(monkeypatch)
    for target in ("cuda", "cuda:sm_90"):
        with pytest.raises(UsageError, match=message):
            metasched.tune(MATMUL, target=target)


@pytest.mark.slow
def test_a_busy_gpu_stops_the_run(machine, tmp_path):
    with machine.lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_stops("the mock is busy.*exclusive-process", tmp_path)


def test_a_broken_nvcc_stops_the_run(machine, tmp_path):
    machine.nvcc.write_text(
        '#!/bin/sh\n[ "$1" = --list-gpu-code ] && exec echo sm_90\necho this g++ is too new; exit 1'
    )
    assert_stops(r"(?s)empty kernel.*g\+\+ is too new", tmp_path)


def test_who_is_blamed_for_each_status(machine, tmp_path):
    """The status of a launch or an allocation is its argument here."""
    machine.edit_sources(
        (r"cudaLaunchKernelEx\(.*\.\.\.\)", "cudaError_t(unpack<int>(slots...))"),
        (r"cudaMalloc\(address, bytes\)", "cudaError_t(bytes)"),
    )
    nvcc.compile_library(render(kernel("")), "sm_90", tmp_path / "x.so")
    owned = open_library(tmp_path / "x.so", SM_90)
    blamed = {700: DeviceFault, 716: DeviceFault, 2: CudaError, 701: CudaError}
    blamed |= dict.fromkeys([35, 46, 100, 209, 214, 222, 803, 999], MachineError)
    with owned.library as library:
        library.signatures["run"] = [
            {"name": "status", "dtype": "int32", "shape": None, "nbytes": 4}
        ]
        for status, expected in blamed.items():
            with pytest.raises((CudaError, MachineError)) as caught:
                library.call("run", [status])
            assert type(caught.value) is expected, status
        with pytest.raises(MachineError):
            library.allocate(2)


def test_nvcc_is_asked_which_targets_it_has(machine):
    backend = CudaBackend()
    future = backend.target("sm_130", None)
    assert future.max_shared_bytes == 99 << 10
    backend.require_toolchain(future)
    with pytest.raises(UsageError, match=r"'sm_131'.*sm_121, sm_130"):
        backend.target("sm_131", None)
    with pytest.raises(UsageError, match="cannot compile for sm_70, only for sm_80, sm_86"):
        backend.require_toolchain(backend.target("sm_70", None))


@pytest.mark.parametrize(
    ("capability", "status", "message"),
    [
        (120, 0, None),
        (120, 1, "(?s)cuda:sm_120.*102400 bytes of shared"),
        (120, 222, "Build it with --target cuda:sm_120"),
        (86, 0, r"for cuda:sm_90, and this machine has Mock GPU \(cuda:sm_86\)"),
    ],
)
def test_another_gpu_loads_the_code_or_is_named(capability, status, message, tmp_path, monkeypatch):
    machine = Machine(tmp_path / "machine", capability).enter(monkeypatch)
    machine.edit_sources((r"cudaFuncSetAttribute\([\w, ]*\)", f"cudaError_t({status})"))
    nvcc.compile_library(render(kernel("", shared_bytes=100 << 10)), "sm_90", tmp_path / "x.so")
    with pytest.raises(ArtifactError, match=message) if message else contextlib.nullcontext():
        library = open_library(tmp_path / "x.so", SM_90)
        assert list(library.library.signatures) == ["run"]


@pytest.mark.parametrize("capability", [90, 100])
def test_code_for_sm_90a_loads_on_no_later_gpu(capability, tmp_path, monkeypatch):
    Machine(tmp_path / "machine", capability).enter(monkeypatch)
    nvcc.compile_library(render(replace(kernel(""), arch="sm_90a")), "sm_90a", tmp_path / "x.so")
    refusal = pytest.raises(ArtifactError, match=r"cuda:sm_90a, which Mock GPU \(cuda:sm_100\)")
    with refusal if capability > 90 else contextlib.nullcontext():
        assert open_library(tmp_path / "x.so", SM_90).library.arch == "sm_90a"


@pytest.mark.slow
def test_the_device_computes_what_a_heavy_workload_should_give(machine, monkeypatch):
    monkeypatch.setattr(bench, "_DEVICE_FLOPS", 0)
    with open_session(MATMUL, {"target": "cuda"}) as session:
        workload = session.program.tasks[0].workload
        a, b, c = (case := session.bench.cases(workload)[0]).load(workload.arguments)
        assert (case.folder.parent / "reference" / "kernel.cu").exists()
    np.testing.assert_allclose(c, a @ b, atol=1e-5)


def test_cold_calls_take_turns_over_copies_of_the_constants(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(executable, "_BEYOND_L2_BYTES", 2 * 16 * 16 * 4)
    subject, backend = testing.workload(MATMUL, ["b"]), CudaBackend()
    builder = Builder(backend, target := backend.target(None, None))
    opened = builder.open(
        builder.compile(subject, backend.plain_program(subject, target), tmp_path / "k")
    )
    a, b, c = np.random.default_rng(0).standard_normal((3, 16, 16), "float32")
    weights, time = [], opened.library.time
    opened.library.time = lambda *given: weights.append(given[1][0].address) or time(*given)
    timer = opened.cold_timer(opened.prepare([b]), [a, c])
    for _ in range(4):
        c[:] = 0
        timer(1)
        timer(0)
        np.testing.assert_allclose(c, a @ b, atol=1e-5)
    assert len(set(weights)) == 3 and weights[3] == weights[0]


@pytest.mark.slow
def test_a_kernel_that_writes_to_an_input_is_wrong(machine):
    # After the last launch, so that the output is right.
    write = "cudaMemcpy((void*)parameters[0], function->name, 1, cudaMemcpyHostToDevice);"
    machine.edit_sources((r"TRY\(started \? started", write + r"\g<0>"))
    (drawn,) = metasched.sample("einsum:i,i->i:i=64", 1, check=True, target="cuda").samples
    assert str(drawn.failure) == "wrong: the kernel wrote to its input 'a'."
