"""The random choices that every family makes: sizes, operands and elementwise functions."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tvm import te

T = TypeVar("T")

_OPEN_SHARE = 0.2
_FUNCTIONS: list[Callable[[Any], Any]] = [
    lambda x: te.max(x, 0.0),
    lambda x: x * 0.5 + 1,
    lambda x: x * x,
    lambda x: x / (1 + te.abs(x)),
    lambda x: te.sqrt(1 + x * x),
    te.sigmoid,
    te.tanh,
]


class Draws:
    """Those for one workload."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.constants: list[str] = []
        self.typical: dict[str, int] = {}
        """The value that each open size is timed at."""
        self._names = 0

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def one_of(self, *options: T) -> T:
        return self.rng.choice(options)

    def size(self, least: int, most: int) -> int:
        """Even on a scale of doublings. As in real programs, most are round and some are not."""
        size = math.exp(self.rng.uniform(math.log(least), math.log(most)))
        step = 2 ** max(0, int(math.log2(size)) - self.one_of(0, 1, 1, 2, 2, 3, 20))
        return max(least, round(size / step) * step)

    def length(self, least: int, most: int) -> Any:
        """A size that may be left open."""
        size = self.size(least, most)
        if self.typical or not self.chance(_OPEN_SHARE):
            return size
        self.typical["n"] = size
        return te.var("n")

    def tensor(self, *shape: Any) -> te.Tensor:
        return te.placeholder(shape, name=self._name())

    def weight(self, *shape: Any) -> te.Tensor:
        """A tensor that may be constant."""
        tensor = self.tensor(*shape)
        if all(isinstance(size, int) for size in shape) and self.chance(0.6):
            self.constants.append(tensor.op.name)
        return tensor

    def stage(self, shape: Sequence[Any], body: Callable[..., Any]) -> te.Tensor:
        return te.compute(tuple(shape), lambda *index: body(*index), self._name())

    def reduction(
        self,
        shape: Sequence[Any],
        over: Sequence[Any],
        term: Callable[..., Any],
        fold: Any = te.sum,
    ) -> te.Tensor:
        """`term` gets the indices of `shape`, and then those of `over`."""
        axes = [te.reduce_axis((0, size), self._name()) for size in over]
        return self.stage(shape, lambda *index: fold(term(*index, *axes), axes))

    def function(self) -> Callable[[Any], Any]:
        return self.rng.choice(_FUNCTIONS)

    def mapped(self, x: te.Tensor) -> te.Tensor:
        function = self.function()
        return self.stage(x.shape, lambda *index: function(x(*index)))

    def finished(self, x: te.Tensor) -> list[te.Tensor]:
        """Any further inputs, and then `x` after an epilogue or none."""
        if self.chance(0.4):
            return [x]
        other = self.tensor(*x.shape[self.one_of(0, -1, -1) :])
        total = self.stage(x.shape, lambda *index: x(*index) + other(*index[-other.ndim :]))
        return [other, self.mapped(total) if self.chance(0.6) else total]

    def _name(self) -> str:
        self._names += 1
        return f"t{self._names}"
