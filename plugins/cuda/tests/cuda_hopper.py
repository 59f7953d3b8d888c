"""Run hand-written kernels for sm_90a in the emulator, with host code of their own."""

import ctypes
import tempfile
from pathlib import Path

import numpy as np

from metasched_cuda import emulator
from metasched_cuda.library import DeviceFault

PRELUDE = r"""
#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define HELPER __forceinline__ __device__
#define PTX_MAP const __grid_constant__ CUtensorMap

HELPER void init(unsigned barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
      :: "r"(barrier), "r"(count) : "memory");
}
HELPER void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}
HELPER void expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
      :: "r"(barrier), "r"(bytes) : "memory");
}
HELPER void await(unsigned barrier, int parity) {
  unsigned over = 0;
  for (long long deadline = clock64() + 1000000000; !over;) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p;}" : "=r"(over) : "r"(barrier), "r"(parity) : "memory");
    if (!over && clock64() > deadline) __trap();
  }
}
HELPER void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
HELPER void bar_sync(int id, int count) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(count) : "memory");
}
HELPER void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;"); }
HELPER void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> HELPER void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}
HELPER void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
HELPER void store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

struct Tensor {
  uint64_t type, swizzle, rank, sizes[5], strides[5], box[5], steps[5];
};

int encode(CUtensorMap* map, void* data, Tensor t) {
  decltype(&cuTensorMapEncodeTiled) driver;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&driver, 12000,
                                   cudaEnableDefault);
  uint32_t box[5], steps[5];
  for (int i = 0; i < 5; ++i) box[i] = t.box[i], steps[i] = t.steps[i];
  return driver(map, CUtensorMapDataType(t.type), t.rank, data, t.sizes, t.strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(t.swizzle),
                CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

template <typename Kernel, typename... Values>
int launch(Kernel* kernel, int blocks, int threads, size_t shared_bytes, Values... values) {
  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), shared_bytes, nullptr, &overlap, 1};
  return cudaLaunchKernelEx(&config, kernel, values...);
}

extern "C" void* to_device(void* host, size_t bytes) {
  void* device;
  cudaMalloc(&device, bytes);
  cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice);
  return device;
}
extern "C" void to_host(void* host, void* device, size_t bytes) {
  cudaMemcpy(host, device, bytes, cudaMemcpyDeviceToHost);
  cudaFree(device);
}
extern "C" void describe(cudaError_t status, char* text) {
  sprintf(text, "%s: %s", cudaGetErrorName(status), cudaGetErrorString(status));
}
"""
TYPES = {"uint8": 0, "uint16": 1, "uint32": 2, "float16": 6, "float32": 7}
SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}


def tma(rank):
    """The helpers `load<rank>` and `store<rank>`."""
    corner = ", ".join(f"%{axis + 3}" for axis in range(rank))
    operands = ", ".join(f'"r"(at[{axis}])' for axis in range(rank))
    opcode = f"cp.async.bulk.tensor.{rank}d"
    return f"""
    HELPER void load{rank}(unsigned to, const CUtensorMap* map, const int (&at)[5], unsigned bar) {{
      asm volatile("{opcode}.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {{{corner}}}], [%2];" :: "r"(to), "l"(map), "r"(bar), {operands} : "memory");
    }}
    HELPER void store{rank}(unsigned from, const CUtensorMap* map, const int (&at)[5]) {{
      asm volatile("{opcode}.global.shared::cta.bulk_group [%1, {{{corner}}}], [%0];"
          :: "r"(from), "l"((uint64_t)map), "n"(0), {operands} : "memory");
    }}"""


def wgmma(name, n, types, immediates, *, in_registers=False):
    """The helper `name(sums, a, b)`. `types` is the end of the opcode, such as k16.f32.f16.f16."""
    count = n // 2
    total, letter = ("int", "r") if "s32" in types else ("float", "f")
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+{letter}"(d[{i}])' for i in range(count))
    kind, a, inputs = "uint64_t", f"%{count + 1}", '"l"(a)'
    if in_registers:
        kind, a = "uint4", "{" + ", ".join(f"%{count + 1 + i}" for i in range(4)) + "}"
        inputs = ", ".join(f'"r"(a.{field})' for field in "xyzw")
    return f"""
    HELPER void {name}({total} (&d)[{count}], {kind} a, uint64_t b) {{
      asm volatile("wgmma.mma_async.sync.aligned.m64n{n}{types} "
          "{{{sums}}}, {a}, %{count}, {immediates};" : {outputs} : "l"(b), {inputs});
    }}"""


def tensor(dtype, sizes, box, *, steps=(1,) * 5, width=16, strides=None):
    """A `Tensor` for the host code, dense unless it has `strides`. Axes are innermost first."""
    strides = strides or np.cumprod(sizes) * np.dtype(dtype).itemsize
    lists = [[*values, *[0] * 5][:5] for values in (sizes, strides, box, steps)]
    return (ctypes.c_uint64 * 23)(TYPES[dtype], SWIZZLES[width], len(sizes), *np.ravel(lists))


class Kernels:
    """Calls the `extern "C"` functions of a source. NumPy's arrays go to the device and back."""

    def __init__(self, source, arch="sm_90a"):
        with tempfile.TemporaryDirectory() as folder:
            path = emulator.compile_library(PRELUDE + source, arch, Path(folder, "kernels.so"))
            self._dll = ctypes.CDLL(str(path))
        self._dll.to_device.restype = ctypes.c_size_t

    def call(self, name, *values):
        """Return the function's status, unless a kernel faults."""
        arguments, copies = [], []
        for value in values:
            if isinstance(value, np.ndarray):
                host, size = ctypes.c_void_p(value.ctypes.data), ctypes.c_size_t(value.nbytes)
                arguments.append(ctypes.c_void_p(self._dll.to_device(host, size)))
                copies.append((host, arguments[-1], size))
            else:
                arguments.append(value)
        status = getattr(self._dll, name)(*arguments)
        for copy in copies:
            self._dll.to_host(*copy)
        if status == 719:
            self._dll.describe(status, text := ctypes.create_string_buffer(1024))
            raise DeviceFault(text.value.decode())
        return status
