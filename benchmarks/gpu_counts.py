"""What can be counted without a GPU, of the default kernels for gpu_cases.py. It needs nvcc.

    python benchmarks/gpu_counts.py [CASE ...]

Bytes are those of each launch's arguments, beside those of the program's own inputs, weights and
outputs. Registers, spills and warps are those of its worst kernel, by ptxas. Bank conflicts are
extra passes over shared memory, in the emulator, for the first block of each kernel.
Last comes the time of a call in Python, with CUDA's own functions left out.
"""

import dataclasses
import functools
import math
import sys
import tempfile
import timeit
from pathlib import Path

import torch

import gpu_cases
import metasched
from metasched import testing
from metasched.backends import stage
from metasched.commands import Registry, columns, read_program
from metasched_cuda import emulator, frameworks, nvcc
from metasched_cuda.executable import CudaExecutable
from metasched_cuda.host import render
from metasched_cuda.lowering import lower
from metasched_cuda.runs import OwnedLibrary

TARGET = testing.target("cuda:sm_90")
SPACE = testing.load_space("cuda-tensorcore")
CASES = {
    "attention": gpu_cases.attention,
    **{f"bert layer {n}x128": functools.partial(gpu_cases.bert, n, layers=1) for n in (1, 8)},
    **gpu_cases.FUNCTIONS,
}
GOAL_CALL_US = 10
_MOST_WARPS, _MOST_BLOCKS, _RESERVED_BYTES = 64, 32, 1024
_NO_CUDA = """
#include <cuda_runtime.h>
#define cudaLaunchKernelEx(...) cudaSuccess
#define cudaGetDevice(device) (*(device) = 0, cudaSuccess)
#define cudaFuncSetAttribute(...) cudaSuccess
#define cudaDeviceSynchronize() cudaSuccess
"""


def counts(function, inputs, folder):
    settings = {"target": str(TARGET), "example_inputs": tuple(inputs), "fallback": False}
    program = read_program(function, settings, Registry.discover())
    launches = moved = conflicts = 0
    kernels = []
    for task in program.tasks:
        module = lower(
            stage(task.workload, SPACE.run(task.workload, TARGET).func).module, TARGET.arch
        )
        used, run = (
            nvcc.compile_library(render(module), module.arch, folder / "x.so"),
            module.functions[-1],
        )
        sizes = [each.nbytes for each in (*run.parameters, *run.workspaces)]
        launches += task.weight * len(run.launches)
        moved += task.weight * sum(sizes[n] for x in run.launches for n in set(x.arguments))
        conflicts += _conflicts(module)
        kernels += [(used[x.kernel], _warps(x, used[x.kernel])) for x in run.launches]
    with torch.no_grad():
        result = function(*inputs)
    own = (*inputs, result, *getattr(function, "parameters", tuple)())
    return (
        launches,
        f"{moved / 1e6:.2f} / {sum(x.nbytes for x in own) / 1e6:.2f}",
        max(used.registers for used, _ in kernels),
        max(used.spill_store_bytes for used, _ in kernels),
        f"{min(warps for _, warps in kernels) / _MOST_WARPS:.0%}",
        conflicts,
    )


def _warps(launch, used):
    """That a multiprocessor has room for."""
    warps = math.ceil(math.prod(launch.block) / 32)
    shared = used.static_shared_bytes + launch.dynamic_shared_bytes + _RESERVED_BYTES
    by_registers = TARGET.block_registers // (32 * warps * 8 * math.ceil(used.registers / 8))
    by_memory = (TARGET.max_shared_bytes + _RESERVED_BYTES) // shared
    return warps * min(by_registers, by_memory, _MOST_WARPS // warps, _MOST_BLOCKS)


def _conflicts(module):
    run = module.functions[-1]
    firsts = tuple(dataclasses.replace(launch, grid=(1, 1, 1)) for launch in run.launches)
    module = dataclasses.replace(module, functions=(dataclasses.replace(run, launches=firsts),))
    with emulator.load(render(module), module.arch) as library:
        arguments = [library.upload(bytes(each.nbytes)) for each in run.parameters]
        before = emulator.bank_conflicts(counts_all=True)
        library.call("run", arguments)
        return emulator.bank_conflicts() - before


class _OnTheHost(frameworks._PyTorch):
    """PyTorch's tensors in host memory, as if they were on the GPU."""

    def is_on_gpu(self, array):
        return True

    def describe(self, array):
        return super().describe(array)._replace(device=0)

    def stream(self, device):
        return 0

    def allocator(self, shape, dtype, device):
        return functools.partial(
            torch.empty, shape, dtype=getattr(torch, dtype), device=torch.device("cpu")
        )


def call_microseconds(folder):
    workload = testing.workload("matmul:m=64,n=64,k=64")
    staged = stage(workload, SPACE.run(workload, TARGET).func)
    nvcc.compile_library(
        _NO_CUDA + render(lower(staged.module, TARGET.arch)), TARGET.arch, folder / "y.so"
    )
    executable = CudaExecutable(OwnedLibrary(folder / "y.so"), staged.signature)
    kernel = executable.serve(lambda x: metasched.Kernel("", executable, staged.signature, x), {})
    frameworks.FRAMEWORKS["torch", "Tensor"] = _OnTheHost
    a, b, c = (torch.ones(64, 64) for _ in range(3))
    for call in ("kernel(a, b)", "kernel(a, b, out=c)"):
        names = {"kernel": kernel, "a": a, "b": b, "c": c}
        yield call, min(timeit.repeat(call, globals=names, number=10_000, repeat=15)) / 1e4 * 1e6


def main():
    rows = [
        ("case", "launches", "MB moved / least", "registers", "spills", "occupancy", "conflicts")
    ]
    with tempfile.TemporaryDirectory() as name:
        for case in (x for x in CASES if any(word in x for word in sys.argv[1:] or [""])):
            rows.append((case, *map(str, counts(*CASES[case](), Path(name)))))
        print("\n".join(columns(rows)))
        for call, microseconds in call_microseconds(Path(name)):
            print(f"{call}: {microseconds:.1f} us (goal: {GOAL_CALL_US})")


if __name__ == "__main__":
    main()
