"""What tuning needs to know of this processor, as the operating system reports it."""

import functools
import platform
import subprocess
import sys
from pathlib import Path

from metasched.runtime import host


def model_name() -> str:
    info = _cpuinfo()
    name = info.get("model name") or info.get("CPU part") or _sysctl("machdep.cpu.brand_string")
    return name or platform.processor() or host.machine()


def cache_bytes(level: int) -> int | None:
    """The size of one core's data cache at `level`."""
    if size := _sysctl(f"hw.perflevel0.{'l1d' if level == 1 else 'l2'}cachesize"):
        return int(size) // (1 if level == 1 else int(_sysctl("hw.perflevel0.cpusperl2") or 1))
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(cache / "size")
        is_data = _read(cache / "type") != "Instruction"
        if _read(cache / "level") == str(level) and is_data and size.endswith("K"):
            return int(size[:-1]) << 10
    return None


@functools.cache
def _cpuinfo() -> dict[str, str]:
    first_core = _read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


@functools.cache
def _sysctl(name: str) -> str:
    """Empty but on macOS."""
    if sys.platform != "darwin":
        return ""
    command = "/usr/sbin/sysctl", "-n", name
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
