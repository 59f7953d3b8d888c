"""How a window slides over data, which is made channels-last between transposes that cancel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched.sizes import Extent, Size, bounds, maximum, minimum

from ...graph.constraints import require_at_most
from ...graph.nodes import Axes, Node, Pool, Reducer, Shape, Unsupported, constant, node
from ...graph.symbolic import iota
from ...graph.tensors import along, apply, move_axis, pad
from .table import known


@dataclass(frozen=True)
class Window:
    """How a window slides along one dimension."""

    extent: Extent
    taps: int
    stride: int
    dilation: int
    before: Extent
    after: Extent
    rounds_up: bool = False

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> Extent:
        room = self.before + self.extent + self.after - self.reach
        if not self.rounds_up:
            if bounds(room)[1] < 0:
                raise Unsupported(f"its window of {self.reach} is larger than its padded input")
            require_at_most(self.reach, room + self.reach)
            return room // self.stride + 1
        # A last window that would start in the padding is dropped.
        last = minimum(room + self.stride - 1, self.before + self.extent - 1) // self.stride
        if isinstance(last, Size):
            require_at_most(0, last)
        return last + 1

    @property
    def overhang(self) -> Extent:
        """How far the last window reaches past the data. If that varies, the most that it can."""
        past = (self.count - 1) * self.stride + self.reach - self.before - self.extent
        if isinstance(past, Size):
            return self.after + (self.stride - 1) * self.rounds_up
        return max(0, past)

    def terms(self, with_padding: bool) -> Node:
        """How many of each window's taps fall on the data, or on that and its padding."""
        margins = (self.before, self.after) if with_padding else (0, 0)
        if margins[0] == self.before and bounds(self.overhang - margins[1])[1] <= 0:
            return constant([self.taps])
        terms = apply("sub", *self._taps_within(*margins)[::-1])
        is_uniform = terms.value is not None and len(set(terms.value)) == 1
        return along(terms, 0, slice(1)) if is_uniform else terms

    def places(self) -> Any:
        """Where each window's taps fall. One in the padding repeats the nearest on the data."""
        first, end = (known(taps)[:, None] for taps in self._taps_within(0, 0))
        taps, starts = np.clip(np.arange(self.taps), first, end - 1), known(self._starts())
        return (starts[:, None] + taps * self.dilation).clip(0, int(self.extent) - 1)

    def _starts(self) -> Node:
        return iota((self.count,), -self.before, self.stride)

    def _taps_within(self, before: Extent, after: Extent) -> list[Node]:
        """For each window, the range of its taps that are on the data with these margins."""
        gaps = (apply("sub", at, self._starts()) for at in (-before, self.extent + after))
        spans = (apply("add", apply("max", gap, 0), self.dilation - 1) for gap in gaps)
        return [apply("min", apply("div", span, self.dilation), self.taps) for span in spans]


def windows_over(
    extents: Shape,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **others: Any,
) -> list[Window]:
    if others:
        raise Unsupported(f"the attribute '{min(others)}' is not supported")
    windows, rank = [], len(extents)
    for dim, (extent, taps) in enumerate(zip(extents, kernel_shape, strict=True)):
        stride, dilation = (values[dim] if values else 1 for values in (strides, dilations))
        margins: Sequence[Extent] = pads[dim::rank] if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = (extent - 1) // stride * stride + (taps - 1) * dilation + 1 - extent
            margins = halves(maximum(0, total), auto_pad == "SAME_UPPER")
        before, after = margins
        windows.append(Window(extent, taps, stride, dilation, before, after, bool(ceil_mode)))
    return windows


def halves(total: Extent, is_larger_last: bool) -> tuple[Extent, Extent]:
    less, more = total // 2, total - total // 2
    return (less, more) if is_larger_last else (more, less)


def padded(x: Node, windows: list[Window], value: float) -> Node:
    before, after = [w.before for w in windows], [w.overhang for w in windows]
    return pad(move_axis(x, 1, -1), [0, *before, 0], [0, *after, 0], value)


def steps(windows: list[Window]) -> tuple[Axes, Axes]:
    return tuple(w.stride for w in windows), tuple(w.dilation for w in windows)


def pooled(reducer: Reducer, data: Node, windows: list[Window]) -> Node:
    """Of data that is `padded`. The result has its channels first again."""
    op = Pool(reducer, tuple(w.taps for w in windows), *steps(windows))
    shape = (data.shape[0], *(w.count for w in windows), data.shape[-1])
    return move_axis(node(op, [data], shape), -1, 1)
