"""nvcc accepts the generated file as it is. Nothing here runs a kernel."""

import ctypes
import struct

import pytest

from cuda_harness import kernel
from cuda_schedules import elementwise, many_functions, simt_matmul, two_kernels
from cuda_wmma import wmma_matmul
from metasched_cuda import nvcc
from metasched_cuda.host import render
from metasched_cuda.library import DeviceBuffer, Library, MachineFault
from metasched_cuda.lowering import lower
from metasched_cuda.toolchain import CompileError, CompilerNotFoundError, run_compiler

PTX, MACHINE_CODE = 1, 2
PTXAS_LOG = """
ptxas info    : Compiling entry function 'run_kernel_1' for 'sm_90'
ptxas info    : Function properties for run_kernel_1
    24 bytes stack frame, 20 bytes spill stores, 36 bytes spill loads
ptxas info    : Used 255 registers, used 1 barriers, 24 bytes cumulative stack size, 4096 bytes smem
ptxas info    : Compiling entry function 'run_kernel' for 'sm_90'
ptxas info    : Function properties for run_kernel
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 10 registers, used 0 barriers
"""


def test_parse_resources():
    assert nvcc.parse_resources(PTXAS_LOG) == {
        "run_kernel_1": nvcc.KernelResources(255, 20, 36, 24, 4096),
        "run_kernel": nvcc.KernelResources(10, 0, 0, 0, 0),
    }


def test_cuda_home_is_the_fallback(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(CompilerNotFoundError):
        nvcc.require_nvcc()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(mode=0o755)
    assert nvcc.find_nvcc() == tmp_path / "bin" / "nvcc"


@pytest.mark.nvcc
def test_compiling_reports_resources(tmp_path):
    source = render(lower(simt_matmul(), "sm_80"))
    resources = nvcc.compile_library(source, "sm_80", tmp_path / "program.so")["run_kernel"]
    assert resources.registers > 16
    assert (resources.spill_store_bytes, resources.static_shared_bytes) == (0, 4096)


@pytest.mark.slow
@pytest.mark.nvcc
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8"])
def test_wmma_reaches_the_ptx(dtype, tmp_path):
    (tmp_path / "program.cu").write_text(render(lower(wmma_matmul(dtype=dtype), "sm_90")))
    run_compiler([nvcc.require_nvcc(), "-arch=sm_90", "-ptx", "program.cu"], tmp_path)
    assert "wmma.mma.sync" in (tmp_path / "program.ptx").read_text()


@pytest.mark.nvcc
def test_shared_library_loads_without_a_gpu(tmp_path):
    # Math on halves has to get through nvcc's host pass too, which PTX and cubins skip.
    mod = two_kernels()
    mod.update(elementwise(many_functions, "float16", lanes=2, name="prepare"))
    path = tmp_path / "program.so"
    assert len(nvcc.compile_library(render(lower(mod, "sm_90")), "sm_90", path)) == 3
    with Library(path) as library:
        assert [parameter["name"] for parameter in library.signatures["run"]] == ["x", "scale", "y"]
        if library.device_count() == 0:
            with pytest.raises(MachineFault, match=r"InsufficientDriver|NoDevice"):
                library.allocate(4)


@pytest.mark.nvcc
def test_a_library_has_ptx_and_launches_on_the_given_stream(tmp_path):
    mocks = """
    #include <cuda_runtime.h>
    extern "C" { void* launched_on; }
    #define cudaLaunchKernelEx(config, ...) (launched_on = (config)->stream, cudaSuccess)
    #define cudaGetDevice(device) (*(device) = 0, cudaSuccess)
    #define cudaFuncSetAttribute(...) cudaSuccess
    #define cudaDeviceSynchronize() cudaSuccess
    #define cudaMalloc(...) cudaSuccess
    #define cudaMemcpy(...) cudaSuccess
    """
    source = mocks + render(kernel("y[t] = 1;"))
    nvcc.compile_library(source, "sm_90", path := tmp_path / "program.so")
    assert {(PTX, 90), (MACHINE_CODE, 90)} == set(images(path.read_bytes()))
    with Library(path) as library:
        launched_on = ctypes.c_void_p.in_dll(library._dll, "launched_on")
        library.starter("run")(library.pack("run", [DeviceBuffer(0, 1024)]), 0, 0x7F00_0000_1230, 0)
        assert launched_on.value == 0x7F00_0000_1230
        library.call("run", [DeviceBuffer(0, 1024)])
        assert launched_on.value is None


def images(library):
    """The kind and the architecture of each, in all its fat binaries."""
    for part in library.split(struct.pack("<IHH", 0xBA55ED50, 1, 16))[1:]:
        at, (size,) = 8, struct.unpack_from("<Q", part)
        while at < size:
            kind, _, header, content, arch = struct.unpack_from("<HHIQ12xI", part, at)
            yield kind, arch
            at += header + content


@pytest.mark.nvcc
def test_failures_are_compile_errors(tmp_path):
    with pytest.raises(CompileError, match="undeclared_name"):
        nvcc.compile_library(render(kernel("y[t] = undeclared_name;")), "sm_90", tmp_path / "x.so")
    with pytest.raises(CompileError, match="did not finish"):
        nvcc.compile_library(render(kernel("")), "sm_90", tmp_path / "x.so", timeout_s=0.01)
