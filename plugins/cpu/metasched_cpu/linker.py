"""Linking compiled kernels into a shared library, with the system's C compiler."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tvm_ffi import libinfo

from metasched import MetaschedError, UsageError
from metasched.rules import CpuTarget
from metasched.runtime import NATIVE_LIBRARY, host, native_command

_GUARD = Path(__file__).with_name("guard.c")


def find_compiler(machine: str) -> tuple[str, ...]:
    """The command that compiles C for `machine`. Raises `UsageError` where there is none."""
    if machine != host.machine():
        candidates = [f"{machine}-linux-gnu-gcc"]
        fix = f"Install one (Debian: apt install gcc-{machine.replace('_', '-')}-linux-gnu)."
    else:
        candidates = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
        fix = "Install one (Debian: apt install gcc), or set CC to its path."
    for command in map(shlex.split, candidates):
        if path := shutil.which(command[0]):
            return (path, *command[1:])
    raise UsageError(f"no C compiler for {machine}: looked for {', '.join(candidates)}. {fix}")


def require_compiler(target: CpuTarget) -> None:
    compiler = find_compiler(target.machine)
    try:
        _guard_object(compiler)
    except MetaschedError as error:
        raise UsageError(f"the C compiler does not work. Repair it, or set CC. {error}") from None


def link(objects: Sequence[bytes], library: Path, target: CpuTarget) -> None:
    compiler = find_compiler(target.machine)
    library.write_bytes(_linked(compiler, (*objects, _guard_object(compiler))))


@functools.lru_cache(maxsize=64)
def _linked(compiler: tuple[str, ...], codes: tuple[bytes, ...]) -> bytes:
    """Many candidates lower to the same code."""
    # The library must call its own functions, though others in the process have the same names.
    flags = [] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.o") for number in range(len(codes))]
        for file, code in zip(files, codes, strict=True):
            file.write_bytes(code)
        # Without debug information, which holds variables' names, equal code makes equal files.
        library = Path(folder, "kernel.so")
        command = *compiler, "-shared", "-Wl,-S", *flags, *map(str, files), "-o", str(library)
        try:  # Most kernels call no library, and reading the system's is most of a link's time.
            _run(*command, "-nostdlib", "-fno-use-linker-plugin", "-Wl,-z,defs")
        except MetaschedError:
            _run(*command, "-lm")
        return library.read_bytes()


def compile_c(text: str, machine: str) -> bytes:
    return _compile(find_compiler(machine), text)


@functools.cache
def native_library(machine: str) -> bytes:
    """The runtime's, for C programs to load from an artifact's folder."""
    if machine == host.machine():
        return NATIVE_LIBRARY.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, NATIVE_LIBRARY.name)
        _run(*native_command(find_compiler(machine), library, "linux"))
        return library.read_bytes()


@functools.cache
def _guard_object(compiler: tuple[str, ...]) -> bytes:
    return _compile(compiler, _GUARD.read_text())


def _compile(compiler: tuple[str, ...], text: str) -> bytes:
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "glue.c"), Path(folder, "glue.o")
        source.write_text(text)
        _run(*compiler, "-c", "-O2", "-fPIC", *includes, source, "-o", output)
        return output.read_bytes()


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MetaschedError(f"{command[0]} ended with status {done.returncode}:\n{done.stderr}")
