"""One tile's view of its stages: each tensor is a window, which looks like a small tensor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import find, substitute

from .spans import Place, Region, Span, Tile, region_of, tile_of, union
from .stages import Read, Stage
from .streaming import Stream, with_end_guarded

_WORTH_A_COPY = 8  # Uses of each element.


@dataclass(frozen=True, eq=False)
class Window:
    """`buffer` stands for `region` of `source`, less its dimensions of extent 1."""

    buffer: ir.Var
    source: ir.Var
    region: Region
    is_reused: bool = False

    @functools.cached_property
    def variables(self) -> frozenset[ir.Var]:
        """Those that move it."""
        return frozenset(find([x for span in self.region for x, _ in span.origin], ir.Var))


class Frame:
    def __init__(self, stream: Stream, sizes: Sequence[int]) -> None:
        tile = tile_of(stream, sizes)
        if tile.chunks and tile.chunks.is_ragged:
            tile = tile_of(with_end_guarded(stream), sizes)
        self.tile, self.stream, self.dtype = tile, tile.stream, stream.results[0].axes[0].var.ty
        self.own = {x: self._window(x, region) for x, region in tile.regions.items()}
        """For each buffer that the stages write."""
        self.results = [self.own[stage.buffer] for stage in stream.results]
        self._views = self._outer_windows(tile)
        self.inputs = list(dict.fromkeys(self._views.values()))

    def window_of(self, read: Read) -> Window:
        return self._views.get(read) or self.own[read.buffer]

    def value(
        self,
        stage: Stage,
        within: Mapping[ir.Var, Any],
        load: Callable[[Read, ir.TensorLoad], Any] = lambda _, element: element,
        part: Any = None,
    ) -> Any:
        """Its formula, or a `part` of that, at these places within the spans of its axes.

        `load` may put something else in place of each window's element.
        """
        place, zero = self.tile.places[stage], tirx.const(0, self.dtype)
        local = {var: within.get(var, zero) for var in place}
        whole = {
            var: (span.first(self.dtype) + local[var]).astype(var.ty) for var, span in place.items()
        }
        reads = {read.load: read for read in stage.reads}

        def element(node: ir.TensorLoad) -> Any:
            read = reads[node]
            return load(read, _load(read, self.window_of(read), place, local, whole))

        formula = stage.value if part is None else part
        return substitute(tvm_ffi.structural_map(formula, (ir.TensorLoad, element)), whole)

    def _window(self, source: ir.Var, region: Region, *, is_reused: bool = False) -> Window:
        extents = [span.extent for span in region if span.extent > 1] or [1]
        shape = [tirx.const(extent, self.dtype) for extent in extents]
        buffer = tirx.decl_buffer(shape, source.dtype, f"{source.name}_tile", layout=None)
        return Window(buffer, source, region, is_reused)

    def _outer_windows(self, tile: Tile) -> dict[Read, Window]:
        """Neighbouring reads share one. Each column of a table of points gets its own."""
        keys: dict[Read, Any] = {}
        regions: dict[Any, Region] = {}
        reused = set()
        for stage in tile.stream.stages:
            place = tile.places[stage]
            for read in (read for read in stage.reads if read.buffer not in tile.regions):
                own = region_of(read, place, through_clamps=False)
                anchors = [(x.origin, x.start if x.extent == 1 else None) for x in own]
                key = keys[read] = read.buffer, *anchors
                regions[key] = union(regions.get(key, own), own, read.buffer)
                idle = (span.extent for var, span in place.items() if var not in read.variables)
                if max(idle, default=1) >= _WORTH_A_COPY:
                    reused.add(key)
        windows = {k: self._window(k[0], x, is_reused=k in reused) for k, x in regions.items()}
        return {read: windows[key] for read, key in keys.items()}


frames = functools.lru_cache(maxsize=256)(Frame)


def _load(read: Read, window: Window, place: Place, local: Any, whole: Any) -> Any:
    dtype, indices = window.buffer.shape[0].ty, []
    for dim, (own, span) in enumerate(zip(region_of(read, place), window.region, strict=True)):
        form = read.forms[dim]
        if span.extent == 1:
            continue
        if form is not None and own.origin == span.origin:
            steps = [(local[var], place[var].start, n) for var, n in form.items() if var in place]
            offset = form.get(None, 0) + sum(start * n for _, start, n in steps) - span.start
            indices.append(sum((i * n for i, _, n in steps), tirx.const(0, dtype)) + offset)
            continue
        index = substitute(read.load.indices[dim], whole).astype(dtype) - span.first(dtype)
        if any(place.get(var, Span(1)).origin for var in find(read.load.indices[dim], ir.Var)):
            index = tirx.max(tirx.min(index, span.extent - 1), 0)  # A tile may reach past the end.
        indices.append(index)
    return tirx.BufferLoad(window.buffer, indices or [tirx.const(0, dtype)])
