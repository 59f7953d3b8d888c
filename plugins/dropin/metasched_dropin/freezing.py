"""`freeze`: which of a graph's inputs a build packs, and which build a call may use.

One graph may serve several modules, so each set of parameters gets a build. A buffer is often
state, so one that has been replaced or updated becomes an ordinary input again.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


class Frozen(Generic[T]):
    def __init__(self, positions: Collection[int]) -> None:
        """Of the graph's parameters and buffers, among its inputs."""
        self._positions = sorted(positions)
        self._builds: dict[tuple[int, ...], _Build[T]] = {}

    def build_for(self, args: Sequence[Any], make: Callable[[Collection[int]], T]) -> T:
        """`make` gets the positions of the inputs to pack."""
        parameters = [args[n] for n in self._positions if type(args[n]) is torch.nn.Parameter]
        key = tuple(map(id, parameters))
        build = self._builds.get(key)
        if build is None or not build.is_alive():
            self._builds = {k: each for k, each in self._builds.items() if each.is_alive()}
            packed = self._positions
        elif changed := build.changed(args):
            packed = [n for n in build.packed if n not in changed]
        else:
            return build.made
        self._builds[key] = _Build(make(packed), packed, args)
        return self._builds[key].made


class _Build(Generic[T]):
    def __init__(self, made: T, packed: Sequence[int], args: Sequence[Any]) -> None:
        self.made, self.packed = made, packed
        buffers = {n: args[n] for n in packed if type(args[n]) is not torch.nn.Parameter}
        self._parameters = [weakref.ref(args[n]) for n in packed if n not in buffers]
        self._buffers = {n: (weakref.ref(x), _version(x)) for n, x in buffers.items()}

    def is_alive(self) -> bool:
        """If not, other parameters may have taken the identities of its own."""
        return all(parameter() is not None for parameter in self._parameters)

    def changed(self, args: Sequence[Any]) -> set[int]:
        kept = self._buffers.items()
        return {n for n, (x, version) in kept if x() is not args[n] or _version(args[n]) != version}


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)
