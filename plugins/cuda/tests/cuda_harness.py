"""Run schedules and hand-written kernels in the emulator."""

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from metasched_cuda import emulator
from metasched_cuda.host import render
from metasched_cuda.lowering import lower
from metasched_cuda.module import CudaModule, Function, Launch, Parameter

ARCH = "sm_90"
KERNEL_ELEMENTS = 256


def emulate(program, *inputs):
    """Return the last parameter of `run`, given values for the others."""
    result = program.functions[-1].parameters[-1]
    output = np.empty(result.shape, result.dtype)
    with emulator.load(render(program), program.arch) as library:
        arguments = [x if np.isscalar(x) else library.upload(x.view("uint8")) for x in inputs]
        arguments.append(library.allocate(result.nbytes))
        library.call("run", arguments)
        library.download(arguments[-1], output.view("uint8"))
    return output


def emulate_schedule(mod, *inputs):
    return emulate(lower(mod, ARCH), *inputs)


def random_integers(shape, dtype, seed=0):
    """Values whose products add up exactly in any order. 8-bit types get their whole range."""
    kind = np.dtype(dtype)
    low, high = (np.iinfo(kind).min, np.iinfo(kind).max) if kind.itemsize == 1 else (-8, 8)
    return np.random.default_rng(seed).integers(low, high, shape, endpoint=True).astype(kind)


def kernel(body, *, grid=(1, 1, 1), block=(64, 1, 1), shared_bytes=0, arch=ARCH):
    """A program of one kernel, which sees its thread as `t` and 256 floats as `y`."""
    source = f"""
    #include <mma.h>
    using namespace nvcuda::wmma;
    extern "C" __global__ void handwritten(float* y) {{
      int t = threadIdx.x;
      {body}
    }}"""
    y = Parameter("y", "float32", (KERNEL_ELEMENTS,), 4 * KERNEL_ELEMENTS)
    launch = Launch("handwritten", grid, block, shared_bytes, (0,))
    return CudaModule(arch, source, (Function("run", (y,), (), (launch,)),))
