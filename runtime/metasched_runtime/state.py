"""What a loaded model keeps from one call to the next.

The compiled code is a pure function, from the inputs and the state to the outputs and the next
state. So there are two copies of the state, which change roles once a call has succeeded.
"""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from metasched_runtime.arrays import CACHE_LINE, aligned, empty
from metasched_runtime.signature import Argument, Array

STATE = "state.bin"
"""The initial values in the signature's order, each padded to whole cache lines."""

_alive: "weakref.WeakSet[State]" = weakref.WeakSet()


def serialised(arguments: Sequence[Argument], values: Mapping[str, Array]) -> Array:
    """The content of the file `STATE`."""
    memory = np.zeros(sum(map(_padded, arguments)), np.uint8)
    for argument, view in zip(arguments, state_views(arguments, memory), strict=True):
        view[...] = values[argument.name]
    return memory


class State:
    """What a loaded model keeps between calls. All its shapes share it."""

    def __init__(self, arguments: Sequence[Argument], initial: Array) -> None:
        self._arguments = arguments
        self._initial = initial
        self._copies = aligned(initial), empty(initial.shape, initial.dtype)
        self._current = 0
        self._lock = threading.Lock()
        _alive.add(self)

    def bind(
        self, run: Callable[..., object], adapt: Callable[[Array], Any], inputs: int
    ) -> Callable[..., object]:
        """`run` without its arguments for the state, which come after `inputs` others."""
        copies = [list(map(adapt, state_views(self._arguments, copy))) for copy in self._copies]

        def advance(*values: Any) -> None:
            with self._lock:
                old, new = self._current, 1 - self._current
                run(*values[:inputs], *copies[old], *values[inputs:], *copies[new])
                self._current = new

        return advance

    def reset(self) -> None:
        with self._lock:
            spare = 1 - self._current
            self._copies[spare][...] = self._initial
            self._current = spare

    def values(self) -> dict[str, Array]:
        with self._lock:
            views = state_views(self._arguments, self._copies[self._current].copy())
        return {argument.name: view for argument, view in zip(self._arguments, views, strict=True)}


def state_views(arguments: Sequence[Argument], memory: Array) -> Iterator[Array]:
    """Each part of a model's state, in memory that is laid out as the file `STATE`."""
    for argument, offset in zip(arguments, state_offsets(arguments), strict=True):
        yield np.ndarray(argument.shape, argument.dtype, memory, offset)


def state_offsets(arguments: Sequence[Argument]) -> list[int]:
    """Where each part of a model's state starts in the file `STATE`."""
    return list(itertools.accumulate(map(_padded, arguments), initial=0))[:-1]


def _padded(argument: Argument) -> int:
    return argument.nbytes + -argument.nbytes % CACHE_LINE


def _renew_locks() -> None:
    """A thread that was in a call at the fork is not there to finish it."""
    for state in _alive:
        state._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
