"""What differs between GPU architectures."""

import re
from dataclasses import dataclass

from metasched import UsageError
from metasched.rules import GpuTarget

from . import nvcc

_TURING = ("float16", "int8", "uint8")
_AMPERE = (*_TURING, "bfloat16")

# Multiprocessors of a large device, KiB of shared memory that a block may ask for, WMMA's types.
_ARCHITECTURES = {
    "sm_70": (80, 96, ("float16",)),
    "sm_75": (40, 64, _TURING),
    "sm_80": (108, 163, _AMPERE),
    "sm_86": (84, 99, _AMPERE),
    "sm_87": (16, 163, _AMPERE),
    "sm_89": (128, 99, _AMPERE),
    "sm_90": (132, 227, _AMPERE),
    "sm_100": (148, 227, _AMPERE),
    "sm_103": (148, 227, _AMPERE),
    "sm_110": (20, 227, _AMPERE),
    "sm_120": (170, 99, _AMPERE),
    "sm_121": (48, 99, _AMPERE),
}
_MODEST = "sm_86"
"""No later GPU offers less. Its limits serve for the later ones that only nvcc knows."""
UNNAMED_DEVICE = "unnamed"
AMPERE = (8, 0)


@dataclass(frozen=True, kw_only=True)
class CudaTarget(GpuTarget):
    kind: str = "cuda"
    is_emulated: bool = False
    """Its code runs on the CPU, where it can be checked and cannot be timed."""

    def __str__(self) -> str:
        return super().__str__() + " (emulated on the CPU)" * self.is_emulated


def describe(arch: str, device: str = UNNAMED_DEVICE) -> CudaTarget:
    if arch not in _ARCHITECTURES and arch not in (known := _known()):
        raise UsageError(
            f"--target: unknown CUDA architecture '{arch}'. Choose from: {', '.join(known)}."
        )
    multiprocessors, shared_kib, matrix_types = _ARCHITECTURES.get(arch, _ARCHITECTURES[_MODEST])
    return CudaTarget(
        arch=arch,
        device=device,
        multiprocessors=multiprocessors,
        max_shared_bytes=shared_kib << 10,
        matrix_types=matrix_types,
        fetches_ahead=compute_capability(arch) >= AMPERE,
    )


def _known() -> list[str]:
    listed = nvcc.architectures(path) if (path := nvcc.find_nvcc()) else ()
    later = (arch for arch in listed if compute_capability(arch) > compute_capability(_MODEST))
    return sorted({*_ARCHITECTURES, *later}, key=compute_capability)


def compute_capability(arch: str) -> tuple[int, int]:
    """Return (9, 0) for "sm_90" or "sm_90a"."""
    match = re.fullmatch(r"sm_(\d+)(\d)[af]?", arch)
    if match is None:
        raise ValueError(f"expected a CUDA architecture such as 'sm_90', got {arch!r}")
    return int(match[1]), int(match[2])


def max_shared_bytes(arch: str) -> int:
    """Return the static plus dynamic shared memory that a block may use once it has opted in."""
    return describe(arch.rstrip("af")).max_shared_bytes
