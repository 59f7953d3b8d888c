"""Asking the CUDA driver about the GPU.

Run as a script, it describes the first GPU as JSON. A process that has initialised CUDA cannot hand
the GPU to its forks, so `local_gpu` asks in a process of its own.
"""

import ctypes
import functools
import json
import subprocess
import sys
from typing import NamedTuple
from uuid import UUID

DRIVER = "libcuda.so.1"
_COMPUTE_CAPABILITY = (75, 76)  # The attributes for its major and its minor number.
_ABSENT = (34, 100)  # The toolkit's stub of a driver, and a driver with no device.
_NO_GPU = "no GPU"


class Gpu(NamedTuple):
    arch: str
    name: str
    uuid: str
    """The same in every container, unlike its number. A MIG instance has one of its own."""

    def __str__(self) -> str:
        return f"{self.name} (cuda:{self.arch})"


class DriverError(OSError):
    """Its `errno` is a CUresult, and its `strerror` the driver's words for that."""


def local_gpu() -> Gpu | None:
    """The GPU that kernels would run on. CUDA_VISIBLE_DEVICES chooses it."""
    found = _probe(DRIVER)
    return found if isinstance(found, Gpu) else None


def absence() -> str:
    """Where there is no `local_gpu`: what the machine has instead, as in "no GPU"."""
    found = _probe(DRIVER)
    return found if isinstance(found, str) else _NO_GPU


@functools.cache
def hold_context() -> None:
    """Keep the GPU's context for the life of the process. Else it goes with each closed kernel.

    A caller that has a context has chosen its GPU, and should get none on another.
    """
    driver, context = _Driver(DRIVER), ctypes.c_void_p()
    driver.call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), driver.device)


@functools.cache
def _probe(library: str) -> Gpu | str:
    command = [sys.executable, "-I", "-S", __file__, library]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode:
        return f"a CUDA driver that crashed (exit code {probe.returncode})"
    found = json.loads(probe.stdout.splitlines()[-1])
    return found if isinstance(found, str) else Gpu(*found)


class _Driver:
    def __init__(self, library: str) -> None:
        self._dll, self.device = ctypes.CDLL(library), ctypes.c_int()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(self.device), 0)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._dll, function)(*arguments):
            text = ctypes.c_char_p()
            self._dll.cuGetErrorString(status, ctypes.byref(text))
            raise DriverError(status, f"error {status}: {(text.value or b'unknown').decode()}")

    def describe(self) -> Gpu:
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        self.call("cuDeviceGetName", name, len(name), self.device)
        self.call("cuDeviceGetUuid_v2", uuid, self.device)
        number, arch = ctypes.c_int(), "sm_"
        for attribute in _COMPUTE_CAPABILITY:
            self.call("cuDeviceGetAttribute", ctypes.byref(number), attribute, self.device)
            arch += str(number.value)
        return Gpu(arch, name.value.decode(), str(UUID(bytes=uuid.raw)))


def _find(library: str) -> Gpu | str:
    try:
        return _Driver(library).describe()
    except DriverError as error:
        return _NO_GPU if error.errno in _ABSENT else f"a CUDA driver that gives {error.strerror}"
    except AttributeError as error:
        return f"a CUDA driver that is too old ({error})"
    except OSError:
        return _NO_GPU


if __name__ == "__main__":
    print(json.dumps(_find(sys.argv[1])))
