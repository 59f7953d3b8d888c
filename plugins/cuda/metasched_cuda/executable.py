"""A built CUDA program. A call copies only those arrays that are in host memory."""

import collections
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metasched import Array, ArtifactError, Kernel, MachineError, WrongResult, empty
from metasched.backends import Argument, Executable, Signature

from .arrays import Borrowed, GpuArray, on_host
from .calling import GpuKernel
from .library import DeviceBuffer, Library

_BEYOND_L2_BYTES = 128 << 20
_MOST_COPIES = 127

_Copy = tuple[Argument, Array, DeviceBuffer]
"""An argument in host memory, and on the device."""


class OwnedLibrary:
    """A library that closes when the last executable and the last `run` of it have gone."""

    def __init__(self, path: Path) -> None:
        self.library = Library(path, MachineError)
        self.lock = threading.Lock()
        """Threads share its device buffers, and ctypes lets them switch at every call."""
        weakref.finalize(self, self.library.close).atexit = False


class CudaExecutable(Executable):
    function = "run"

    def __init__(self, library: OwnedLibrary, signature: Signature) -> None:
        self.owner = library
        self.library = library.library
        self.signature = signature
        self._kept: dict[int, tuple[Array, DeviceBuffer]] = {}
        """By `id`. Holding the array keeps that its own."""

    def serve(
        self, make: Callable[[Mapping[str, Any]], Kernel], constants: Mapping[str, Any]
    ) -> Kernel:
        return GpuKernel(make({name: on_host(value) for name, value in constants.items()}))

    def prepare(self, constants: Sequence[Array]) -> Callable[..., object]:
        with self.owner.lock:
            return _Run(self, self._fixed(constants))

    def prepare_for_check(self, constants: Sequence[Array]) -> Callable[..., object]:
        with self.owner.lock:
            fixed, arguments = self._fixed(constants, is_checked=True), self.signature.constants
        pairs = zip(self.signature.kept, fixed, strict=False)
        return _Run(self, fixed, [(arguments[n], constants[n], buffer) for n, buffer in pairs])

    def pack(self, constants: Sequence[Array]) -> list[Array]:
        packed = [empty(argument.shape, argument.dtype) for argument in self.signature.packed]
        with self.owner.lock:
            buffers = self._fixed(constants)
            for buffer, array in zip(buffers[len(self.signature.kept) :], packed, strict=True):
                self.library.download(buffer, _bytes(array))
            for buffer in buffers:
                self.library.free(buffer)
        return packed

    def keep(self, array: Array) -> None:
        with self.owner.lock:
            self._kept[id(array)] = array, self.library.upload(_bytes(array))

    def adapt(self, array: Array) -> Any:
        if not isinstance(array, GpuArray):
            return self._kept[id(array)][1] if id(array) in self._kept else array
        if not self.library.has_streams:
            raise ArtifactError(
                "this artifact is from an older metasched, and takes arrays only in host memory. "
                "Build it again."
            )
        return array.buffer

    def timer(self, run: Callable[..., object], values: Sequence[Any]) -> Callable[[int], float]:
        """Times on the device, which leaves the copies out."""
        assert isinstance(run, _Run)
        return self._timer(run, values, [run.constants])

    def cold_timer(
        self, run: Callable[..., object], values: Sequence[Any]
    ) -> Callable[[int], float]:
        """The calls take turns over copies of the constants, too many for the L2 to hold."""
        assert isinstance(run, _Run)
        nbytes = max(1, sum(buffer.nbytes for buffer in run.constants))
        copies = range(min(_MOST_COPIES, _BEYOND_L2_BYTES // nbytes))
        duplicates = ([*map(self.library.duplicate, run.constants)] for _ in copies)
        return self._timer(run, values, [run.constants, *duplicates])

    def _timer(
        self, run: "_Run", values: Sequence[Any], constants: list[list[DeviceBuffer]]
    ) -> Callable[[int], float]:
        arguments, copies = run.upload(values)
        turns = collections.deque([*own, *arguments[len(own) :]] for own in constants)

        def time_calls(calls: int) -> float:
            if not calls:
                run.download(copies)
                return 0.0
            first, *others = turns
            turns.rotate(-calls)
            return calls * self.library.time(self.function, first, calls, others)

        return time_calls

    def _fixed(self, constants: Sequence[Array], is_checked: bool = False) -> list[DeviceBuffer]:
        """The kept and the packed constants, on the device."""
        library, signature = self.library, self.signature
        given = [library.upload(_bytes(constant)) for constant in constants]
        packed = [library.allocate(argument.nbytes) for argument in signature.packed]
        if packed:
            library.call("prepare", [*given, *packed])
            if is_checked:
                _require_unchanged(library, zip(signature.constants, constants, given, strict=True))
        kept = [given[position] for position in signature.kept]
        for buffer in set(given).difference(kept):
            library.free(buffer)
        return [*kept, *packed]


class CudaEntry(CudaExecutable):
    """A linked model, for one shape of its inputs or one sub-range of open ones."""

    def __init__(
        self, library: OwnedLibrary, signature: Signature, function: str, weights: DeviceBuffer
    ) -> None:
        super().__init__(library, signature)
        self.function = function
        self._weights = weights

    def _fixed(self, constants: Sequence[Array], is_checked: bool = False) -> list[DeviceBuffer]:
        return [self._weights]


class _Run:
    """`run(*inputs, *outputs)`. Each host array has a device buffer, of the latest call's size."""

    def __init__(
        self,
        executable: CudaExecutable,
        constants: list[DeviceBuffer],
        watched: list[_Copy] | None = None,
    ) -> None:
        """With `watched`, which are constants, it serves a result check."""
        self._function = executable.function
        self._owner = executable.owner
        self._library = executable.library
        self.constants = constants
        self._watched = watched
        self._unchecked: list[_Copy] = []
        self._arguments = (*executable.signature.inputs, *executable.signature.outputs)
        self._buffers: dict[int, DeviceBuffer] = {}

    def __call__(self, *values: Any) -> None:
        with self._owner.lock:
            arguments, outputs = self.upload(values)
            if lent := next((value for value in values if isinstance(value, Borrowed)), None):
                self._library.enqueue(self._function, arguments, lent.stream, lent.device)
            else:
                self._library.call(self._function, arguments)
            self.download(outputs)

    def upload(self, values: Sequence[Any]) -> tuple[list[DeviceBuffer | float], list[_Copy]]:
        """What the function takes, and the outputs to `download` after it."""
        pairs = list(zip(self._arguments, values, strict=True))
        sizes = {argument.name: value for argument, value in pairs if argument.is_size}
        on_device: list[DeviceBuffer | float] = [*self.constants]
        copies: list[_Copy] = []
        for position, (argument, value) in enumerate(pairs):
            if argument.is_scalar or isinstance(value, DeviceBuffer):
                on_device.append(value)
                continue
            _require_match(argument.at(sizes), value)
            buffer = self._buffer(position, value.nbytes)
            # For a check results go up too, so that it sees what the kernel never wrote.
            if argument.kind == "input" or argument.updates or self._watched is not None:
                self._library.upload(_bytes(value), buffer)
            on_device.append(buffer)
            copies.append((argument, value, buffer))
        if self._watched is not None:
            self._unchecked = self._watched + [copy for copy in copies if copy[0].kind == "input"]
        return on_device, [copy for copy in copies if copy[0].kind == "output"]

    def download(self, outputs: Iterable[_Copy]) -> None:
        """The first after an upload also checks the inputs, which would slow every timing."""
        for _, array, buffer in outputs:
            self._library.download(buffer, _bytes(array))
        inputs, self._unchecked = self._unchecked, []
        _require_unchanged(self._library, inputs)

    def _buffer(self, position: int, nbytes: int) -> DeviceBuffer:
        if position in self._buffers and self._buffers[position].nbytes != nbytes:
            self._library.free(self._buffers.pop(position))
        if position not in self._buffers:
            self._buffers[position] = self._library.allocate(nbytes)
        return self._buffers[position]


def _require_unchanged(library: Library, inputs: Iterable[_Copy]) -> None:
    for argument, array, buffer in inputs:
        library.download(buffer, now := bytearray(buffer.nbytes))
        if now != _bytes(array).data:
            raise WrongResult(f"the kernel wrote to its input '{argument.name}'.")


def _require_match(argument: Argument, value: Any) -> None:
    is_plain = isinstance(value, np.ndarray) and value.flags.c_contiguous
    if not is_plain or value.shape != argument.shape or value.dtype != np.dtype(argument.dtype):
        raise TypeError(f"expected a contiguous NumPy array for {argument}")


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
