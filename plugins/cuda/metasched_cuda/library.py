"""Call a compiled program through its C API.

This file imports only the standard library, so that it can be copied to a machine that has
nothing but Python and nvcc.
"""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import json
import os
import shutil
import struct
import tempfile
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

# Values of cudaError_t. Any other is the fault of the driver or of the device.
_FAULTS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})  # A kernel misbehaved.
_REFUSALS = frozenset({1, 2, 9, 701})  # A bad argument, or more resources than there are.
_OUT_OF_MEMORY = 2

_THREADS_STREAM = 2  # This one handle names another stream in each thread.

STRUCT_FORMATS = {
    "bool": "?", "float16": "e", "float32": "f", "float64": "d",
    "int8": "b", "int16": "h", "int32": "i", "int64": "q",
    "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q",
}  # fmt: skip


class CudaError(RuntimeError):
    """A CUDA call failed. `kind` is the error's name, such as "cudaErrorMemoryAllocation"."""

    @property
    def kind(self) -> str:
        return str(self).partition(":")[0]


class DeviceFault(CudaError):
    """A kernel misbehaved. On a GPU, only a fresh process can use the device afterwards."""


class MachineFault(CudaError):
    """No kernel is to blame: the device is missing, busy or broken, or its driver is too old."""


@dataclass(frozen=True)
class Device:
    """The GPU that a library's kernels run on."""

    name: str
    compute_capability: tuple[int, int]


@dataclass(frozen=True, eq=False)
class DeviceBuffer:
    """Device memory, which lasts until it is freed or the library that allocated it is closed."""

    address: int
    nbytes: int


