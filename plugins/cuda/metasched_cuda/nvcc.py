"""Compile generated CUDA source with nvcc. None of this needs a GPU."""

import functools
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from metasched import MachineError

from .toolchain import (
    DEFAULT_TIMEOUT_S,
    CompileError,
    CompilerNotFoundError,
    CompileTimeout,
    run_compiler,
)

_EMPTY_KERNEL = "#include <mma.h>\n__global__ void nothing() {}\n"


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


@functools.cache
def architectures(nvcc: Path) -> tuple[str, ...]:
    """Those that this nvcc compiles for."""
    try:
        listing = run_compiler([nvcc, "--list-gpu-code"], Path(tempfile.gettempdir()))
    except (CompileError, OSError) as error:
        raise MachineError(f"{nvcc} does not work: {error}") from None
    return tuple(re.findall(r"^sm_\d+$", listing, re.MULTILINE))


def architecture_flag(arch: str) -> str:
    """`-arch` would add PTX for later GPUs, which lack the instructions of such as `sm_90a`."""
    if arch.endswith("a"):
        return f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    return f"-arch={arch}"


def compile_library(
    source: str, arch: str, output: Path, *, timeout_s: float = DEFAULT_TIMEOUT_S
) -> dict[str, KernelResources]:
    """Write a shared library for `Library` to `output`. To run, it needs only the GPU driver.

    It holds machine code for `arch`, and PTX for later GPUs unless `arch` ends in `a`.
    """
    try:
        library, log = _compile(source, arch, timeout_s)
    except CompileTimeout:
        raise
    except (CompileError, CompilerNotFoundError, OSError):
        _require_working(arch)
        raise
    output.write_bytes(library)
    return parse_resources(log)


def _require_working(arch: str) -> None:
    """The source is to blame for a failure only if nvcc can compile another."""
    try:
        _compile(_EMPTY_KERNEL, arch, DEFAULT_TIMEOUT_S)
    except (CompileError, CompilerNotFoundError, OSError) as error:
        raise MachineError(f"nvcc cannot compile an empty kernel for {arch}. {error}") from None


def _compile(source: str, arch: str, timeout_s: float) -> tuple[bytes, str]:
    options = ["-shared", "-Xcompiler=-fPIC", "-cudart=static", "-Xptxas=-v"]
    command = [str(require_nvcc()), architecture_flag(arch), *options, "-o", "output", "program.cu"]
    with tempfile.TemporaryDirectory(prefix="metasched-nvcc-") as name:
        directory = Path(name)
        (directory / "program.cu").write_text(source)
        log = run_compiler(command, directory, timeout_s)
        return (directory / "output").read_bytes(), log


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
