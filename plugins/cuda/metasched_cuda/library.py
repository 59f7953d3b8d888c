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
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

# Values of cudaError_t. Any other is the fault of the driver or of the device.
_FAULTS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})  # A kernel misbehaved.
_REFUSALS = frozenset({1, 2, 9, 701})  # A bad argument, or more resources than there are.
_OUT_OF_MEMORY = 2

_BAD_INDEX = -1

HOME = -1
"""In place of a GPU's number: the one that was current when the library was first used."""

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
    device: int = HOME


class Library:
    """A shared library built from a generated .cu file, by nvcc or by the emulator.

    Host memory is any C-contiguous object with the buffer protocol. NumPy does not export
    bfloat16 arrays that way, so pass `array.view("uint16")`.
    """

    def __init__(
        self, path: str | os.PathLike[str], machine_fault: type[Exception] = MachineFault
    ) -> None:
        self._machine_fault = machine_fault
        # The loader knows libraries by path, and would return the old code for a rewritten file.
        with tempfile.TemporaryDirectory(prefix="metasched-") as directory:
            self._dll: ctypes.CDLL | None = ctypes.CDLL(os.fspath(shutil.copy(path, directory)))
        self._buffers: set[DeviceBuffer] = set()
        #: Whether it has `starter` and what goes with that. Release 0.1 made libraries without.
        self.has_streams = self._has("start")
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
        if self._has("set_up"):
            self._invoke("set_up")

    def home(self) -> int:
        """Return the number of the GPU that `HOME` stands for."""
        number = c_int()
        self._invoke("home", byref(number))
        return number.value

    def allocate(self, nbytes: int, device: int = HOME) -> DeviceBuffer:
        """Allocate uninitialised device memory."""
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        address = c_void_p()
        self._invoke("allocate", byref(address), c_size_t(nbytes), device)
        buffer = DeviceBuffer(address.value or 0, nbytes, device)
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
        place, size = c_void_p(buffer.address), c_size_t(buffer.nbytes)
        self._invoke("copy_to_device", place, host, size, buffer.device)
        return buffer

    def duplicate(self, buffer: DeviceBuffer, device: int = HOME) -> DeviceBuffer:
        """Copy a device buffer into a new one, and wait for that."""
        self.copy(buffer, duplicate := self.allocate(buffer.nbytes, device), 0)
        self.wait(device)
        return duplicate

    def copy(self, source: DeviceBuffer, into: DeviceBuffer, stream: int) -> None:
        """Queue a copy on a stream of the GPU that has `into`."""
        places = c_void_p(into.address), c_void_p(source.address)
        self._invoke(
            "copy_on_device", *places, c_size_t(into.nbytes), c_void_p(stream), into.device
        )

    def download(self, buffer: DeviceBuffer, into: Any) -> None:
        """Copy a device buffer into writable host memory of the same size."""
        host = _array_over(_bytes_of(into, buffer))
        place, size = c_void_p(buffer.address), c_size_t(buffer.nbytes)
        self._invoke("copy_to_host", host, place, size, buffer.device)

    def call(self, function: str, arguments: Sequence[DeviceBuffer | float]) -> None:
        """Run "prepare" or "run", and wait for it to finish. Raises `IndexError` for a lookup's."""
        self._invoke("call", function.encode(), self.pack(function, arguments))

    def workspace_bytes(self, function: str, packed: bytes) -> int:
        """Return what `starter` needs for arguments that have the sizes of these."""
        nbytes = c_size_t()
        self._invoke("workspace_bytes", function.encode(), packed, byref(nbytes))
        return nbytes.value

    def starter(self, function: str) -> Callable[[bytes, int, int, int], None]:
        """Return `start(packed, workspace, stream, device)`, which queues a call and no more."""
        name, symbol = function.encode(), self._symbol("start")
        symbol.argtypes = c_char_p, c_char_p, c_void_p, c_void_p, c_int

        def start(packed: bytes, workspace: int, stream: int, device: int) -> None:
            if status := symbol(name, packed, workspace, stream, device):
                self._check("start", status)

        return start

    def mark(self, stream: int, device: int) -> None:
        """Note how far a stream has come."""
        self._invoke("mark", c_void_p(stream), device)

    def follow(self, stream: int, device: int) -> None:
        """Have a stream, and not the host, wait for the latest `mark` on its GPU."""
        self._invoke("follow", c_void_p(stream), device)

    def wait(self, device: int = HOME) -> None:
        """Wait for all work on a GPU."""
        self._invoke("wait", device)

    def replays(self) -> int:
        """Return how many calls have been replayed as CUDA graphs."""
        count = ctypes.c_int64()
        self._invoke("replays", byref(count))
        return count.value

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
        packed = [self.pack(function, each) for each in (arguments, *others)[:runs]]
        lists = (c_char_p * len(packed))(*packed)
        name = function.encode()
        self._invoke("time_in_turns", name, lists, len(lists), runs, byref(milliseconds))
        return milliseconds.value / 1000 / runs

    def pack(self, function: str, arguments: Sequence[DeviceBuffer | float]) -> bytes:
        """Check the arguments, and encode each in 8 bytes."""
        if function not in self.signatures:
            raise ValueError(f"no function {function!r}; there are {sorted(self.signatures)}")
        parameters = self.signatures[function]
        if len(arguments) != len(parameters):
            raise TypeError(f"{function} takes {len(parameters)} arguments, got {len(arguments)}")
        return struct.pack(f"{len(parameters)}Q", *map(_slot, parameters, arguments))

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

    def _invoke(self, name: str, *arguments: Any) -> None:
        self._check(name, self._symbol(name)(*arguments))

    def _check(self, name: str, status: int) -> None:
        if not status:
            return
        message = self._text("last_error")
        if status == _BAD_INDEX:
            raise IndexError(message)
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
