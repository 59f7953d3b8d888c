"""An artifact's object files: its kernels, and the C that runs its call table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final

from metasched.backends import Compiled, Entry, call_table

from . import linker

_FUNCTIONS: Final = ("run", "prepare")


def object_name(function: str) -> str:
    return f"{function}.o"


def objects(kernels: Sequence[Compiled], entries: Sequence[Entry], machine: str) -> list[bytes]:
    called = sorted({(step.kernel, entry.function) for entry in entries for step in entry.steps})
    symbols = {(n, function): f"task{n:05}_{function}" for n, function in called}
    codes = [
        # The new symbol is as long as the old, so nothing moves.
        kernels[n]
        .files[object_name(function)]
        .read_bytes()
        .replace(f"__tvm_ffi_{function}\0".encode(), f"{symbol}\0".encode())
        for (n, function), symbol in symbols.items()
    ]
    rows = (
        f"{{{', '.join(symbols.get((n, function), 'NULL') for function in _FUNCTIONS)}}}"
        for n in range(len(kernels))
    )
    lines = [
        *(f"#include <{name}.h>" for name in ("stddef", "stdint", "string", "tvm/ffi/c_api")),
        call_table([kernel.signature for kernel in kernels], entries),
        f"#define HAS_PREPARE {int(entries[-1].function == 'prepare')}",
        *(f"__typeof__(*(TVMFFISafeCallType)0) {symbol};" for symbol in symbols.values()),
        f"static const TVMFFISafeCallType kernels[][2] = {{{', '.join(rows)}}};",
        Path(__file__).with_name("entry.h").read_text(),
    ]
    return [*codes, linker.compile_c("\n".join(lines), machine)]
