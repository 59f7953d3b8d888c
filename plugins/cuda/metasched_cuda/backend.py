"""The `cuda` back end."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tvm import tirx

from metasched import MetaschedError, UsageError, Workload
from metasched.backends import WEIGHTS, Backend, Compiled, Entry, Executable, Signature, Staged
from metasched.rules import Reject, Target

from . import driver, emulator, nvcc
from .architecture import UNNAMED_DEVICE, CudaTarget, describe
from .binding import PLAIN
from .executable import CudaEntry, CudaExecutable
from .host import render
from .loading import open_library
from .lowering import LoweringError, UnboundLoopError, lower, lower_linked
from .module import CudaModule, entry_name
from .toolchain import CompileError, CompilerNotFoundError

LIBRARY = "kernel.so"
SOURCE = "kernel.cu"


class CudaBackend(Backend):
    name = "cuda"
    source_suffix = ".cu"
    saves_launches = extends_caches = True
    offset_multiple = 16  # The widest access.
    startup_seconds = 15.0  # A fresh worker has to make a context.
    runtime_bytes = 1 << 40  # The driver maps far more than it touches, so no limit is useful.

    def target(self, arch: str | None, threads: int | None) -> CudaTarget:
        """`sm_90`, or `sm_90@NAME` for the records of a GPU that is elsewhere."""
        gpu = driver.local_gpu()
        if arch is not None:
            arch, _, name = arch.partition("@")
            arch = re.sub(r"^(sm)?[-_ ]?(?=\d)", "sm_", arch.lower().replace(".", ""))
            arch = re.sub(r"(?<=\d)a$", "", arch)  # A kernel gets that letter if it needs it.
            return describe(
                arch, name or (gpu.name if gpu and gpu.arch == arch else UNNAMED_DEVICE)
            )
        if gpu is None:
            raise UsageError(
                f"this machine has {driver.absence()}, so the architecture is unknown. "
                "Name one, as in --target cuda:sm_90."
            )
        return describe(gpu.arch, gpu.name)

    def require_toolchain(self, target: Target) -> None:
        try:
            if _cuda(target).is_emulated:
                emulator.require_compiler()
            elif target.arch not in (known := nvcc.architectures(path := nvcc.require_nvcc())):
                raise UsageError(
                    f"{path} cannot compile for {target.arch}, only for {', '.join(known)}. "
                    "Install a CUDA toolkit that can."
                )
        except CompilerNotFoundError as error:
            raise UsageError(str(error)) from None

    def why_cannot_run(self, target: Target) -> str | None:
        gpu = driver.local_gpu()
        if _cuda(target).is_emulated:
            return "the emulator checks results and cannot time them"
        if gpu is None:
            return f"this machine has {driver.absence()} ('metasched bundle' measures on another)"
        if (gpu.arch, gpu.name) != (target.arch, target.device):
            return f"this machine's GPU is another: {gpu}"
        return None

    def units(self) -> list[str]:
        return [f"gpu {gpu.uuid}"] if (gpu := driver.local_gpu()) else []

    def check_target(self, target: Target) -> Target:
        return dataclasses.replace(_cuda(target), is_emulated=True)

    def plain_program(self, workload: Workload, target: Target) -> tirx.PrimFunc:
        return PLAIN.run(workload, target).func

    def source(self, staged: Staged, target: Target) -> str:
        with _lowering():
            return render(lower(staged.module, target.arch))

    def build(self, staged: Staged, target: Target, folder: Path) -> None:
        with _lowering():
            _compile(lower(staged.module, target.arch), _cuda(target), folder)

    def open(
        self, files: Mapping[str, Path], signature: Signature, target: Mapping[str, Any]
    ) -> Executable:
        return CudaExecutable(open_library(files[LIBRARY], target), signature)

    def link(
        self, kernels: Sequence[Compiled], entries: Sequence[Entry], target: Target, folder: Path
    ) -> None:
        with _lowering():
            _compile(lower_linked(kernels, entries, target.arch), _cuda(target), folder)

    def open_linked(
        self, files: Mapping[str, Path], signatures: Sequence[Signature], target: Mapping[str, Any]
    ) -> Sequence[Executable]:
        owned = open_library(files[LIBRARY], target)
        weights = owned.library.upload(np.fromfile(files[WEIGHTS], np.uint8))
        return [CudaEntry(owned, s, entry_name(n), weights) for n, s in enumerate(signatures)]


def _compile(program: CudaModule, target: CudaTarget, folder: Path) -> None:
    source = render(program)
    (folder / SOURCE).write_text(source)
    try:
        if target.is_emulated:
            emulator.compile_library(source, program.arch, folder / LIBRARY)
        else:
            resources = nvcc.compile_library(source, program.arch, folder / LIBRARY)
            require_fit(program, resources, target)
    except CompileError as error:
        raise MetaschedError(str(error)) from None


def require_fit(
    program: CudaModule, kernels: Mapping[str, nvcc.KernelResources], target: CudaTarget
) -> None:
    """Raise `Reject` if what ptxas made spills, or could not be launched."""
    for launch in (launch for function in program.functions for launch in function.launches):
        used, (x, y, z) = kernels[launch.kernel], launch.block
        if used.spill_store_bytes:
            raise Reject("nvcc: a kernel spills registers")
        if used.registers > target.thread_registers(x * y * z):
            raise Reject("nvcc: a block needs more registers than there are")
        if used.static_shared_bytes + launch.dynamic_shared_bytes > target.max_shared_bytes:
            raise Reject("nvcc: a block needs more shared memory than there is")


@contextlib.contextmanager
def _lowering() -> Iterator[None]:
    try:
        yield
    except UnboundLoopError:
        raise Reject("part of the program is bound to no thread: use bind-threads") from None
    except LoweringError as error:
        raise MetaschedError(str(error)) from None


def _cuda(target: Target) -> CudaTarget:
    assert isinstance(target, CudaTarget)
    return target
