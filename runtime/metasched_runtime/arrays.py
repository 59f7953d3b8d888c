"""Arrays that start on a cache line, where vector loads and stores are fastest."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from metasched_runtime.signature import Array

CACHE_LINE = 64


def empty(shape: int | tuple[int, ...], dtype: np.typing.DTypeLike = "float32") -> Array:
    """Like `numpy.empty`, but aligned to a cache line."""
    element = np.dtype(dtype)
    size = shape if isinstance(shape, int) else math.prod(shape)
    memory = np.empty(size * element.itemsize + CACHE_LINE, np.uint8)
    offset = -memory.__array_interface__["data"][0] % CACHE_LINE
    return np.ndarray(shape, element, memory, offset)


class DeviceArray:
    """A back end's view of device memory, with as much of an array's interface as a call uses."""

    is_checked_there = False
    """Whether the device itself refuses an index in it that is out of range."""

    def empty(self, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Any:
        """A new one on the same device."""
        raise NotImplementedError

    def grown(self, pasts: Sequence[Any], axis: int, length: int) -> tuple[list[Any], Any]:
        """As `Caches.grown`, on the device. It is the first of `pasts`."""
        raise NotImplementedError


def empty_beside(
    others: Iterable[Any], shape: tuple[int, ...], dtype: np.typing.DTypeLike
) -> Array:
    """On a device if one of `others` is, and else in host memory."""
    for other in others:
        if isinstance(other, DeviceArray):
            return other.empty(shape, dtype)
    return empty(shape, dtype)


def aligned(array: Array) -> Array:
    """A contiguous copy of `array`, aligned to a cache line."""
    copy = empty_beside([array], array.shape, array.dtype)
    copy[...] = array
    return copy
