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

from metasched.cpu import host
from metasched.errors import MetaschedError, UsageError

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


def require_compiler(machine: str) -> None:
    compiler = find_compiler(machine)
    try:
        _guard_object(compiler)
    except MetaschedError as error:
        raise UsageError(f"the C compiler does not work. Repair it, or set CC. {error}") from None


def link(objects: Sequence[bytes], library: Path, machine: str) -> None:
    compiler = find_compiler(machine)
    # TVM's runtime is found when the library is loaded. The guard must call this library's `run`.
    flags = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]
    with tempfile.TemporaryDirectory() as folder:
        codes = [*objects, _guard_object(compiler)]
        files = [Path(folder, f"{number}.o") for number in range(len(codes))]
        for file, code in zip(files, codes, strict=True):
            file.write_bytes(code)
        # Without debug information, which holds variables' names, equal code makes equal files.
        _run(*compiler, "-shared", "-Wl,-S", *flags, *files, "-o", library, "-lm")


def compile_c(text: str, machine: str) -> bytes:
    return _compile(find_compiler(machine), text)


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
