"""Linking compiled kernels into a shared library, with the system's C compiler."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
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


def link(kernel_object: Path, library: Path, machine: str, *sources: Path) -> None:
    compiler = find_compiler(machine)
    guard = kernel_object.with_name("guard.o")
    guard.write_bytes(_guard_object(compiler))
    # TVM's runtime is found when the library is loaded. Both objects must call this `run`.
    flags = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]
    objects = [kernel_object, guard, *(_compile(compiler, c, c.with_suffix(".o")) for c in sources)]
    # Without debug information, which holds variables' names, equal code makes equal files.
    _run(*compiler, "-shared", "-Wl,-S", *flags, *objects, "-o", library, "-lm")


@functools.cache
def _guard_object(compiler: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        return _compile(compiler, _GUARD, Path(folder, "guard.o")).read_bytes()


def _compile(compiler: tuple[str, ...], source: Path, output: Path) -> Path:
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    _run(*compiler, "-c", "-O2", "-fPIC", *includes, source, "-o", output)
    return output


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MetaschedError(f"{command[0]} ended with status {done.returncode}:\n{done.stderr}")
