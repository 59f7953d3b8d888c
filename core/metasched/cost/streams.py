"""How loop nests move through memory, and what that asks of a cache."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tvm import ir

from metasched.cost.nests import Level, Nest
from metasched.ir.exprs import evaluate
from metasched_runtime.signature import Array

LINE_BYTES = 64
_MAX_ACCESSES = 32


class Footprint(NamedTuple):
    nbytes: float
    """In whole cache lines."""
    run: float
    """The bytes that lie together."""


@dataclass(frozen=True, eq=False)
class Stream:
    """A nest's accesses to one buffer that move in step, such as the taps of a stencil."""

    buffer: ir.Var
    itemsize: int
    shape: Array
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """For each loop, the elements that a step moves it."""
    starts: Array
    """For each access, the index that it starts at."""
    private_from: int
    """How many of the loops lie outside all uses of the buffer, and so reuse its memory."""

    def changes_in(self, loop: int) -> bool:
        """Whether it meets other values at each step of that loop."""
        return loop < self.private_from or self.strides[loop] != 0

    @cached_property
    def offsets(self) -> Array:
        """For each access, the element that it starts at."""
        return np.asarray(self.starts @ _pitches(self.shape))

    @cached_property
    def footprints(self) -> list[Footprint]:
        """For each loop, what it and those inside it touch. Last, what one iteration does."""
        taps = zip(_pitches(self.shape).tolist(), np.ptp(self.starts, axis=0) + 1, strict=True)
        steps = [(pitch, int(count)) for pitch, count in taps if count > 1]
        found = [self._footprint(steps)]
        for stride, extent in zip(self.strides[::-1], self.extents[::-1], strict=True):
            if moves := stride and extent > 1:
                steps.append((abs(stride), extent))
            found.append(self._footprint(steps) if moves else found[-1])
        return found[::-1]

    def _footprint(self, steps: Sequence[tuple[int, int]]) -> Footprint:
        """The steps span a lattice. One that lands inside the last dimension only lengthens it."""
        counts, unit = [1.0], 1
        for stride, extent in sorted(steps):
            if stride <= unit * counts[-1] or stride * self.itemsize <= LINE_BYTES:
                counts[-1] += stride / unit * (extent - 1)
            else:
                counts.append(extent)
                unit = stride
        run = counts[0] * self.itemsize
        if self.private_from:  # The compiler packs it tight.
            run, counts = math.prod(counts) * self.itemsize, []
        nbytes = max(run, LINE_BYTES) * math.prod(counts[1:])
        return Footprint(min(nbytes, self._nbytes), min(run, self._nbytes))

    @cached_property
    def _nbytes(self) -> float:
        return float(self.shape.prod(dtype=float)) * self.itemsize


class Memory:
    """The streams of a program's nests. Nests under one loop share the caches while it runs."""

    def __init__(self, found: Sequence[Nest], kept: Collection[ir.Var]) -> None:
        """The buffers in `kept` outlive a call."""
        users = defaultdict(list)
        for nest in found:
            for buffer in {buffer for buffer, _ in nest.accesses}.difference(kept):
                users[buffer].append(nest.levels)
        self._depths = depths = {buffer: _shared_depth(own) for buffer, own in users.items()}
        self.streams = {nest: _streams(nest, depths) for nest in found}
        """For each nest, the store's first."""
        held: dict[Level | None, dict[ir.Var, float]] = defaultdict(dict)
        for nest, streams in self.streams.items():
            for stream in streams:
                for level, (nbytes, _) in zip((None, *nest.levels), stream.footprints, strict=True):
                    held[level][stream.buffer] = max(nbytes, held[level].get(stream.buffer, 0))
        self._held = {level: sum(own.values()) for level, own in held.items()}

    def held(self, level: Level | None = None) -> float:
        """The bytes that one iteration of a loop touches, or with None the whole program."""
        return self._held.get(level, 0.0)

    def is_handed_on(self, buffer: ir.Var) -> bool:
        """Whether it is a temporary between two passes, which may be on different threads."""
        return self._depths.get(buffer) == 0

    def sharers(self, nest: Nest) -> int:
        """How many nests lie under its outermost loop."""
        return sum(other.levels[:1] == nest.levels[:1] for other in self.streams)

    def reuse_depth(self, nest: Nest, capacity: float) -> int:
        """The outermost loop whose iterations find what the last one left in such a cache."""
        fits = (n for n, level in enumerate(nest.levels) if self.held(level) <= capacity)
        return next(fits, len(nest.levels))

    def traffic(self, nest: Nest, capacity: float) -> list[Footprint]:
        """For each stream, the bytes that enter such a cache in one call, and in what runs."""
        depth = self.reuse_depth(nest, capacity)
        visits = math.prod(level.extent for level in nest.levels[:depth])
        return [
            Footprint(visits * nbytes * (stream.private_from <= depth), run)
            for stream in self.streams[nest]
            for nbytes, run in [stream.footprints[depth]]
        ]


def _shared_depth(nests: Sequence[Sequence[Level]]) -> int:
    return sum(len(set(levels)) == 1 for levels in zip(*nests, strict=False))


def _streams(nest: Nest, depths: Mapping[ir.Var, int]) -> list[Stream]:
    extents = tuple(level.extent for level in nest.levels)
    last = np.array(extents, np.int64) - 1
    # Evaluate every index at the origin, one step along each loop, and each loop's far end.
    points = np.vstack([np.zeros_like(last), np.diag(np.minimum(last, 1)), np.diag(last)])
    values = nest.values(points.T)

    shapes: dict[ir.Var, Array] = {}
    starts = defaultdict(list)
    for buffer, indices in nest.accesses[:_MAX_ACCESSES]:
        if buffer not in shapes:
            sizes = (evaluate(size, nest.typical) or 1 for size in buffer.shape)
            shapes[buffer] = np.fromiter(sizes, np.int64)
        at = np.zeros((len(shapes[buffer]), len(points)), np.int64)
        for dim, index in enumerate(indices):
            at[dim] = evaluate(index, values)
        step, reach = (_pitches(shapes[buffer]) @ (at[:, 1:] - at[:, :1])).reshape(2, -1)
        strides = np.where(step, step, reach // np.maximum(last, 1))
        strides[: depths.get(buffer, 0)] = 0
        starts[buffer, tuple(strides.tolist())].append(at[:, 0])
    return [
        Stream(x, max(1, x.dtype.bits // 8), shapes[x], extents, strides, np.array(own), depth)
        for (x, strides), own in starts.items()
        for depth in [depths.get(x, 0)]
    ]


def _pitches(shape: Array) -> Array:
    return np.cumprod(np.append(shape[1:], 1)[::-1])[::-1][: len(shape)]
