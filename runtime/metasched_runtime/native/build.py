"""How the native library is compiled: for a wheel, and for another processor's artifact."""

import sys
from collections.abc import Sequence
from pathlib import Path

NAME = "libmetasched.so.1"
"""Also its soname, by which a process finds the copy that it has already loaded."""

FOLDER = Path(__file__).parent
NATIVE_LIBRARY = FOLDER / NAME
"""The library with the thread pool, for this machine. An artifact holds a copy for C programs."""
C_HEADER = FOLDER.with_name("metasched.h")
"""What C programs include to call an artifact, which holds a copy."""


def native_command(compiler: Sequence[str], library: Path, system: str = sys.platform) -> list[str]:
    """What compiles the native library, as for another processor."""
    naming = "-install_name" if system == "darwin" else "-soname"
    flags = ["-shared", "-fPIC", "-O2", "-s", "-fvisibility=hidden", f"-Wl,{naming},{NAME}"]
    sources = map(str, sorted(FOLDER.glob("*.c")))
    return [*compiler, *flags, *sources, "-o", str(library), "-pthread", "-ldl"]
