"""A decoder's caches on the GPU, in the memory of the caller's library, with room to grow.

As on the host, the axis that grows comes first in memory. Only the latest caches in a block of
memory are extended in place, so no view ever changes. Any others are copied.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

from metasched import UsageError

from .arrays import ALIGNMENT, Borrowed, GpuArray

_latest: dict[int, "GpuCaches"] = {}
"""By the `id` of the first view, for as long as that lives."""


class GpuCaches:
    """Several of one shape and type, as long as one call made them."""

    def __init__(self, rows: GpuArray, axis: int, length: int) -> None:
        self._rows, self._axis, self._length = rows, axis, length
        self._views: list[Any] = []
        self.tensors = self._first(length)

    @classmethod
    def grown(
        cls, pasts: Sequence[GpuArray], axis: int, length: int
    ) -> tuple[list[Borrowed], "GpuCaches"]:
        """`pasts` as the compiled code takes them, and caches of `length` that start with them."""
        if not all(isinstance(past, GpuArray) for past in pasts):
            raise UsageError("a decoder's caches must be all on the GPU, or all in host memory.")
        first, shape = pasts[0], pasts[0].shape
        old = _latest.pop(id(first.original), None)
        if old and old._is_behind(pasts) and old._axis == axis and length <= old._rows.shape[1]:
            rows = GpuArray(old._rows.original, first.queue)
        else:
            room, others = 2 * length + -2 * length % ALIGNMENT, _without(axis, len(shape))
            rows = first.empty((len(pasts), room, *(shape[dim] for dim in others)), first.dtype)
            framework = first.queue.framework
            for number, past in enumerate(pasts if first.size else ()):
                source = framework.permuted(framework.detached(past.original), (axis, *others))
                rows.original[number, : shape[axis]] = source
        caches = cls(rows, axis, length)
        return caches._first(shape[axis]), caches

    def views(self) -> list[GpuArray]:
        """For the caller."""
        rows, axis = self._rows, self._axis
        order = (0, *range(2, 2 + axis), 1, *range(2 + axis, len(rows.shape)))
        views = list(rows.queue.framework.permuted(rows.original[:, : self._length], order))
        key = id(views[0])
        self._views = [weakref.ref(views[0], lambda _: _latest.pop(key, None))]
        self._views += map(weakref.ref, views[1:])
        _latest[key] = self
        return [GpuArray(view, rows.queue) for view in views]

    def _first(self, length: int) -> list[Borrowed]:
        count, room, *row = self._rows.shape
        nbytes = math.prod(row) * self._rows.dtype.itemsize
        return [self._rows.part(n * room * nbytes, length * nbytes) for n in range(count)]

    def _is_behind(self, pasts: Sequence[GpuArray]) -> bool:
        pairs = zip(pasts, self._views, self.tensors, strict=False)
        is_each = all(
            x.original is view() and x.buffer.address == y.address for x, view, y in pairs
        )
        return (
            len(pasts) == len(self._views)
            and is_each
            and pasts[0].shape[self._axis] == self._length
        )


def _without(axis: int, rank: int) -> list[int]:
    return [dim for dim in range(rank) if dim != axis]
