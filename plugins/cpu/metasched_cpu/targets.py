"""Describing processors, to rules as a `CpuTarget` and to LLVM as a TVM target."""

import functools

import tvm
from tvm.target import codegen

from metasched import UsageError, spelling, unknown
from metasched.rules import CpuTarget
from metasched.runtime import host

from . import hardware

_BASELINE = {"x86_64": "x86-64", "aarch64": "generic"}
_LEVELS = {"x86_64": ("x86-64-v4", "x86-64-v3", "x86-64-v2"), "aarch64": ()}
# LLVM would use these by itself. An artifact cannot name them, so no host could refuse it.
_UNLISTED = (
    "avxifma avxneconvert avxvnniint8 avxvnniint16 avx10.1 avx10.2 movrs egpr push2pop2 ppx ndd "
    "ccmp nf cf zu complxnum fptoint sha3 cssc mops sme sve2p1 faminmax cmpbr"
)
_ALIASES = ("apple-m1", "apple-m2", "apple-m3")  # LLVM knows these, and does not list them.
_GRANTED = ("amx-bf16", "amx-int8")
# Ordering the accesses of one long block is quadratic, and took LLVM seconds for some programs.
_LLVM_OPTIONS = ["-dag-maps-huge-region:uint=200"]


def describe(arch: str | None, threads: int | None) -> CpuTarget:
    """The processor that LLVM calls `arch`, or with None this machine's."""
    if arch is None or arch.lower() in ("native", "host"):
        machine = host.machine()
        arch, features = _this_processor(machine)
    else:
        machine, arch = _named(arch)
        features = _features(machine, arch)
    is_runnable = host.obstacle(machine, arch, features) is None
    caches = {f"l{level}_bytes": hardware.cache_bytes(level) for level in (1, 2) if is_runnable}
    return CpuTarget(
        arch=arch,
        machine=machine,
        features=tuple(sorted(features)),
        granted_features=tuple(x for x in _GRANTED if x in _reported(machine, arch)),
        device=hardware.model_name(),
        threads=threads or host.cores(),
        keeps_threads=bool(threads),
        most_threads=max(threads or host.cores(), CpuTarget.most_threads),
        **{name: size for name, size in caches.items() if size},  # type: ignore[arg-type]
    )


@functools.cache
def for_llvm(target: CpuTarget) -> tvm.target.Target:
    implied = _features(target.machine, target.arch)
    implied |= _reported(target.machine, target.arch).intersection(_UNLISTED.split())
    changes = [f"+{name}" for name in target.features if name not in implied]
    changes += [f"-{name}" for name in sorted(implied.difference(target.features))]
    config = _config(target.machine, target.arch)
    return tvm.target.Target({**config, "mattr": changes, "cl-opt": _LLVM_OPTIONS})


def _this_processor(machine: str) -> tuple[str, frozenset[str]]:
    """LLVM's name for it, and its features."""
    if machine not in _BASELINE:
        raise UsageError(f"metasched runs on x86_64 and aarch64, and this is {machine}.")
    arch = str(codegen.llvm_get_system_cpu())
    if arch in ("generic", _BASELINE[machine]):  # It is newer than LLVM, or its model is hidden.
        present = host.features()
        levels = (name for name in _LEVELS[machine] if _features(machine, name) <= present)
        arch = next(levels, _BASELINE[machine])
        return arch, present
    # A virtual machine can mask what the model's name promises.
    return arch, _features(machine, arch) & host.features()


def _named(arch: str) -> tuple[str, str]:
    """The machine of the processor `arch`, and LLVM's spelling of it."""
    known = {
        str(name): machine
        for machine in sorted(_BASELINE, key=lambda machine: machine == host.machine())
        for name in codegen.llvm_get_cpu_archlist(_tvm_target(machine, _BASELINE[machine]))
    }
    known |= dict.fromkeys(_ALIASES, "aarch64")
    # LLVM has aliases such as skylake_avx512, which would split one processor's records in two.
    arch = arch if arch in known else spelling(arch, (name for name in known if "_" not in name))
    if arch not in known:
        raise UsageError(f"--target: {unknown('processor', arch, known)}")
    machine = known[arch]
    if machine == "x86_64" and "64bit" not in codegen.llvm_get_cpu_features(
        _tvm_target(machine, arch)
    ):
        raise UsageError(f"--target: '{arch}' is a 32-bit processor. Try cpu:x86-64.")
    return machine, arch


def _features(machine: str, arch: str) -> frozenset[str]:
    return _reported(machine, arch).intersection(host.FEATURE_FLAGS)


@functools.cache
def _reported(machine: str, arch: str) -> frozenset[str]:
    return frozenset(map(str, codegen.llvm_get_cpu_features(_tvm_target(machine, arch))))


def _tvm_target(machine: str, arch: str) -> tvm.target.Target:
    return tvm.target.Target(_config(machine, arch))


def _config(machine: str, arch: str) -> dict[str, str]:
    native = machine == host.machine()
    triple = str(codegen.llvm_get_system_triple()) if native else f"{machine}-linux-gnu"
    return {"kind": "llvm", "mcpu": arch, "mtriple": triple}
