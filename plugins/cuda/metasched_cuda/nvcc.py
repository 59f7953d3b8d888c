"""Compile generated CUDA source with nvcc. None of this needs a GPU."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .toolchain import DEFAULT_TIMEOUT_S, CompileError, CompilerNotFoundError, run_compiler


@dataclass(frozen=True)
class KernelResources:
    """What ptxas gave one kernel. Shared memory is per block, and the rest per thread."""

    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    static_shared_bytes: int


def find_nvcc() -> Path | None:
    """Return the nvcc on PATH, else the one under CUDA_HOME, else None."""
    found = shutil.which("nvcc")
    if found is None and (home := os.environ.get("CUDA_HOME")):
        found = shutil.which("nvcc", path=Path(home, "bin"))
    return None if found is None else Path(found).absolute()


def require_nvcc() -> Path:
    if (found := find_nvcc()) is None:
        raise CompilerNotFoundError(
            "nvcc is not on PATH or under CUDA_HOME. Install the CUDA toolkit, which needs no GPU."
        )
    return found


def compile_library(
    source: str, arch: str, output: Path, *, timeout_s: float = DEFAULT_TIMEOUT_S
) -> dict[str, KernelResources]:
    """Write a shared library for `Library` to `output`. To run, it needs only the GPU driver."""
    options = ["-shared", "-Xcompiler=-fPIC", "-cudart=static", "-Xptxas=-v"]
    command = [str(require_nvcc()), f"-arch={arch}", *options, "-o", "output", "program.cu"]
    with tempfile.TemporaryDirectory(prefix="metasched-nvcc-") as name:
        directory = Path(name)
        (directory / "program.cu").write_text(source)
        log = run_compiler(command, directory, timeout_s)
        output.write_bytes((directory / "output").read_bytes())
    return parse_resources(log)


def parse_resources(log: str) -> dict[str, KernelResources]:
    """Read each kernel's resources from the output of `ptxas -v`."""
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    return {
        name: _resources(name, text) for name, text in zip(parts[::2], parts[1::2], strict=True)
    }


def _resources(kernel: str, report: str) -> KernelResources:
    # Functions that the kernel calls have properties too, so look for its own by name.
    frame = re.search(
        rf"Function properties for {kernel}\s+"
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads",
        report,
    )
    registers = re.search(r"Used (\d+) registers", report)
    if frame is None or registers is None:
        raise CompileError(f"cannot read ptxas's report on {kernel}:{report}")
    shared = re.search(r"(\d+) bytes smem", report)
    return KernelResources(
        registers=int(registers[1]),
        spill_store_bytes=int(frame[2]),
        spill_load_bytes=int(frame[3]),
        stack_bytes=int(frame[1]),
        static_shared_bytes=int(shared[1]) if shared else 0,
    )
