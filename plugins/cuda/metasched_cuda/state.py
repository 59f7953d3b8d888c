"""What a model keeps from one call to the next, on the GPU.

A call writes the next state beside the current one, and then copies it over. So the addresses stay
the same, as a captured graph needs them to.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from metasched import Array
from metasched.backends import Argument
from metasched.runtime import State, state_offsets, state_views

from .library import DeviceBuffer, Library
from .queues import Queue


class GpuState(State):
    def __init__(
        self, library: Library, lock: threading.Lock, arguments: Sequence[Argument], initial: Array
    ) -> None:
        """`lock` is the library's, which calls hold."""
        self._library, self._lock, self._arguments, self._initial = (
            library,
            lock,
            arguments,
            initial,
        )
        self._place(library.home())
        self._set(initial)

    def bind(self, run: Any, adapt: Callable[[Array], Any], inputs: int) -> Callable[..., object]:
        return run.with_state(self, inputs)

    def reset(self) -> None:
        with self._lock:
            self._set(self._initial)

    def values(self) -> dict[str, Array]:
        with self._lock:
            views = state_views(self._arguments, self._downloaded())
        return {argument.name: view for argument, view in zip(self._arguments, views, strict=True)}

    @contextlib.contextmanager
    def advancing(self, queue: Queue | None) -> Iterator[list[list[DeviceBuffer]]]:
        """Gives the buffers of the current state, and of the next. None is a call that waits."""
        library, stream = self._library, queue.stream if queue else 0
        device = queue.device if queue else library.home()
        if device != self._now.device:
            values, old = self._downloaded(), (self._now, self._next)
            self._place(device)
            self._set(values)
            for buffer in old:
                library.free(buffer)
        # What is captured runs later, in an order that is the caller's to choose.
        is_ordered = not (queue and queue.is_captured)
        if is_ordered:
            library.follow(stream, device)
        yield self._buffers
        library.copy(self._next, self._now, stream)
        if is_ordered:
            library.mark(stream, device)

    def _downloaded(self) -> Array:
        self._library.wait(self._now.device)
        self._library.download(self._now, memory := np.empty_like(self._initial))
        return memory

    def _place(self, device: int) -> None:
        wholes = [self._library.allocate(self._initial.nbytes, device) for _ in range(2)]
        parts = list(zip(self._arguments, state_offsets(self._arguments), strict=True))
        self._now, self._next = wholes
        self._buffers = [
            [DeviceBuffer(whole.address + at, argument.nbytes, device) for argument, at in parts]
            for whole in wholes
        ]

    def _set(self, values: Array) -> None:
        self._library.wait(self._now.device)
        self._library.upload(values, self._now)
        self._library.wait(self._now.device)
