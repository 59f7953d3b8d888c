"""Compile a generated .cu file for the emulator, with g++ 12 or later."""

import ctypes
import functools
import hashlib
import re
import shutil
import tempfile
from pathlib import Path

import platformdirs

from ..architecture import compute_capability, max_shared_bytes
from ..library import Library
from ..toolchain import DEFAULT_TIMEOUT_S, CompilerNotFoundError, run_compiler
from .ptx import translated

_INCLUDE = Path(__file__).parent / "include"
_RUNTIME = Path(__file__).parent / "runtime"

_COMMON_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-fno-semantic-interposition",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fsigned-char",
)
# A fortified longjmp refuses to jump between stacks.
_RUNTIME_FLAGS = (*_COMMON_FLAGS, "-O2", "-U_FORTIFY_SOURCE")
_KERNEL_FLAGS = (
    *_COMMON_FLAGS,
    "-O1",
    "-fno-plt",
    "-fno-exceptions",
    "-fsanitize=thread,alignment,bounds,object-size,integer-divide-by-zero",
    "-fno-sanitize-recover=alignment,bounds,object-size,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
    # An accumulator that was never zeroed must not start at zero by luck.
    "-ftrivial-auto-var-init=pattern",
    # A kernel's local arrays have to fit on its fiber's stack of 1 MiB.
    "-Werror=frame-larger-than=900000",
    "-Wno-attributes",
    "-Wno-psabi",
)

_STATIC_SHARED = re.compile(r"__shared__ (?:(?:alignas|__align__)\(\d+\) )?(.+?) (\w+)\[(\d+)\];")
_DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?(.+?) (\w+)\[\];")


def load(source: str, arch: str, *, timeout_s: float = DEFAULT_TIMEOUT_S) -> Library:
    """Compile `source` and load it, on an emulated device with the limits of `arch`."""
    with tempfile.TemporaryDirectory(prefix="metasched-emulator-") as directory:
        output = Path(directory, "program.so")
        return Library(compile_library(source, arch, output, timeout_s=timeout_s))


def compile_library(
    source: str, arch: str, output: Path, *, timeout_s: float = DEFAULT_TIMEOUT_S
) -> Path:
    """Write a shared library to `output`. It depends on the user's cache, so do not ship it."""
    major, minor = compute_capability(arch)
    fields = f"{major}, {minor}, {max_shared_bytes(arch)}, {int(arch == 'sm_90a')}"
    device = f"const emulator::Device emulator::device{{{fields}}};"
    runtime = _cached_runtime()
    with tempfile.TemporaryDirectory(prefix="metasched-emulator-") as name:
        directory = Path(name)
        (directory / "program.cu").write_text(f"{_redirect_shared(translated(source))}\n{device}\n")
        command: list[str | Path] = [require_compiler(), *_KERNEL_FLAGS, f"-I{_INCLUDE}"]
        command += ["-include", runtime / "prelude.h", "-xc++", "program.cu", "-xnone"]
        # The default libraries would bring in the sanitizers' own runtimes.
        command += ["-shared", "-nodefaultlibs", runtime / "runtime.so", "-lm", "-lc", "-lgcc"]
        run_compiler([*command, "-Wl,-z,defs", "-o", output.absolute()], directory, timeout_s)
    return output


def bank_conflicts(*, counts_all: bool = False) -> int:
    """A running count of the extra passes over shared memory that `ldmatrix` would have taken.

    With `counts_all`, a thread's own loads and stores count too until the next call, which is slow.
    """
    count = ctypes.CDLL(str(_cached_runtime() / "runtime.so")).emulator_bank_conflicts
    count.restype = ctypes.c_uint64
    return int(count(counts_all))


def borrow(address: int, nbytes: int) -> None:
    """Let kernels use host memory as if it were the device's."""
    runtime = ctypes.CDLL(str(_cached_runtime() / "runtime.so"))
    runtime.emulator_borrow(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))


def _redirect_shared(source: str) -> str:
    """Have the runtime allocate shared arrays, so that it knows their names and bounds."""
    source = _DYNAMIC_SHARED.sub(r"auto* \2 = (\1*)emulator::dynamic_shared();", source)
    return _STATIC_SHARED.sub(
        r'auto* \2 = (\1*)emulator::static_shared("\2", sizeof(\1[\3]));', source
    )


def require_compiler() -> Path:
    found = shutil.which("g++")
    if found is None:
        raise CompilerNotFoundError("the CUDA emulator needs g++ 12 or later on PATH. Install it.")
    return Path(found).absolute()


@functools.cache
def _runtime_key() -> str:
    version = run_compiler([require_compiler(), "-v"], Path(tempfile.gettempdir()))
    digest = hashlib.sha256(repr((version, _RUNTIME_FLAGS, _KERNEL_FLAGS)).encode())
    for path in sorted([*_INCLUDE.iterdir(), *_RUNTIME.iterdir()]):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _cached_runtime() -> Path:
    """Return a directory with runtime.so and the precompiled prelude.h, building it if need be."""
    cached = Path(platformdirs.user_cache_dir("metasched"), "cuda-emulator", _runtime_key())
    if cached.is_dir():
        return cached
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
        staged = Path(scratch, "staged")
        _build_runtime(staged)
        try:
            staged.rename(cached)
        except OSError:
            if not cached.is_dir():  # Otherwise another process was first, with the same files.
                raise
    return cached


def _build_runtime(directory: Path) -> None:
    directory.mkdir()
    compiler = [str(require_compiler()), f"-I{_INCLUDE}"]
    sources = sorted(map(str, _RUNTIME.glob("*.cc")))
    run_compiler([*compiler, *_RUNTIME_FLAGS, "-shared", *sources, "-o", "runtime.so"], directory)
    (directory / "prelude.h").write_text("#include <cuda_runtime.h>\n#include <mma.h>\n")
    run_compiler([*compiler, *_KERNEL_FLAGS, "-xc++-header", "prelude.h"], directory)
