"""A loaded model whose caches come out longer than they went in."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metasched_runtime.arrays import DeviceArray, empty_beside
from metasched_runtime.caches import Caches
from metasched_runtime.executable import Executable
from metasched_runtime.kernel import Kernel, by_name, checked_input, checked_output, viewed
from metasched_runtime.resolving import Resolved
from metasched_runtime.signature import Argument, Array, Signature
from metasched_runtime.sizes import value_of
from metasched_runtime.state import State


class _Group(NamedTuple):
    """Caches of one shape and type, by their positions among the inputs and the outputs."""

    first: Argument
    dtype: np.dtype[Any]
    pasts: list[int]
    presents: list[int]


class Decoder(Kernel):
    """Caches come back read-only. Passed to the next call as they are, they are not copied."""

    def __init__(
        self,
        name: str,
        executable: Executable,
        signature: Signature,
        constants: Mapping[str, Any],
        state: State | None = None,
    ) -> None:
        arguments = tuple(argument.as_declared() for argument in signature.arguments)
        signature = dataclasses.replace(signature, arguments=arguments)
        super().__init__(name, executable, signature, constants, state)
        self._shortcut = lambda *shapes: None
        places = {argument.name: n for n, argument in enumerate(signature.passed)}
        alike: dict[object, _Group] = {}
        for n, present in enumerate(self.outputs):
            if present.extends:
                past = signature.passed[places[present.extends]]
                kind = present.dtype, present.cache_axis, present.extents, past.extents
                group = alike.setdefault(kind, _Group(present, np.dtype(present.dtype), [], []))
                group.pasts.append(places[present.extends])
                group.presents.append(n)
        self._groups = list(alike.values())
        pasts = {n for group in self._groups for n in group.pasts}
        self._other_inputs = [(n, a) for n, a in enumerate(signature.passed) if n not in pasts]
        self._other_outputs = [(n, a) for n, a in enumerate(self.outputs) if not a.extends]

    def takes_as_they_are(self, inputs: Sequence[Any]) -> bool:
        is_whole = len(inputs) == len(self._parameters) and not self._bound
        return is_whole and {*map(type, inputs)} == {np.ndarray}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if not self.takes_as_they_are(inputs):
            return super().run(inputs)
        return self._advance(list(inputs), self._resolve(tuple([x.shape for x in inputs])))

    def _call_with_care(self, args: Sequence[Any], out: Any, named: Mapping[str, Any]) -> Any:
        given = by_name(self.name, self.inputs, args, named)
        call = self._resolve(self._shapes(given))
        given.update(self._bound)
        places = None if out is None else self._destinations(out, call.results)
        views = list(map(checked_output, call.results, places)) if places else []
        results = self._advance([viewed(a, given[a.name]) for a in self._parameters], call)
        for view, result in zip(views, results, strict=False):
            view[...] = result
        return (places or results)[0] if self._has_one_output else tuple(places or results)

    def _advance(self, inputs: list[Array], call: Resolved) -> list[Array]:
        sizes, adapt = call.values, self._executable.adapt
        results: list[Any] = [None] * len(self.outputs)
        given = [inputs[n] for n, _ in self._other_inputs]
        for n, argument in self._other_inputs:
            inputs[n] = adapt(checked_input(argument.at(sizes), inputs[n]))
        for n, argument in self._other_outputs:
            results[n] = empty_beside(given, argument.at(sizes).shape, argument.dtype)
        outputs = [None if x is None else adapt(x) for x in results]
        for present, dtype, pasts, presents in self._groups:
            for n in (n for n in pasts if inputs[n].dtype != dtype):
                checked_input(call.inputs[n], inputs[n])  # It says what is wrong.
            axis, arrays = present.cache_axis, [inputs[n] for n in pasts]
            length = value_of(present.extents[axis], sizes)
            if isinstance(arrays[0], DeviceArray):
                before, caches = arrays[0].grown(arrays, axis, length)
            else:
                before, caches = Caches.grown(arrays, axis, length, adapt)
            for n, tensor in zip(pasts, before, strict=True):
                inputs[n] = tensor
            for n, tensor, view in zip(presents, caches.tensors, caches.views(), strict=True):
                outputs[n], results[n] = tensor, view
        self._launch(call, inputs + outputs)
        return results
