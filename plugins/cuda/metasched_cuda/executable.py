"""A built CUDA program, as the runtime and the tuner see it."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from metasched import Array, Kernel, empty
from metasched.backends import Argument, Executable, Signature
from metasched.runtime import State

from .arrays import GpuArray, on_host
from .calling import GpuKernel
from .library import DeviceBuffer
from .runs import OwnedLibrary, Run, bytes_of, require_unchanged
from .state import GpuState

_BEYOND_L2_BYTES = 128 << 20
_MOST_COPIES = 127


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
        kernel = make({name: on_host(value) for name, value in constants.items()})
        return GpuKernel(kernel, self.library)

    def state(self, arguments: Sequence[Argument], initial: Array) -> State:
        if not self.library.has_streams:
            return super().state(arguments, initial)
        return GpuState(self.library, self.owner.lock, arguments, initial)

    def prepare(self, constants: Sequence[Array]) -> Callable[..., object]:
        with self.owner.lock:
            return Run(self.owner, self.function, self.signature, self._fixed(constants))

    def prepare_for_check(self, constants: Sequence[Array]) -> Callable[..., object]:
        with self.owner.lock:
            fixed, arguments = self._fixed(constants, is_checked=True), self.signature.constants
        pairs = zip(self.signature.kept, fixed, strict=False)
        return Run(
            self.owner,
            self.function,
            self.signature,
            fixed,
            [(arguments[n], constants[n], buffer) for n, buffer in pairs],
        )

    def pack(self, constants: Sequence[Array]) -> list[Array]:
        packed = [empty(argument.shape, argument.dtype) for argument in self.signature.packed]
        with self.owner.lock:
            buffers = self._fixed(constants)
            for buffer, array in zip(buffers[len(self.signature.kept) :], packed, strict=True):
                self.library.download(buffer, bytes_of(array))
            for buffer in buffers:
                self.library.free(buffer)
        return packed

    def keep(self, array: Array) -> None:
        with self.owner.lock:
            self._kept[id(array)] = array, self.library.upload(bytes_of(array))

    def adapt(self, array: Array) -> Any:
        if not isinstance(array, GpuArray):
            return self._kept[id(array)][1] if id(array) in self._kept else array
        return array.buffer

    def timer(self, run: Callable[..., object], values: Sequence[Any]) -> Callable[[int], float]:
        """Times on the device, which leaves the copies out."""
        assert isinstance(run, Run)
        return self._timer(run, values, [run.constants])

    def cold_timer(
        self, run: Callable[..., object], values: Sequence[Any]
    ) -> Callable[[int], float]:
        """The calls take turns over copies of the constants, too many for the L2 to hold."""
        assert isinstance(run, Run)
        nbytes = max(1, sum(buffer.nbytes for buffer in run.constants))
        copies = range(min(_MOST_COPIES, _BEYOND_L2_BYTES // nbytes))
        duplicates = ([*map(self.library.duplicate, run.constants)] for _ in copies)
        return self._timer(run, values, [run.constants, *duplicates])

    def _timer(
        self, run: Run, values: Sequence[Any], constants: list[list[DeviceBuffer]]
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
        given = [library.upload(bytes_of(constant)) for constant in constants]
        packed = [library.allocate(argument.nbytes) for argument in signature.packed]
        if packed:
            library.call("prepare", [*given, *packed])
            if is_checked:
                require_unchanged(library, zip(signature.constants, constants, given, strict=True))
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
