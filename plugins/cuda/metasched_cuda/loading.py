"""Opening a built library, or saying why this machine's GPU cannot run it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metasched import ArtifactError, MachineError

from . import driver
from .architecture import compute_capability
from .library import CudaError
from .runs import OwnedLibrary


class UnfitGpu(ArtifactError, MachineError):
    """To `load`, the artifact cannot run here. To a search, no kernel is to blame."""


def open_library(path: Path, target: Mapping[str, Any]) -> OwnedLibrary:
    if target["is_emulated"]:
        return OwnedLibrary(path)
    gpu, arch = driver.local_gpu(), target["arch"]
    if gpu is None or compute_capability(gpu.arch) < compute_capability(arch):
        raise UnfitGpu(
            f"this kernel is for cuda:{arch}, and this machine has {gpu or driver.absence()}. "
            "Load it on a machine with that GPU."
        )
    try:
        driver.hold_context()
    except driver.DriverError as error:
        raise UnfitGpu(
            f"cannot use {gpu}: the CUDA driver gives {error.strerror}. Another process may have "
            "taken its memory, or the whole GPU in exclusive-process mode."
        ) from None
    owned = OwnedLibrary(path)
    if gpu.arch != arch and owned.library.arch == f"{arch}a":
        raise UnfitGpu(
            f"this kernel uses the instructions of cuda:{arch}a, which {gpu} does not have. "
            f"Build it with --target cuda:{gpu.arch}."
        )
    if gpu.arch != arch:
        # The driver compiles the embedded PTX, unless it is older than the nvcc that wrote that.
        # And a later GPU may have less shared memory, as sm_86 has than sm_80.
        try:
            owned.library.set_up()
        except (CudaError, MachineError) as error:
            raise UnfitGpu(
                f"this kernel is for cuda:{arch}, and {gpu} cannot load it. "
                f"Build it with --target cuda:{gpu.arch}.\n{error}"
            ) from None
    return owned
