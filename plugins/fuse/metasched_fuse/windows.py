"""Turning a tile's accesses to its windows into accesses to the tensors themselves."""

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from metasched.rules import OpenExtent, Reject, Rewriter, find, substitute

from .frames import Window
from .spans import TileLoop, shape_of


class Rebinding:
    """A window may reach past its tensor's edge, for values that are never used.

    Loads then repeat the nearest row, or give zero where a vector or a chunk runs over the edge.
    Stores are left out.
    """

    def __init__(
        self, windows: Sequence[Window], loops: Sequence[TileLoop], chunks: TileLoop | None
    ) -> None:
        self._windows = {window.buffer: window for window in windows}
        self._chunks = chunks
        self._kept: dict[ir.Var, tuple[ir.Var, list[ir.Var]]] = {}
        analyzer = sym.Analyzer()
        for loop in loops:
            analyzer.bind(loop.counter, ir.Range(tirx.const(0, loop.counter.ty), loop.count))
        self._overruns = {window: _overruns(window, analyzer) for window in windows}

    def is_awkward(self, window: Window) -> bool:
        """Whether it is other than one stretch of memory within its tensor."""
        pairs = zip(window.region, shape_of(window.source), strict=True)
        inner = [(span.extent, size) for span, size in pairs]
        first = next((dim for dim, (extent, _) in enumerate(inner) if extent > 1), len(inner))
        is_strided = any(extent != size for extent, size in inner[first + 1 :])
        return is_strided or any(map(any, self._overruns[window]))

    def is_masked(self, window: Window) -> bool:
        overruns = enumerate(self._overruns[window])
        return any(any(ends) and self._needs_zeros(window, dim) for dim, ends in overruns)

    def keep(self, buffer: ir.Var, loops: Sequence[TileLoop], rewriter: Rewriter) -> None:
        """Give every iteration of `loops` its own copy of `buffer`, which outlasts them."""
        counts = [OpenExtent(x.count, 1) if x.is_open else int(x.steps) for x in loops]
        shape = [*counts, *map(int, buffer.shape)]
        whole = rewriter.buffer(str(buffer.name), shape, str(buffer.dtype))
        self._kept[buffer] = whole, [loop.counter for loop in loops]

    def __call__(self, statement: tirx.Stmt) -> tirx.Stmt:
        changes = [
            (s_tir.SBlockRealize, self._realize),
            (s_tir.SBlock, self._block),
        ]
        accesses = [(ir.TensorLoad, self._load), (tirx.BufferStore, self._store)]
        return tvm_ffi.structural_map(tvm_ffi.structural_map(statement, changes), accesses)

    def _load(self, load: ir.TensorLoad) -> Any:
        if load.source in self._kept:
            whole, prefix = self._kept[load.source]
            return tirx.BufferLoad(whole, [*prefix, *load.indices])
        window = self._windows.get(load.source)
        if window is None:
            return load
        indices, tests = self.source_of(window, load.indices)
        return or_zero(tirx.BufferLoad(window.source, indices), tests)

    def source_of(self, window: Window, within: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Where to load an element from, and the tests that it must pass not to be zero."""
        indices, tests = indices_of(window, within), []
        for dim, (is_low, is_high) in enumerate(self._overruns[window]):
            index, size = indices[dim], window.source.shape[dim]
            if self._needs_zeros(window, dim):
                tests += [index >= 0] * is_low + [index < size] * is_high
            else:
                index = tirx.min(index, size.astype(index.ty) - 1) if is_high else index
                indices[dim] = tirx.max(index, 0) if is_low else index
        return indices, tests

    def destination_of(self, window: Window, within: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Where to store an element, and the tests that it must pass to be stored."""
        indices = indices_of(window, within)
        ends = zip(indices, window.source.shape, self._overruns[window], strict=True)
        return indices, [index < size for index, size, (_, is_high) in ends if is_high]

    def _needs_zeros(self, window: Window, dim: int) -> bool:
        moving = set(find([x for x, _ in window.region[dim].origin], ir.Var))
        is_chunked = self._chunks is not None and self._chunks.counter in moving
        is_lanes = all(span.extent == 1 for span in window.region[dim + 1 :])
        may_be_empty = shape_of(window.source)[dim] is None and window.region[dim].start != 0
        return is_chunked or may_be_empty or (is_lanes and window.region[dim].extent > 1)

    def _store(self, store: tirx.BufferStore) -> tirx.BufferStore:
        if store.buffer in self._kept:
            whole, prefix = self._kept[store.buffer]
            return tirx.BufferStore(whole, store.value, [*prefix, *store.indices])
        window = self._windows.get(store.buffer)
        if window is None:
            return store
        return tirx.BufferStore(window.source, store.value, indices_of(window, store.indices))

    def _realize(self, node: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
        store = node.block.body
        window = self._windows.get(store.buffer) if isinstance(store, tirx.BufferStore) else None
        if window is None:
            return node
        bound = {x.var: i for x, i in zip(node.block.iter_vars, node.iter_values, strict=True)}
        _, tests = self.destination_of(window, [substitute(x, bound) for x in store.indices])
        return s_tir.SBlockRealize(node.iter_values, tirx.all(node.predicate, *tests), node.block)

    def _block(self, node: s_tir.SBlock) -> s_tir.SBlock:
        matches = [
            s_tir.MatchBufferRegion(x.buffer, self._exact_region(x.source))
            for x in node.match_buffers
        ]
        reads, writes = ([self._region(x) for x in side] for side in (node.reads, node.writes))
        rest = node.body, node.init, node.alloc_buffers, matches, node.annotations
        return s_tir.SBlock(node.iter_vars, reads, writes, node.name_hint, *rest)

    def _region(self, region: Any) -> Any:
        if region.source in self._kept:
            return self._exact_region(region)
        window = self._windows.get(region.source)
        return region if window is None else all_of(window.source)

    def _exact_region(self, region: Any) -> Any:
        if region.source in self._kept:
            whole, prefix = self._kept[region.source]
            return tirx.BufferRegion(whole, [*map(_just, prefix), *region.region])
        window = self._windows.get(region.source)
        if window is None:
            return region
        if self.is_awkward(window):
            raise Reject("an intrinsic would write straight into a tile of the result")
        extents = iter(each.extent for each in region.region)
        starts = indices_of(window, [each.min for each in region.region])
        ranges = [
            ir.Range.from_min_extent(start, next(extents)) if span.extent > 1 else _just(start)
            for start, span in zip(starts, window.region, strict=True)
        ]
        return tirx.BufferRegion(window.source, ranges)


def or_zero(value: Any, tests: Sequence[Any]) -> Any:
    """It is not evaluated unless they all hold."""
    return tirx.if_then_else(tirx.all(*tests), value, tirx.const(0, value.ty)) if tests else value


def all_of(buffer: ir.Var) -> Any:
    return tirx.BufferRegion(buffer, [ir.Range(tirx.const(0, n.ty), n) for n in buffer.shape])


def _just(index: Any) -> ir.Range:
    return ir.Range.from_min_extent(index, tirx.const(1, index.ty))


def indices_of(window: Window, within: Sequence[Any]) -> list[Any]:
    dtype, local = window.buffer.shape[0].ty, iter(within)
    return [span.first(dtype) + (next(local) if span.extent > 1 else 0) for span in window.region]


def _overruns(window: Window, analyzer: sym.Analyzer) -> list[tuple[bool, bool]]:
    """For each dimension, whether it may start too low, and whether it may end too high."""
    dtype, found = window.buffer.shape[0].ty, []
    for span, size in zip(window.region, window.source.shape, strict=True):
        first = span.first(dtype)
        fits = analyzer.can_prove(first + span.extent <= size, sym.ProofStrength.SYMBOLIC_BOUND)
        found.append((not analyzer.can_prove(first >= 0), not fits))
    return found
