"""How the dimensions of shapes correspond: across a reshape, a broadcast and a slice."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TypeVar

from metasched.sizes import Extent, Size, bounds, maximum, minimum, names_in

from .constraints import can_equal, is_at_most_one, require_at_most, require_equal
from .nodes import Axes, Shape, Unsupported, is_fixed

T = TypeVar("T")
Group = tuple[list[int], list[int]]

_ENDLESS = 10**9
"""Exporters write this or more for a slice that runs to the end."""


def groups(old: Shape, new: Shape) -> list[Group]:
    """The shortest runs of dimensions that hold the same elements. Those of 1 are in none.

    (6, 1, 20) and (2, 3, 20) give ([0], [0, 1]) and ([2], [2]). With open extents, only a
    requirement may make the sides of the last run equal.
    """
    left, right = ([dim for dim, n in enumerate(shape) if n != 1] for shape in (old, new))
    found: list[Group] = []
    while left and right:
        before, after = (
            list(itertools.accumulate((shape[dim] for dim in dims), lambda a, b: a * b))
            for shape, dims in ((old, left), (new, right))
        )
        ends = ((n + 1, after.index(size) + 1) for n, size in enumerate(before) if size in after)
        taken, given = next(ends, (len(left), len(right)))
        found.append((left[:taken], right[:given]))
        left, right = left[taken:], right[given:]
    if left or right:
        last = found.pop() if found else ([], [])
        found.append((last[0] + left, last[1] + right))
    return found


def counterparts(dims: Collection[int], old: Shape, new: Shape) -> list[int] | None:
    """The dimensions of `new` that hold just what `dims` of `old` hold, if there are such."""
    touched = [(a, b) for a, b in groups(old, new) if any(dim in dims for dim in a)]
    is_whole = all(dim in dims for a, _ in touched for dim in a)
    return [dim for _, b in touched for dim in b] if is_whole else None


def reshaped(old: Shape, new: Shape) -> Shape:
    """`new` with its -1 filled in. It has to hold as many elements as `old`."""
    size, given = math.prod(old), [n for n in new if n != -1]
    refusal = Unsupported(f"cannot reshape {list(old)} to {list(new)}")
    if len(given) < len(new):
        if len(given) + 1 < len(new) or 0 in given:
            raise refusal
        missing = _quotient(size, given)
        new = tuple(missing if n == -1 else n for n in new)
    for extent in new:
        require_at_most(0, extent)
    if math.prod(new) != size:
        if is_fixed((*old, *new)):
            raise refusal
        ours, theirs = groups(old, new)[-1]
        left, right = Counter(old[dim] for dim in ours), Counter(new[dim] for dim in theirs)
        require_equal(*(math.prod(rest.elements()) for rest in (left - right, right - left)))
    return tuple(n if isinstance(n, Size) else int(n) for n in new)


def _quotient(size: Extent, divisors: Sequence[Extent]) -> Extent:
    """Open divisors cancel where they can, so that they may be 0."""
    rest: Extent = 1
    for divisor in divisors:
        if isinstance(divisor, Size) and size % divisor == 0:
            size //= divisor
        else:
            rest *= divisor
    require_at_most(1, rest)
    return size // rest


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Open extents do not broadcast: two that meet have to be equal."""

    def common(a: Extent, b: Extent) -> Extent:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        for one, other in ((a, b), (b, a)):
            if is_at_most_one(one):
                require_equal(one, 1)
                return other
        if not can_equal(a, b):
            raise Unsupported(f"cannot broadcast {' with '.join(str(list(x)) for x in shapes)}")
        return simpler(a, b)

    result: list[Extent] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim in range(-len(shape), 0):
            result[dim] = common(result[dim], shape[dim])
    return tuple(result)


def simpler(a: Extent, b: Extent) -> Extent:
    """Of two forms of one extent."""
    return min(a, b, key=lambda x: (isinstance(x, Size), str(x).count("("), len(names_in(x))))


def sliced_range(extent: Extent, part: slice) -> tuple[Extent, int, Extent]:
    """The start, the step and the length of `range(extent)[part]`."""
    if is_fixed((extent, part.start, part.stop)):
        taken = range(extent)[part]
        return taken.start, taken.step, len(taken)
    step = 1 if part.step is None else int(part.step)
    if step > 0:
        start = 0 if part.start is None else maximum(_position(part.start, extent), 0)
        stop = extent if part.stop is None else maximum(_position(part.stop, extent), 0)
        span = minimum(stop, extent) - minimum(start, extent)
    else:  # As in ONNX, a start before the first element means that one.
        start = extent if part.start is None else maximum(_position(part.start, extent), 0)
        stop = -1 if part.stop is None else maximum(_position(part.stop, extent), -1)
        start = minimum(start, extent - 1)
        span = start - stop
    return start, step, (maximum(span, 0) + abs(step) - 1) // abs(step)


def _position(index: Extent, extent: Extent) -> Extent:
    """Counted from the start. An open index has to keep to one side of zero."""
    if not isinstance(index, Size) and abs(index) >= _ENDLESS:
        if abs(index) < 2**31 - 1:
            require_at_most(extent + 1, abs(index))
        return extent if index > 0 else -1
    if bounds(index)[0] < 0 and bounds(index)[1] <= 0:
        require_at_most(index, -1)
        return index + extent
    require_at_most(0, index)
    return index


def inverse(order: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(values: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(values[dim] for dim in order)
