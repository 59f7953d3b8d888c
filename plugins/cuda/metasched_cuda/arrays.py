"""A caller's array on the GPU, with as much of NumPy's interface as a call's checks use."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from metasched import Array, UsageError
from metasched.runtime import DeviceArray

from .frameworks import Framework, framework_of
from .library import DeviceBuffer
from .module import INDEX_TYPES
from .queues import Queue

ALIGNMENT = 64
"""What TVM assumes of a buffer, in choosing vector loads."""


@dataclass(frozen=True, eq=False)
class Borrowed(DeviceBuffer):
    """A caller's memory, and where work on it is to be queued."""

    queue: Queue = field(kw_only=True)


class GpuArray(DeviceArray):
    def __init__(self, original: Any, queue: Queue, *, has_device_checks: bool = True) -> None:
        self.original, self.queue, framework = original, queue, queue.framework
        self.dtype, strides, is_plain, _ = framework.describe(original)
        self.shape, self.strides = tuple(original.shape), tuple(strides)
        self.size, self._address = math.prod(self.shape), framework.address(original)
        is_aligned = not self._address % ALIGNMENT
        self.flags = SimpleNamespace(c_contiguous=is_plain, aligned=is_aligned, writeable=True)
        self.is_checked_there = has_device_checks and self.dtype.name in INDEX_TYPES

    @property
    def buffer(self) -> Borrowed:
        return self.part(0, self.size * self.dtype.itemsize)

    def part(self, offset: int, nbytes: int) -> Borrowed:
        return Borrowed(self._address + offset, nbytes, self.queue.device, queue=self.queue)

    def empty(self, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> "GpuArray":
        fresh = self.queue.framework.allocator(shape, np.dtype(dtype).name, self.queue.device)()
        return GpuArray(fresh, self.queue, has_device_checks=self.is_checked_there)

    def grown(self, pasts: Sequence[Any], axis: int, length: int) -> tuple[list[Any], Any]:
        from .caches import GpuCaches  # It is made of these.

        return GpuCaches.grown(pasts, axis, length)

    def __setitem__(self, index: Any, source: "GpuArray") -> None:
        detached = self.queue.framework.detached
        detached(self.original)[index] = detached(source.original)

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
        return on_host(self.original)

    @functools.cached_property
    def _layout(self) -> Array:
        """For NumPy to reason about its addresses. Reading an element would crash the process."""
        interface = {
            "version": 3,
            "data": (self._address or ALIGNMENT, False),  # An empty tensor may have no address.
            "typestr": f"|V{self.dtype.itemsize}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def on_host(value: Any) -> Any:
    """A copy of an array that is on the GPU, and anything else as it is."""
    framework = framework_of(value)
    return framework.to_host(framework.detached(value)) if framework else value


def place_of(values: Sequence[Any]) -> tuple[Framework, int] | None:
    """The library and the GPU of those that are on one."""
    owned = ((framework_of(value), value) for value in values)
    places = {(framework, framework.describe(x).device) for framework, x in owned if framework}
    if len(places) > 1:
        raise UsageError("the GPU arrays of one call must be of one library, and on one GPU.")
    return next(iter(places), None)


def borrowed(values: Sequence[Any], *, has_device_checks: bool) -> list[Any]:
    """The arguments of one call, with a `GpuArray` for each that is on the GPU."""
    if (place := place_of(values)) is None:
        return list(values)
    wrap = functools.partial(
        GpuArray, queue=Queue.current(*place), has_device_checks=has_device_checks
    )
    return [wrap(value) if framework_of(value) else value for value in values]
