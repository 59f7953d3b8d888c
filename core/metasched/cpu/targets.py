"""Describing processors, to rules as a `CpuTarget` and to LLVM as a TVM target."""

import functools

import tvm
from tvm.target import codegen

from metasched.cpu import host
from metasched.errors import UsageError, unknown
from metasched.ir.target import CpuTarget

_BASELINE = {"x86_64": "x86-64", "aarch64": "generic"}
# Ordering the accesses of one long block is quadratic, and took LLVM seconds for some programs.
_LLVM_OPTIONS = ["-dag-maps-huge-region:uint=200"]


def describe(arch: str | None, threads: int | None) -> CpuTarget:
    """The processor that LLVM calls `arch`, or with None this machine's."""
    if arch is None or arch == "native":
        machine, arch = host.machine(), str(codegen.llvm_get_system_cpu())
        if machine not in _BASELINE:
            raise UsageError(f"metasched runs on x86_64 and aarch64, and this is {machine}.")
        arch = _BASELINE[machine] if arch == "generic" else arch
        # A virtual machine can mask what the model's name promises.
        features = _features(machine, arch) - set(host.missing_features(_features(machine, arch)))
    else:
        machine = _machine_of(arch)
        features = _features(machine, arch)
    is_runnable = host.obstacle(machine, arch, features) is None
    caches = {f"l{level}_bytes": host.cache_bytes(level) for level in (1, 2) if is_runnable}
    return CpuTarget(
        arch=arch,
        machine=machine,
        features=tuple(sorted(features)),
        device=host.model_name(),
        threads=threads or host.cores(),
        **{name: size for name, size in caches.items() if size},  # type: ignore[arg-type]
    )


@functools.cache
def for_llvm(target: CpuTarget) -> tvm.target.Target:
    masked = sorted(_features(target.machine, target.arch).difference(target.features))
    config = _config(target.machine, target.arch)
    options = {"mattr": [f"-{name}" for name in masked], "cl-opt": _LLVM_OPTIONS}
    return tvm.target.Target({**config, **options})


def _machine_of(arch: str) -> str:
    known = {
        str(name): machine
        for machine in sorted(_BASELINE, key=lambda machine: machine == host.machine())
        for name in codegen.llvm_get_cpu_archlist(_tvm_target(machine, _BASELINE[machine]))
    }
    if arch not in known:
        raise UsageError(f"--target: {unknown('processor', arch, known)}")
    machine = known[arch]
    if machine == "x86_64" and "64bit" not in codegen.llvm_get_cpu_features(
        _tvm_target(machine, arch)
    ):
        raise UsageError(f"--target: '{arch}' is a 32-bit processor. Try cpu:x86-64.")
    return machine


@functools.cache
def _features(machine: str, arch: str) -> frozenset[str]:
    reported = codegen.llvm_get_cpu_features(_tvm_target(machine, arch))
    return frozenset(map(str, reported)).intersection(host.FEATURE_FLAGS)


def _tvm_target(machine: str, arch: str) -> tvm.target.Target:
    return tvm.target.Target(_config(machine, arch))


def _config(machine: str, arch: str) -> dict[str, str]:
    native = machine == host.machine()
    triple = str(codegen.llvm_get_system_triple()) if native else f"{machine}-linux-gnu"
    return {"kind": "llvm", "mcpu": arch, "mtriple": triple}
