"""What operators tell the check as they are read: which inputs are lengths, which sizes matter."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from metasched.sizes import Extent, Size, maximum, minimum, value_of

from .nodes import Input, Map, Node, Reshape


@dataclass
class Hints:
    lengths: dict[str, tuple[Extent, Extent]] = field(default_factory=dict)
    """For some inputs, their least and their greatest valid value."""
    margins: list[Size] = field(default_factory=list)
    """Some behaviour, such as a window's, shows only where one of these is not negative."""

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    def lengths_at(self, sizes: Mapping[str, int]) -> dict[str, range]:
        ends = {name: [value_of(end, sizes) for end in x] for name, x in self.lengths.items()}
        return {name: range(min(low, high), high + 1) for name, (low, high) in ends.items()}


_collector: ContextVar[Hints] = ContextVar("hints")


def is_length(x: Node, least: Extent, most: Extent) -> None:
    """It matters only if `x` is an input."""
    while isinstance(x.op, Reshape) or x.op == Map("cast"):
        (x,) = x.inputs
    if isinstance(x.op, Input):
        lengths = _collector.get(Hints()).lengths
        low, high = lengths.get(x.op.name, (least, most))
        lengths[x.op.name] = maximum(low, least), minimum(high, most)


def worth_checking(margin: Extent) -> None:
    margins = _collector.get(Hints()).margins
    if isinstance(margin, Size) and margin not in margins:
        margins.append(margin)
