"""Calling a function of a library. Only the arrays that are in host memory are copied."""

import copy
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metasched import Array, MachineError, WrongResult
from metasched.backends import Argument, Signature

from .arrays import Borrowed
from .library import HOME, DeviceBuffer, Library
from .queues import Queue
from .state import GpuState

Copy = tuple[Argument, Array, DeviceBuffer]
"""An argument in host memory, and on the device."""
Start = Callable[[Sequence[int], Queue], None]
"""Queues a call, given the addresses of its arrays."""


class OwnedLibrary:
    """A library that closes when the last executable and the last `run` of it have gone."""

    def __init__(self, path: Path) -> None:
        self.library = Library(path, MachineError)
        self.lock = threading.Lock()
        """Threads share its device buffers, and ctypes lets them switch at every call."""
        self.captured: list[Any] = []
        """The workspaces of calls that a caller's graph may replay."""
        self._copies: dict[tuple[DeviceBuffer, int], DeviceBuffer] = {}
        weakref.finalize(self, self.library.close).atexit = False

    def on(self, device: int, constant: DeviceBuffer) -> DeviceBuffer:
        """It, or its copy on another GPU, which is made at the first call there."""
        if device == HOME or constant.device == device:
            return constant
        if (constant, device) not in self._copies:
            self.library.wait()  # Its upload may be under way.
            is_there = device == self.library.home()
            there = constant if is_there else self.library.duplicate(constant, device)
            self._copies[constant, device] = there
        return self._copies[constant, device]


class Run:
    """`run(*inputs, *outputs)`. Each host array has a device buffer, of the latest call's size."""

    def __init__(
        self,
        owner: OwnedLibrary,
        function: str,
        signature: Signature,
        constants: list[DeviceBuffer],
        watched: list[Copy] | None = None,
    ) -> None:
        """With `watched`, which are constants, it serves a result check."""
        self._owner, self._library, self._function = owner, owner.library, function
        self.constants, self._watched = constants, watched
        self._arguments = (*signature.inputs, *signature.outputs)
        self._unchecked: list[Copy] = []
        self._buffers: dict[tuple[int, int], DeviceBuffer] = {}
        self._state: tuple[GpuState, int] | None = None

    def with_state(self, state: GpuState, inputs: int) -> "Run":
        """One that supplies the state itself, after so many other inputs."""
        run = copy.copy(self)
        run._state = state, inputs
        return run

    def __call__(self, *values: Any) -> None:
        queue = next((value.queue for value in values if isinstance(value, Borrowed)), None)
        with self._owner.lock:
            if self._state is None:
                self._call(values, queue)
                return
            state, inputs = self._state
            with state.advancing(queue) as (old, new):
                self._call((*values[:inputs], *old, *values[inputs:], *new), queue)

    def starter(self, sizes: Sequence[int], arrays: int, device: int) -> Start | None:
        """For calls whose arrays are all fit to be used as they are. It checks nothing."""
        owner, library, lock = self._owner, self._library, self._owner.lock
        if not library.has_streams or self._state:
            return None
        with lock:
            fixed = [*(owner.on(device, x).address for x in self.constants), *sizes]
            pack, start = (
                struct.Struct(f"{len(fixed) + arrays}Q").pack,
                library.starter(self._function),
            )
            nbytes = library.workspace_bytes(self._function, pack(*fixed, *[0] * arrays))

        def started(addresses: Sequence[int], queue: Queue) -> None:
            workspace, _held = queue.workspace(nbytes, owner.captured)
            with lock:
                start(pack(*fixed, *addresses), workspace, queue.stream, device)

        return started

    def upload(
        self, values: Sequence[Any], device: int = HOME
    ) -> tuple[list[DeviceBuffer | float], list[Copy]]:
        """What the function takes, and those of its arrays that are copies."""
        pairs = list(zip(self._arguments, values, strict=True))
        sizes = {argument.name: value for argument, value in pairs if argument.is_size}
        on_device: list[DeviceBuffer | float] = [self._owner.on(device, x) for x in self.constants]
        copies: list[Copy] = []
        for position, (argument, value) in enumerate(pairs):
            if argument.is_scalar or isinstance(value, Borrowed):
                on_device.append(value)
            elif isinstance(value, DeviceBuffer):
                on_device.append(self._owner.on(device, value))
            else:
                _require_match(argument.at(sizes), value)
                buffer = self._buffer(position, value.nbytes, device)
                # For a check results go up too, so that it sees what the kernel never wrote.
                if argument.kind == "input" or argument.updates or self._watched is not None:
                    self._library.upload(bytes_of(value), buffer)
                on_device.append(buffer)
                copies.append((argument, value, buffer))
        if self._watched is not None:
            self._unchecked = self._watched + [copy for copy in copies if copy[0].kind == "input"]
        return on_device, copies

    def download(self, copies: Iterable[Copy]) -> None:
        """The first after an upload also checks the inputs, which would slow every timing."""
        for argument, array, buffer in copies:
            if argument.kind == "output":
                self._library.download(buffer, bytes_of(array))
        inputs, self._unchecked = self._unchecked, []
        require_unchanged(self._library, inputs)

    def _call(self, values: Sequence[Any], queue: Queue | None) -> None:
        library, function = self._library, self._function
        if queue is None or not library.has_streams:
            if queue:
                queue.framework.wait(queue.device)
            arguments, copies = self.upload(values)
            library.call(function, arguments)
        else:
            arguments, copies = self.upload(values, queue.device)
            packed = library.pack(function, arguments)
            nbytes = library.workspace_bytes(function, packed)
            workspace, _held = queue.workspace(nbytes, self._owner.captured)
            if copies:
                library.wait(queue.device)
            library.starter(function)(packed, workspace, queue.stream, queue.device)
            if copies:
                library.wait(queue.device)
        self.download(copies)

    def _buffer(self, position: int, nbytes: int, device: int) -> DeviceBuffer:
        key = position, device
        if key in self._buffers and self._buffers[key].nbytes != nbytes:
            self._library.free(self._buffers.pop(key))
        if key not in self._buffers:
            self._buffers[key] = self._library.allocate(nbytes, device)
        return self._buffers[key]


def require_unchanged(library: Library, inputs: Iterable[Copy]) -> None:
    for argument, array, buffer in inputs:
        library.download(buffer, now := bytearray(buffer.nbytes))
        if now != bytes_of(array).data:
            raise WrongResult(f"the kernel wrote to its input '{argument.name}'.")


def _require_match(argument: Argument, value: Any) -> None:
    is_plain = isinstance(value, np.ndarray) and value.flags.c_contiguous
    if not is_plain or value.shape != argument.shape or value.dtype != np.dtype(argument.dtype):
        raise TypeError(f"expected a contiguous NumPy array for {argument}")


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
