"""Running the library of an artifact for a processor."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from metasched_runtime import host
from metasched_runtime.arrays import aligned, empty
from metasched_runtime.dlpack import type_code
from metasched_runtime.errors import ArtifactError
from metasched_runtime.executable import WEIGHTS, WEIGHTS_INDEX, Executable
from metasched_runtime.ffi import tvm_ffi
from metasched_runtime.native.functions import Library
from metasched_runtime.signature import Array, Signature
from metasched_runtime.weights import open_weights

LIBRARY = "kernel.so"
"""Among the files of an artifact for a processor, the one with the code."""

_DLPACK_BFLOAT = 4


class CpuExecutable(Executable):
    """A kernel or an operator for a processor."""

    def __init__(
        self,
        files: Mapping[str, Path],
        signature: Signature,
        target: Mapping[str, Any],
        threads: int | None = None,
    ) -> None:
        self._signature = signature
        self._library = _open_library(files, target, threads)

    def pack(self, constants: Sequence[Array]) -> list[Array]:
        packed = [empty(argument.shape, argument.dtype) for argument in self._signature.packed]
        if packed:
            self._prepare(*map(_tensor, (*constants, *packed)))
        return packed

    def prepare(self, constants: Sequence[Array]) -> Callable[..., object]:
        kept = [aligned(constants[position]) for position in self._signature.kept]
        fixed = map(_tensor, (*kept, *self.pack(constants)))
        return functools.partial(self._run, *fixed)

    def cold_timer(
        self, run: Callable[..., object], values: Sequence[Any]
    ) -> Callable[[int], float]:
        return (super().cold_timer if self._signature.packed else self.timer)(run, values)

    def evict(self, run: Callable[..., object]) -> None:
        assert isinstance(run, functools.partial)
        self._evict(*run.args[len(self._run.args) + len(self._signature.kept) :])

    def adapt(self, array: Array) -> Any:
        return _tensor(array)

    @functools.cached_property
    def _prepare(self) -> Callable[..., object]:
        return self._library.function("prepare")

    @functools.cached_property
    def _run(self) -> "functools.partial[object]":
        return self._library.function("guarded_run", len(self._signature.outputs))

    @functools.cached_property
    def _evict(self) -> Callable[..., object]:
        return self._library.function("evict")


class _Entry(Executable):
    """A linked model, for one shape of its inputs."""

    checks_indices = True

    def __init__(self, library: Library, outputs: int, number: int, weights: Array) -> None:
        self._run = library.function("guarded_run", outputs, number, _tensor(weights))

    def prepare(self, constants: Sequence[Array]) -> Callable[..., object]:
        return self._run

    def adapt(self, array: Array) -> Any:
        return _tensor(array)


def open_linked(
    files: Mapping[str, Path],
    signatures: Sequence[Signature],
    target: Mapping[str, Any],
    threads: int | None = None,
) -> Sequence[Executable]:
    """As `Backend.open_linked`, for a processor."""
    library = _open_library(files, target, threads)
    weights = open_weights(files[WEIGHTS], files.get(WEIGHTS_INDEX))
    return [_Entry(library, len(s.outputs), n, weights) for n, s in enumerate(signatures)]


def _open_library(
    files: Mapping[str, Path], target: Mapping[str, Any], threads: int | None
) -> Library:
    if reason := host.obstacle(target["machine"], target["arch"], target["features"]):
        raise ArtifactError(
            f"this kernel cannot run here: {reason}. Tune or build it again on this machine."
        )
    return Library(files[LIBRARY], thread_limit(target), threads)


def thread_limit(target: Mapping[str, Any]) -> int:
    """The most that a call gets by default, or 0."""
    return int(target.get("threads", 1) if target.get("keeps_threads", True) else 0)


def _tensor(array: Array) -> tvm_ffi.Tensor:
    if not array.size:  # NumPy gives it any strides, and compiled code insists on compact ones.
        strides = [array.itemsize * math.prod(array.shape[n + 1 :]) for n in range(array.ndim)]
        array = np.ndarray(array.shape, array.dtype, np.zeros(1, array.dtype), strides=strides)
    if not array.flags.writeable:  # DLPack would not export it. Nothing writes to an input.
        array = np.asarray(_Writable(array)).view(array.dtype)
    if array.dtype != ml_dtypes.bfloat16:
        return tvm_ffi.from_dlpack(array)
    capsule = array.view(np.uint16).__dlpack__()  # NumPy cannot export bfloat16 by itself.
    type_code(capsule).value = _DLPACK_BFLOAT
    return tvm_ffi.from_dlpack(capsule)


class _Writable:
    """The memory of a read-only array, described as writable."""

    def __init__(self, array: Array) -> None:
        self._owner = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