class Library:
    """A shared library built from a generated .cu file, by nvcc or by the emulator.

    Host memory is any C-contiguous object with the buffer protocol. NumPy does not export
    bfloat16 arrays that way, so pass `array.view("uint16")`.
    """

    def __init__(
        self, path: str | os.PathLike[str], machine_fault: type[Exception] = MachineFault
    ) -> None:
        self._machine_fault = machine_fault
        self._queue: object = None  # The stream of the latest work, or None for our own calls.
        # The loader knows libraries by path, and would return the old code for a rewritten file.
        with tempfile.TemporaryDirectory(prefix="metasched-") as directory:
            self._dll: ctypes.CDLL | None = ctypes.CDLL(os.fspath(shutil.copy(path, directory)))
        self._buffers: set[DeviceBuffer] = set()
        #: Whether it has `enqueue` and `set_up`, which an artifact of format 1 does not.
        self.has_streams = self._has("enqueue")
        #: Such as "sm_90a". None for a library that is too old to say.
        self.arch = self._text("architecture") if self._has("architecture") else None
        #: For each function, its parameters' name, dtype, shape (None for a scalar) and nbytes.
        #: What depends on an open size is text, and is the caller's to get right.
        self.signatures: dict[str, list[dict[str, Any]]] = json.loads(self._text("signatures"))

    def __enter__(self) -> Library:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free this library's device memory and unload it."""
        if self._dll is None:
            return
        # After a fault every call repeats it, and the memory has gone with the context.
        with contextlib.suppress(DeviceFault, self._machine_fault):
            for buffer in list(self._buffers):
                self.free(buffer)
            self._invoke("release")
        _ctypes.dlclose(self._dll._handle)
        self._dll = None

    def device_count(self) -> int:
        """Return the number of GPUs: 0 also where there is no usable driver."""
        count = c_int()
        self._invoke("device_count", byref(count))
        return count.value

    def device(self) -> Device:
        """Describe the GPU in use. CUDA_VISIBLE_DEVICES chooses it."""
        name, major, minor = ctypes.create_string_buffer(256), c_int(), c_int()
        self._invoke("device", name, c_size_t(len(name)), byref(major), byref(minor))
        return Device(name.value.decode(), (major.value, minor.value))

    def set_up(self) -> None:
        """Load every kernel now, which a function otherwise does at its first call."""
        if self.has_streams:
            self._invoke("set_up")

    def allocate(self, nbytes: int) -> DeviceBuffer:
        """Allocate uninitialised device memory."""
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        address = c_void_p()
        self._invoke("allocate", byref(address), c_size_t(nbytes))
        buffer = DeviceBuffer(address.value or 0, nbytes)
        self._buffers.add(buffer)
        return buffer

    def free(self, buffer: DeviceBuffer) -> None:
        """Free a buffer that this library allocated."""
        if buffer not in self._buffers:
            raise ValueError("the buffer is already freed, or belongs to another library")
        self._buffers.remove(buffer)
        self._invoke("free", c_void_p(buffer.address))

    def upload(self, source: Any, into: DeviceBuffer | None = None) -> DeviceBuffer:
        """Copy host memory into a device buffer of the same size, by default a new one."""
        buffer = into or self.allocate(memoryview(source).nbytes)
        view = _bytes_of(source, buffer)
        host = view.tobytes() if view.readonly else _array_over(view)
        self._invoke("copy_to_device", c_void_p(buffer.address), host, c_size_t(buffer.nbytes))
        return buffer

    def duplicate(self, buffer: DeviceBuffer) -> DeviceBuffer:
        """Copy a device buffer into a new one."""
        copy = self.allocate(buffer.nbytes)
        addresses = c_void_p(copy.address), c_void_p(buffer.address)
        self._invoke("copy_on_device", *addresses, c_size_t(buffer.nbytes))
        return copy

    def download(self, buffer: DeviceBuffer, into: Any) -> None:
        """Copy a device buffer into writable host memory of the same size."""
        host = _array_over(_bytes_of(into, buffer))
        self._invoke("copy_to_host", host, c_void_p(buffer.address), c_size_t(buffer.nbytes))

    def call(self, function: str, arguments: Sequence[DeviceBuffer | float]) -> None:
        """Run "prepare" or "run", and wait for it to finish."""
        self._invoke("call", function.encode(), self._pack(function, arguments))

    def enqueue(
        self, function: str, arguments: Sequence[DeviceBuffer | float], stream: int, device: int
    ) -> None:
        """Start a function on a stream of the GPU with that number, and do not wait for it."""
        packed = self._pack(function, arguments)
        self._invoke("enqueue", function.encode(), packed, c_void_p(stream), device, stream=stream)

    def time(
        self,
        function: str,
        arguments: Sequence[DeviceBuffer | float],
        runs: int,
        others: Sequence[Sequence[DeviceBuffer | float]] = (),
    ) -> float:
        """Return the mean seconds of `runs` calls in a row. Call the function first to warm up.

        The calls take turns over `arguments` and the `others`.
        """
        if runs < 1:
            raise ValueError(f"runs must be at least 1, got {runs}")
        milliseconds = c_float()
        packed = [self._pack(function, each) for each in (arguments, *others)[:runs]]
        lists = (c_void_p * len(packed))(*map(ctypes.addressof, packed))
        name = function.encode()
        self._invoke("time_in_turns", name, lists, len(lists), runs, byref(milliseconds))
        return milliseconds.value / 1000 / runs

    def _pack(self, function: str, arguments: Sequence[DeviceBuffer | float]) -> Any:
        if function not in self.signatures:
            raise ValueError(f"no function {function!r}; there are {sorted(self.signatures)}")
        parameters = self.signatures[function]
        if len(arguments) != len(parameters):
            raise TypeError(f"{function} takes {len(parameters)} arguments, got {len(arguments)}")
        return (c_uint64 * len(parameters))(*map(_slot, parameters, arguments))

    def _has(self, name: str) -> bool:
        return hasattr(self._dll, f"metasched_{name}")

    def _symbol(self, name: str) -> Any:
        if self._dll is None:
            raise ValueError("the library is closed")
        return getattr(self._dll, f"metasched_{name}")

    def _text(self, name: str) -> str:
        symbol = self._symbol(name)
        symbol.restype = c_char_p
        return str(symbol(), errors="replace")

    def _invoke(self, name: str, *arguments: Any, stream: int | None = None) -> None:
        # Calls share buffers and workspaces, and nothing else orders the work of two streams.
        queue = (stream, threading.current_thread()) if stream == _THREADS_STREAM else stream
        if queue != self._queue:
            self._check("wait", self._symbol("wait")())
            self._queue = queue
        self._check(name, self._symbol(name)(*arguments))

    def _check(self, name: str, status: int) -> None:
        if not status:
            return
        message = self._text("last_error")
        if status in _FAULTS:
            raise DeviceFault(message)
        # Any kernel would need room for its arguments. Only the workspaces are its own.
        if status in _REFUSALS and (name, status) != ("allocate", _OUT_OF_MEMORY):
            raise CudaError(message)
        raise self._machine_fault(message)


def _slot(parameter: dict[str, Any], argument: DeviceBuffer | float) -> int:
    """Encode one argument as the 8 bytes that the C API takes."""
    name, nbytes = parameter["name"], parameter["nbytes"]
    if parameter["shape"] is None:
        try:
            packed = struct.pack("<" + STRUCT_FORMATS[parameter["dtype"]], argument)
        except (KeyError, struct.error):
            raise TypeError(f"cannot pass {argument!r} as {name}: {parameter['dtype']}") from None
        return int.from_bytes(packed, "little")
    if not isinstance(argument, DeviceBuffer):
        raise TypeError(f"{name} must be a DeviceBuffer, got {type(argument).__name__}")
    if isinstance(nbytes, int) and argument.nbytes != nbytes:
        raise ValueError(f"{name} must have {nbytes} bytes, got {argument.nbytes}")
    return argument.address


def _bytes_of(host: Any, buffer: DeviceBuffer) -> memoryview:
    view = memoryview(host)
    if not view.c_contiguous:
        raise ValueError("host memory must be C-contiguous")
    if view.nbytes != buffer.nbytes:
        raise ValueError(f"{view.nbytes} bytes on the host, but {buffer.nbytes} on the device")
    return view


def _array_over(view: memoryview) -> Any:
    return (ctypes.c_char * view.nbytes).from_buffer(view)
