"""Stages whose places or lengths come from data: scatters, and reductions of segments.

Each takes time in proportion to its terms, and combines them in their order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir, s_tir, te, tirx
from tvm_ffi import structural_equal as same
from tvm_ffi import structural_map

from metasched.ir.exprs import constant, find
from metasched.ir.externs import assignment, axes_over, block_of, buffer_like, extern, in_loops

Combine = Callable[[Any, Any], Any]
"""From the value so far and a term, to the next value."""


def scatter(
    old: te.Tensor, places: te.Tensor, terms: te.Tensor, axis: int, combine: Combine
) -> te.Tensor:
    """`old`, with each term combined into the element that its place names along `axis`.

    `places` broadcasts to the shape of `terms`. A place that is out of range is skipped.
    """
    inputs = {x: buffer_like(x) for x in (old, places, terms)}
    result, axes = buffer_like(old, "scatter"), axes_over(terms.shape, axis)
    index = [each.var for each in axes]
    at = [0 if constant(n) == 1 else i for i, n in zip(index, places.shape, strict=True)]
    place = tirx.BufferLoad(inputs[places], at)
    target = [*index[:axis], place.astype(index[axis].ty), *index[axis + 1 :]]
    value = combine(tirx.BufferLoad(result, target), tirx.BufferLoad(inputs[terms], index))
    is_inside = _is_inside(place, old.shape[axis])
    update = tirx.IfThenElse(is_inside, tirx.BufferStore(result, value, target), None)
    nests = assignment(result, inputs[old]), in_loops(block_of("updates", axes, update))
    return extern(nests, inputs, [result])[0]


def reduce_segments(
    terms: te.Tensor, starts: te.Tensor, ends: te.Tensor, combine: Combine, first: Any
) -> te.Tensor:
    """Row n is `first`, combined with the rows of `terms` from `starts[n]` up to `ends[n]`."""
    inputs = {x: buffer_like(x) for x in (terms, starts, ends)}
    result = buffer_like(terms, "segments", (*starts.shape, *terms.shape[1:]))
    axes = axes_over(result.shape)
    index, length = [each.var for each in axes], terms.shape[0]

    def border(x: te.Tensor) -> Any:
        given = tirx.BufferLoad(inputs[x], index[:1])
        return tirx.max(tirx.min(given, length.astype(given.ty)), 0).astype(length.ty)

    row = ir.Var("row", length.ty)
    term = tirx.BufferLoad(inputs[terms], [row, *index[1:]])
    update = tirx.BufferStore(result, combine(tirx.BufferLoad(result, index), term), index)
    rows = tirx.For(row, border(starts), border(ends) - border(starts), tirx.ForKind.SERIAL, update)
    body = tirx.stmt_seq(tirx.BufferStore(result, first, index), rows)
    return extern([in_loops(block_of("segments", axes, body))], inputs, [result])[0]


@dataclass(frozen=True, eq=False)
class Scatter:
    """A block of the form that `scatter` makes. Its result has its first values already."""

    axes: tuple[tirx.IterVar, ...]
    axis: int
    """That along which the terms go in order, each to the place that it names."""
    place: Any
    store: tirx.BufferStore
    """It happens only where `place` is in range."""

    @classmethod
    def of(cls, block: s_tir.SBlock) -> "Scatter | None":
        """None for any other block."""
        kinds, body = [axis.iter_type for axis in block.iter_vars], block.body
        if kinds.count(tirx.IterVar.Opaque) != 1 or not isinstance(body, tirx.IfThenElse):
            return None
        axis, store, test = kinds.index(tirx.IterVar.Opaque), body.then_case, body.condition
        if not isinstance(store, tirx.BufferStore) or body.else_case is not None:
            return None
        index = [each.var for each in block.iter_vars]
        if len(store.indices) != len(index) or not isinstance(test, tirx.And):
            return None
        place = test.b.a if isinstance(test.b, tirx.LT) else None
        if place is None or not same(test, _is_inside(place, store.buffer.shape[axis])):
            return None
        target = [*index[:axis], _bare(place), *index[axis + 1 :]]
        own = [x.indices for x in find(store, ir.TensorLoad) if x.source.same_as(store.buffer)]
        is_local = all(same(list(map(_bare, each)), target) for each in (store.indices, *own))
        return cls(tuple(block.iter_vars), axis, place, store) if is_local else None

    def at(self, place: Any) -> tirx.BufferStore:
        """The store, for a place that is known."""
        result, index = self.store.buffer, [each.var for each in self.axes]
        index[self.axis] = place
        own = (
            ir.TensorLoad,
            lambda x: tirx.BufferLoad(result, index) if x.source.same_as(result) else x,
        )
        return tirx.BufferStore(result, structural_map(self.store.value, own), index)


@dataclass(frozen=True, eq=False)
class Segments:
    """A block of the form that `reduce_segments` makes."""

    axes: tuple[tirx.IterVar, ...]
    first: tirx.BufferStore
    rows: tirx.For
    """Its body is the update, and its range depends on the first axis alone."""

    @property
    def length(self) -> Any:
        """How many rows there are in all."""
        loads = find(self.rows.body.value, ir.TensorLoad)
        return next(
            x.source.shape[0] for x in loads if _bare(x.indices[0]).same_as(self.rows.loop_var)
        )

    @classmethod
    def of(cls, block: s_tir.SBlock) -> "Segments | None":
        """None for any other block."""
        parts = list(block.body.seq) if isinstance(block.body, tirx.SeqStmt) else []
        if [type(part) for part in parts] != [tirx.BufferStore, tirx.For] or not block.iter_vars:
            return None
        (first, rows), index = parts, [each.var for each in block.iter_vars]
        if not isinstance(rows.body, tirx.BufferStore) or not rows.body.buffer.same_as(
            first.buffer
        ):
            return None
        own = [x.indices for x in find(parts, ir.TensorLoad) if x.source.same_as(first.buffer)]
        is_local = all(same(indices, index) for indices in (first.indices, rows.body.indices, *own))
        is_by_rows = set(index[1:]).isdisjoint(find([rows.min, rows.extent], ir.Var))
        has_terms = any(
            rows.loop_var.same_as(_bare(x.indices[0])) for x in find(rows.body, ir.TensorLoad)
        )
        is_whole = is_local and is_by_rows and has_terms
        return cls(tuple(block.iter_vars), first, rows) if is_whole else None


def _bare(index: Any) -> Any:
    """Without its cast, and the clamp that a workload gives every index from data."""
    if isinstance(index, tirx.Max) and isinstance(index.a, tirx.Min) and constant(index.b) == 0:
        return _bare(index.a.a)
    return _bare(index.value) if isinstance(index, tirx.Cast) else index


def _is_inside(place: Any, extent: Any) -> Any:
    return tirx.And(place >= 0, place < extent.astype(place.ty))
