"""What `load` gives for a GPU: a kernel that also takes the arrays that are already there.

The runtime checks a call's arguments one by one. Where it would leave them all as they are, their
forms are remembered, and later calls with those forms need little more than their addresses.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from metasched import Kernel
from metasched.backends import Argument
from metasched.runtime import refuse_gradients

from .arrays import ALIGNMENT, GpuArray, borrowed, place_of
from .frameworks import Framework, framework_of, owner_of
from .library import Library
from .module import INDEX_TYPES
from .queues import Queue
from .runs import Run, Start

_REMEMBERED_FORMS = 1024


class _Shortcut(NamedTuple):
    framework: Framework
    device: int
    start: Start
    allocators: Sequence[Callable[[], Any]]
    nbytes: Sequence[int]
    """Of the inputs, and then of the outputs."""


class GpuKernel(Kernel):
    def __init__(self, kernel: Kernel, library: Library) -> None:
        self._kernel, self._library = kernel, library
        self._shortcuts: dict[Hashable, _Shortcut | None] = {}
        self._has_one_output = len(kernel.outputs) == 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __repr__(self) -> str:
        return repr(self._kernel)

    @property
    def replays(self) -> int:
        """How many of its calls have been replayed as CUDA graphs."""
        return self._library.replays() if self._library.has_streams else 0

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        if "torch" in sys.modules:
            refuse_gradients(self._kernel.name, args, named)
        outputs = () if out is None else out if isinstance(out, tuple | list) else (out,)
        if not named and (results := self._quickly(args, outputs, may_overlap=True)):
            return results[0] if self._has_one_output else tuple(results)
        given = [*args, *named.values(), *outputs]
        values = iter(borrowed(given, has_device_checks=self._library.has_streams))
        inputs, by_name = [next(values) for _ in args], {name: next(values) for name in named}
        results = self._kernel(*inputs, out=None if out is None else tuple(values), **by_name)
        return tuple(map(_given, results)) if isinstance(results, tuple) else _given(results)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if results := self._quickly(inputs, (), may_overlap=False):
            return list(results)
        given = self(*inputs)
        return [given] if self._has_one_output else list(given or ())

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if not self._quickly(inputs, outputs, may_overlap=False):
            self(*inputs, out=tuple(outputs))

    def _quickly(
        self, inputs: Sequence[Any], outputs: Sequence[Any], *, may_overlap: bool
    ) -> Sequence[Any] | None:
        """The results, or None if the call needs the runtime's care."""
        arrays = (*inputs, *outputs)
        try:
            form = owner_of(arrays[0].__class__).form  # type: ignore[union-attr]
            key = len(inputs), *map(form, arrays)
        except (AttributeError, IndexError):
            return None
        if (shortcut := self._shortcuts.get(key)) is None:
            if key not in self._shortcuts:
                if len(self._shortcuts) == _REMEMBERED_FORMS:
                    self._shortcuts.clear()
                self._shortcuts[key] = self._shortcut_for(inputs, outputs)
            if (shortcut := self._shortcuts.get(key)) is None:
                return None
        framework, device, start, allocators, nbytes = shortcut
        results = outputs or [allocate() for allocate in allocators]
        addresses = list(map(framework.address, (*inputs, *results)))
        if functools.reduce(operator.or_, addresses) % ALIGNMENT:
            return None
        if outputs and may_overlap and _overlap(addresses, nbytes, len(inputs)):
            return None
        start(addresses, Queue(framework, device, framework.stream(device)))
        return results

    def _shortcut_for(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> _Shortcut | None:
        arrays = (*inputs, *outputs)
        if not all(map(framework_of, arrays)) or not (place := place_of(arrays)):
            return None
        if (direct := self._kernel.direct(tuple(tuple(x.shape) for x in inputs))) is None:
            return None
        (framework, device), (run, call) = place, direct
        arguments = (*call.inputs, *call.results)
        if len(outputs) not in (0, len(call.results)) or not isinstance(run, Run):
            return None
        if not all(_suits(framework, x, y) for x, y in zip(arrays, arguments, strict=False)):
            return None
        if (start := run.starter(call.sizes, len(arguments), device)) is None:
            return None
        allocators = [framework.allocator(x.shape, x.dtype, device) for x in call.results]
        return _Shortcut(framework, device, start, allocators, [x.nbytes for x in arguments])


def _suits(framework: Framework, array: Any, argument: Argument) -> bool:
    dtype, _, is_plain, _ = framework.describe(array)
    is_checked = not argument.accepted or argument.dtype in INDEX_TYPES
    is_alike = tuple(array.shape) == argument.shape and dtype == argument.dtype
    return is_alike and is_plain and is_checked and not argument.is_scalar


def _overlap(addresses: Sequence[int], nbytes: Sequence[int], inputs: int) -> bool:
    """Whether an output shares memory with anything."""
    spans = list(zip(addresses, map(operator.add, addresses, nbytes), strict=True))
    return any(
        start < end_of_other and other < end
        for n, (start, end) in enumerate(spans[inputs:], inputs)
        for other, end_of_other in itertools.islice(spans, n)
    )


def _given(result: Any) -> Any:
    return result.original if isinstance(result, GpuArray) else result
