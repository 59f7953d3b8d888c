"""A caller's array on the GPU, read through DLPack."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_int32, c_int64, c_size_t, c_uint8, c_uint16
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from metasched import Array, UsageError
from metasched.runtime import DeviceArray, address_of

from .frameworks import Framework, framework_of
from .library import DeviceBuffer

_CUDA = 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_SAME_STREAM = -1  # Asks the exporter not to synchronise: our work follows its own on its stream.
_ALIGNMENT = 64
"""What TVM assumes of a buffer, in choosing vector loads."""


@dataclass(frozen=True, eq=False)
class Borrowed(DeviceBuffer):
    """A caller's memory, and where work on it is to be queued."""

    stream: int
    device: int


class GpuArray(DeviceArray):
    def __init__(self, original: Any, framework: Framework, stream: int, device: int) -> None:
        self.original = original
        self._tensor = framework.detached(original)
        self._framework, self._stream, self._device = framework, stream, device
        # NumPy reasons about its addresses. Reading an element of it would crash the process.
        address, self._layout = _layout(self._tensor)
        layout = self._layout
        self.shape, self.dtype = layout.shape, layout.dtype
        self.strides, self.size = layout.strides, layout.size
        self.flags = SimpleNamespace(
            c_contiguous=layout.flags.c_contiguous, aligned=not address % _ALIGNMENT, writeable=True
        )
        self.buffer = Borrowed(address, layout.nbytes, stream, device)

    def empty(self, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> "GpuArray":
        fresh = self._framework.empty(self._tensor, shape, np.dtype(dtype).name)
        return GpuArray(fresh, self._framework, self._stream, self._device)

    def __setitem__(self, index: Any, source: "GpuArray") -> None:
        self._tensor[index] = source._tensor

    def __array_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        if function in (np.min, np.max):
            return function(self._values, **options)
        if function in (np.size, np.shares_memory, np.may_share_memory):
            return function(*(x._layout if isinstance(x, GpuArray) else x for x in args), **options)
        return NotImplemented

    @functools.cached_property
    def _values(self) -> Array:
        return self._framework.to_host(self._tensor)


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA


def on_host(value: Any) -> Any:
    """A copy of an array that is on the GPU, and anything else as it is."""
    if not is_on_gpu(value):
        return value
    framework = framework_of(value)
    return framework.to_host(framework.detached(value))


def borrowed(values: Sequence[Any]) -> list[Any]:
    """The arguments of one call, with a `GpuArray` for each that is on the GPU."""
    found = {n: value for n, value in enumerate(values) if is_on_gpu(value)}
    places = {(framework_of(x), x.__dlpack_device__()[1]) for x in found.values()}
    if len(places) > 1:
        raise UsageError("the GPU arrays of one call must be of one library, and on one GPU.")
    result = list(values)
    for framework, device in places:
        stream = framework.stream(device)
        for n, value in found.items():
            result[n] = GpuArray(value, framework, stream, device)
    return result


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_size_t), ("device", c_int32 * 2), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("offset", c_size_t),
    )  # fmt: skip


def _layout(tensor: Any) -> tuple[int, Array]:
    """Its address, and an array of its shape, strides and type there."""
    capsule = tensor.__dlpack__(stream=_SAME_STREAM)  # It owns what `found` views.
    found = _DLTensor.from_address(address_of(capsule, b"dltensor"))
    if found.code not in (*_KINDS, _BOOL) or found.lanes != 1:
        raise UsageError(f"no kernel takes an array of {tensor.dtype}.")
    dtype = np.dtype("bool" if found.code == _BOOL else f"{_KINDS[found.code]}{found.bits}")
    address, steps = found.data + found.offset, found.strides and found.strides[: found.ndim]
    interface = {
        "version": 3,
        "data": (address or _ALIGNMENT, False),  # An empty tensor may have no address.
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(found.shape[: found.ndim]),
        "strides": tuple(step * dtype.itemsize for step in steps) if steps else None,
    }
    return address, np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)
