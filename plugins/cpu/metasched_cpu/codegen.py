"""From lowered functions to machine code, through LLVM."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm_ffi
from tvm import ir, tirx

from metasched.rules import CpuTarget

from .targets import for_llvm


def assembly(module: ir.IRModule, target: CpuTarget) -> str:
    return str(_optimised(module, target).inspect_source("asm"))


def object_code(module: ir.IRModule, target: CpuTarget) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        _optimised(module, target).write_to_file(str(path))
        return path.read_bytes()


def object_for_each_function(module: ir.IRModule, target: CpuTarget) -> dict[str, bytes]:
    """Apart, since most candidates share their `prepare`, and many lower to the same `run`."""
    functions = sorted(module.functions.items(), key=lambda item: item[0].name_hint)
    return {str(name.name_hint): _remembered(_Structure(func), target) for name, func in functions}


@dataclass(frozen=True)
class _Structure:
    """`tvm_ffi.StructuralKey` will not do: lowering leaves free variables, which it tells apart."""

    func: tirx.PrimFunc

    def __hash__(self) -> int:
        return tvm_ffi.structural_hash(self.func, map_free_vars=True)

    def __eq__(self, other: object) -> bool:
        assert isinstance(other, _Structure)
        return tvm_ffi.structural_equal(self.func, other.func, map_free_vars=True)


@functools.lru_cache(maxsize=64)
def _remembered(structure: _Structure, target: CpuTarget) -> bytes:
    return object_code(ir.IRModule.from_expr(structure.func), target)


def _optimised(module: ir.IRModule, target: CpuTarget) -> tvm.runtime.Module:
    return tvm.get_global_func("target.build.llvm")(module, for_llvm(target))
