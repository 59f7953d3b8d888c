"""The `cpu` back end."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from metasched import Workload
from metasched.backends import Backend, Compiled, Entry, Executable, Signature, Staged
from metasched.rules import CpuTarget, Target
from metasched.runtime import LIBRARY, PLAN, CpuExecutable, host, open_linked

from . import codegen, linker, targets
from .entries import object_name, objects
from .for_c import files_for_c
from .lowering import lower
from .peak import peak_program


class CpuBackend(Backend):
    name = "cpu"
    source_suffix = ".s"
    is_host = True
    multiplies_halves = False
    extends_caches = True

    def target(self, arch: str | None, threads: int | None) -> CpuTarget:
        return targets.describe(arch, threads)

    def require_toolchain(self, target: Target) -> None:
        linker.require_compiler(_cpu(target))

    def why_cannot_run(self, target: Target) -> str | None:
        return host.obstacle(_cpu(target).machine, target.arch, _cpu(target).features)

    def check_target(self, target: Target) -> Target:
        return self.target(None, target.threads)

    def peak_program(self, target: Target) -> Workload:
        return peak_program(_cpu(target))

    def cores(self) -> int:
        return host.parallelism()

    def source(self, staged: Staged, target: Target) -> str:
        return codegen.assembly(lower(staged.module, _cpu(target), staged.lowerings), _cpu(target))

    def build(self, staged: Staged, target: Target, folder: Path) -> None:
        module = lower(staged.module, _cpu(target), staged.lowerings, staged.is_trusting)
        codes = codegen.object_for_each_function(module, _cpu(target))
        linker.link(list(codes.values()), folder / LIBRARY, _cpu(target))
        for function, code in codes.items():
            (folder / object_name(function)).write_bytes(code)

    def open(
        self, files: Mapping[str, Path], signature: Signature, target: Mapping[str, Any]
    ) -> Executable:
        return CpuExecutable(files, signature, target)

    def link(
        self, kernels: Sequence[Compiled], entries: Sequence[Entry], target: Target, folder: Path
    ) -> None:
        linker.link(objects(kernels, entries, _cpu(target).machine), folder / LIBRARY, _cpu(target))

    def open_linked(
        self, files: Mapping[str, Path], signatures: Sequence[Signature], target: Mapping[str, Any]
    ) -> Sequence[Executable]:
        return open_linked(files, signatures, target)

    def companions(
        self, signatures: Sequence[Signature], target: Target, files: Mapping[str, tuple[str, int]]
    ) -> Mapping[str, bytes]:
        # Only Python follows a plan.
        return {} if PLAN in files else files_for_c(signatures, _cpu(target), files)

    def checks(self) -> Mapping[str, Callable[[], str]]:
        return {"processor": _describe_processor, "C compiler": _try_compiler}


def _describe_processor() -> str:
    target = targets.describe(None, None)
    return (
        f"{target.device} ({target}), {target.threads} threads, {target.vector_registers} vector "
        f"registers of {target.vector_bits} bits, L1 {target.l1_bytes >> 10} KiB, "
        f"L2 {target.l2_bytes >> 10} KiB"
    )


def _try_compiler() -> str:
    target = targets.describe(None, None)
    linker.require_compiler(target)
    return " ".join(linker.find_compiler(target.machine))


def _cpu(target: Target) -> CpuTarget:
    assert isinstance(target, CpuTarget)
    return target
