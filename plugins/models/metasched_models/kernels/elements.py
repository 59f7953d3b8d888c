"""A tensor as the expression for its element at an index, and TE stages that store one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te

from metasched.sizes import Extent, Size, bounds, maximum

Index = Sequence[Any]
Element = Callable[[Index], Any]


@dataclass(frozen=True, eq=False)
class Stored:
    tensor: te.Tensor
    node: object = None
    """That of which it is the stage, where that is known."""

    def __call__(self, index: Index) -> Any:
        return self.tensor(*index)


def stored(shape: Sequence[Any], element: Element, name: str) -> Stored:
    axes = [f"i{dim}" for dim in range(len(shape))]
    return Stored(te.compute(shape, lambda *index: element(index), name, varargs_names=axes))


def as_tensor(shape: Sequence[Any], element: Element, name: str) -> te.Tensor:
    """A new stage, unless it is stored already."""
    return (element if isinstance(element, Stored) else stored(shape, element, name)).tensor


class Variables:
    """A kernel's open sizes. They are named in the order of use, so equal kernels stay equal."""

    def __init__(self) -> None:
        self.by_size: dict[Size, Any] = {}

    def extent(self, extent: Extent) -> Any:
        if not isinstance(extent, Size):
            return extent
        if extent not in self.by_size:
            self.by_size[extent] = te.var(f"n{len(self.by_size)}", "int32")
        return self.by_size[extent]

    def shape(self, extents: Sequence[Extent]) -> tuple[Any, ...]:
        return tuple(map(self.extent, extents))

    def value(self, value: Extent) -> Any:
        """It may be negative, which a variable never is."""
        low = bounds(value)[0]
        if low >= 0 or not isinstance(value, Size) or value in self.by_size:
            return self.extent(value)
        if math.isfinite(low):
            return self.extent(value - int(low)) + int(low)
        return self.extent(maximum(value, 0)) - self.extent(maximum(-value, 0))
