"""Compiles the native library into a wheel: the runtime's own, or the tuner's, which carries it."""

import os
import platform
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

if sys.platform not in ("linux", "darwin"):
    sys.exit("metasched runs on Linux and macOS. On Windows, install it in WSL.")

PACKAGE = Path(__file__).with_name("metasched_runtime")
BUILD = runpy.run_path(str(PACKAGE / "native" / "build.py"))
SYSTEM_COMPILER = shlex.split(os.environ.get("CC") or "cc")
# On a machine with no C compiler, pip fetches this one for the build, and then throws it away.
ZIG = [sys.executable, "-m", "ziglang", "cc"]
if sys.platform == "linux":  # So that the library loads on old systems too.
    ZIG += ["-target", f"{platform.machine()}-linux-gnu.2.17"]


class NativeLibrary(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if self._has_compiler else ["ziglang>=0.13"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        library = Path(self._scratch.name, BUILD["NAME"])
        compiler = SYSTEM_COMPILER if self._has_compiler else ZIG
        subprocess.run(BUILD["native_command"](compiler, library), check=True)
        if version == "editable":
            in_place = PACKAGE / "native" / library.name
            in_place.unlink(missing_ok=True)  # A running process may have it mapped.
            in_place.write_bytes(library.read_bytes())
            return
        site = Path(self.config.get("carried-in", ""))
        files = {library: site / PACKAGE.name / "native" / library.name}
        if site.name:
            found = PACKAGE.rglob("*.*")
            sources = (p for p in found if p.suffix != ".pyc" and p.name != library.name)
            files |= {path: site / path.relative_to(PACKAGE.parent) for path in sources}
            pointer = Path(self._scratch.name, "_metasched_carried.pth")
            pointer.write_text(f"{site}\n")  # It puts the folder on sys.path, after site-packages.
            files[pointer] = Path(pointer.name)
        build_data["force_include"] |= {str(source): str(place) for source, place in files.items()}
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}

    @cached_property
    def _has_compiler(self) -> bool:
        probe = [*SYSTEM_COMPILER, "-fsyntax-only", "-x", "c", "-"]
        try:
            subprocess.run(probe, input=b"#include <pthread.h>\n", capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return False
        return True
