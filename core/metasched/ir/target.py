"""The hardware that a kernel is made for."""

import hashlib
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Target:
    """What every target has. A back end adds what its rules need to know."""

    kind: str
    """The back end's name, such as `cpu` or `cuda`."""
    arch: str
    device: str
    """The model of the device that timings come from."""
    threads: int = 1

    @property
    def key(self) -> str:
        """Records are shared only between targets with the same key."""
        return f"{self}|{self.device}|{self.threads}"

    @property
    def description(self) -> str:
        """For people, all that `key` tells apart."""
        return f"{self} ({self.device})"

    def __str__(self) -> str:
        return f"{self.kind}:{self.arch}"


@dataclass(frozen=True, kw_only=True)
class CpuTarget(Target):
    """A processor. `arch` is LLVM's name for it."""

    PREFETCH: ClassVar[str] = "metasched.prefetch"
    """Annotates a loop that rereads one stretch of an operand: fetch the next meanwhile."""
    HAS_FEATURE: ClassVar[str] = "metasched.has_feature"
    """An external function of a feature's name, for an intrinsic's `if`. Lowering decides it."""

    kind: str = "cpu"
    machine: str
    """`x86_64` or `aarch64`."""
    features: tuple[str, ...]
    """The instruction set extensions that code may use, by their LLVM names."""
    granted_features: tuple[str, ...] = ()
    """Further ones, which code must ask the system for as it runs, and do without if refused."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    keeps_threads: bool = field(default=True, compare=False)
    """Whether `threads` was asked for. If not, an artifact takes its count from where it runs."""
    most_threads: int = 64
    """Kernels are timed on `threads`, and should have pieces for this many: a loader may choose."""

    @property
    def key(self) -> str:
        # A virtual machine can mask features, so the names alone do not identify the processor.
        return f"{super().key}|{hashlib.sha256(repr(self.features).encode()).hexdigest()[:8]}"

    @property
    def description(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self} ({self.device}, {len(self.features)} extensions), {threads}"

    @property
    def vector_bits(self) -> int:
        return 512 if "avx512f" in self.features else 256 if "avx" in self.features else 128

    @property
    def vector_registers(self) -> int:
        return 32 if "avx512f" in self.features or self.machine == "aarch64" else 16

    def lanes(self, dtype: str) -> int:
        """How many elements of `dtype` one vector register holds."""
        return self.vector_bits // (8 * np.dtype(dtype).itemsize)


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    """A GPU: blocks of threads, which run in warps and share a small memory."""

    VECTOR_ACCESSES: ClassVar[str] = "metasched.vector_accesses"
    """Annotates a short loop: unroll it, and load and store its consecutive elements as vectors."""
    FETCH_AHEAD: ClassVar[str] = "cuda.async_stages"
    """Annotates a loop that fills shared tiles, with how many iterations' to hold at once."""
    SOFTMAX_WEIGHT: ClassVar[str] = "metasched.softmax_weight"
    """An external function: float32 `exp(x - top)` for `x <= top`, to within 2e-7 of 1."""

    multiprocessors: int
    """How many blocks it takes to occupy a large device of this architecture."""
    max_shared_bytes: int
    """For one block, the scopes `shared` and `shared.dyn` together."""
    max_static_shared_bytes: int = 48 << 10
    """For one block, the scope `shared`."""
    warp_size: int = 32
    max_block_threads: int = 1024
    block_registers: int = 64 << 10
    max_thread_registers: int = 255
    matrix_types: tuple[str, ...] = ()
    """The operand types that its matrix units multiply."""
    fetches_ahead: bool = False
    """Whether it can carry out `FETCH_AHEAD`."""

    def thread_registers(self, threads: int) -> int:
        """How many 32-bit registers each thread may have, in a block of `threads`."""
        group = 4 * self.warp_size  # Registers are dealt to four warps at a time, in eights.
        share = self.block_registers // (-(-threads // group) * group) // 8 * 8
        return min(self.max_thread_registers, share)
