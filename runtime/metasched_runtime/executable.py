"""Compiled code that is open in this process, whatever device it runs on."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from metasched_runtime.signature import Argument, Array
from metasched_runtime.state import State

if TYPE_CHECKING:
    from metasched_runtime.kernel import Kernel

WEIGHTS = "weights.bin"
"""Among a model's files, the one that holds its packed weights."""
WEIGHTS_PLACES = "places.bin"
"""Where builds share their `WEIGHTS`: for C, the offset of each of this one's, as int64."""
WEIGHTS_INDEX = "index.json"
"""The offset, size and SHA-256 of each weight in that file, in order. An artifact may lack it."""


class Executable(ABC):
    """A built kernel, opened in this process."""

    checks_indices = False
    """Whether the compiled code itself refuses an index that is out of range."""

    @abstractmethod
    def prepare(self, constants: Sequence[Array]) -> Callable[..., object]:
        """Pack the constants, and return `run(*inputs, *outputs)`.

        `run` takes contiguous NumPy arrays of the right shapes and types. Given anything else,
        an output that overlaps another argument included, it either copes or raises.
        """

    def prepare_for_check(self, constants: Sequence[Array]) -> Callable[..., object]:
        """`prepare`, for the tuner's result check, which sees only host memory.

        On a device, the outputs must start as the host's do, and a write to an input must raise.
        """
        return self.prepare(constants)

    def pack(self, constants: Sequence[Array]) -> list[Array]:
        """For models: what `prepare` computes from the constants, in host memory."""
        raise NotImplementedError

    def serve(
        self, make: Callable[[Mapping[str, Any]], "Kernel"], constants: Mapping[str, Any]
    ) -> "Kernel":
        """What `load` returns. A back end wraps the kernel here to take its device's own arrays."""
        return make(constants)

    def state(self, arguments: Sequence[Argument], initial: Array) -> State:
        """What keeps a model's state between calls. A device may keep it in its own memory."""
        return State(arguments, initial)

    def keep(self, array: Array) -> None:  # noqa: B027
        """Every call will `adapt` this very input, unchanged. A device need copy it only once."""

    def adapt(self, array: Array) -> Any:
        """What to hand `run` for a well-formed array."""
        return array

    def timer(self, run: Callable[..., object], values: Sequence[Any]) -> Callable[[int], float]:
        """A function that calls `run(*values)` n times, and gives the seconds that took.

        Given 0, it brings the last call's outputs to `values` if they are elsewhere, for a check.
        """

        def time_calls(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                run(*values)
            return time.perf_counter() - start

        return time_calls

    def cold_timer(
        self, run: Callable[..., object], values: Sequence[Any]
    ) -> Callable[[int], float]:
        """As `timer`, with the constants out of the caches, as a large model's weights are."""
        timer = self.timer(run, values)

        def time_calls(calls: int) -> float:
            seconds = 0.0
            for _ in range(calls):
                self.evict(run)
                seconds += timer(1)
            return seconds if calls else timer(0)

        return time_calls

    def evict(self, run: Callable[..., object]) -> None:  # noqa: B027
        """Push the constants that `run` has packed out of the caches, where that can be done."""
