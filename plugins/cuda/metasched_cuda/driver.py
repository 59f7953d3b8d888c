"""Asking the CUDA driver about the GPU. This has met only a mock of the driver.

Run as a script, it prints the first GPU's architecture and name. A process that has initialised
CUDA cannot hand the GPU to its forks, so `local_gpu` asks in a process of its own.
"""

import ctypes
import functools
import subprocess
import sys
from typing import NamedTuple

_DRIVER = "libcuda.so.1"
_COMPUTE_CAPABILITY = (75, 76)  # The attributes for its major and its minor number.


class Gpu(NamedTuple):
    arch: str
    name: str


@functools.cache
def local_gpu() -> Gpu | None:
    """The GPU that kernels would run on. CUDA_VISIBLE_DEVICES chooses it."""
    probe = subprocess.run([sys.executable, "-I", "-S", __file__], capture_output=True, text=True)
    arch, _, name = probe.stdout.strip().partition(" ")
    return Gpu(arch, name) if probe.returncode == 0 else None


@functools.cache
def hold_context() -> None:
    """Keep the GPU's context for the life of the process. Else it goes with each closed kernel."""
    driver, device = _open()
    _check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device))


def _open() -> tuple[ctypes.CDLL, ctypes.c_int]:
    driver, device = ctypes.CDLL(_DRIVER), ctypes.c_int()
    _check(driver.cuInit(0))
    _check(driver.cuDeviceGet(ctypes.byref(device), 0))
    return driver, device


def _check(status: int) -> None:
    if status:
        raise OSError(f"the CUDA driver gave error {status}")


def _describe() -> str:
    driver, device = _open()
    name, number, arch = ctypes.create_string_buffer(256), ctypes.c_int(), "sm_"
    _check(driver.cuDeviceGetName(name, len(name), device))
    for attribute in _COMPUTE_CAPABILITY:
        _check(driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device))
        arch += str(number.value)
    return f"{arch} {name.value.decode()}"


if __name__ == "__main__":
    print(_describe())
