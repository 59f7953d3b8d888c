"""Each store of a scheduled program, seen as a loop nest."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, s_tir, tirx

from metasched.ir.exprs import constant, evaluate, find, is_call

_UNKNOWN_EXTENT = 8
_PLACES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_PLAIN = tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max


@dataclass(frozen=True, eq=False)
class Level:
    """One loop. The nests under it share the object."""

    var: ir.Var
    extent: int
    kind: str
    """`serial`, `parallel`, `vectorized`, `unrolled`, or the GPU index that it is bound to."""
    is_open: bool
    hints: int
    """How many annotations it carries, such as a request to prefetch."""


class Operations(NamedTuple):
    """What one iteration computes."""

    plain: int
    """Sums, products, minima and maxima of floats."""
    products: int
    quotients: int
    calls: int
    choices: int
    casts: int


@dataclass(frozen=True, eq=False)
class Nest:
    levels: tuple[Level, ...]
    store: tirx.Stmt
    bindings: tuple[s_tir.SBlockRealize, ...]
    typical: Mapping[ir.Var, int]
    is_conditional: bool = False
    """Whether it lies under an `if`, and so may run less often than its loops say."""

    @cached_property
    def iterations(self) -> int:
        return math.prod(level.extent for level in self.levels)

    @cached_property
    def operations(self) -> Operations:
        nodes = find(self.store, (*_PLAIN, tirx.Div, tirx.Select, tirx.Cast, ir.Call))
        kinds = [_kind(node) for node in nodes if not str(node.ty).startswith("int")]
        counts = map(kinds.count, (tirx.Mul, tirx.Div, ir.Call, tirx.Select, tirx.Cast))
        return Operations(sum(kind in _PLAIN for kind in kinds), *counts)

    @cached_property
    def accesses(self) -> list[tuple[ir.Var, Any]]:
        """A buffer and its indices for the store, then for each load.

        An intrinsic counts by the regions of its block.
        """
        store = self.store
        if isinstance(store, tirx.BufferStore):
            loads = find(store.value, ir.TensorLoad)
            return [(store.buffer, store.indices), *((x.source, x.indices) for x in loads)]
        regions = [r for b in self.bindings[-1:] for r in (*b.block.writes, *b.block.reads)]
        return [(r.source, [span.min for span in r.region]) for r in regions]

    @cached_property
    def guarded(self) -> set[ir.Var]:
        """The variables of the loops that a predicate tests."""
        return set(find([realize.predicate for realize in self.bindings], ir.Var))

    def values(self, counters: Iterable[Any]) -> dict[ir.Var, Any]:
        """Of all its variables, where its loops stand at `counters`, which may be arrays."""
        values: dict[ir.Var, Any] = dict(self.typical)
        values.update(zip((level.var for level in self.levels), counters, strict=True))
        for realize in self.bindings:
            for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
                values[axis.var] = evaluate(value, values)
        return values

    def extent_of(self, kind: str) -> int:
        return math.prod(level.extent for level in self.levels if level.kind.startswith(kind))


def _kind(node: ir.Expr) -> type | None:
    if is_call(node, "reinterpret"):
        return None
    if is_call(node, "if_then_else"):
        return tirx.Select
    return tirx.Add if is_call(node, "fabs") else type(node)


def _usual_extent(loop: tirx.For, around: Nest) -> int:
    """Its mean over a few places in the loops around it, since a tile at an edge is cut short."""
    counters = ((level.extent * _PLACES).astype(int) for level in around.levels)
    extents = np.maximum(evaluate(loop.extent, around.values(counters)), 0)
    return math.ceil(np.mean(extents)) or _UNKNOWN_EXTENT


def nests(node: tirx.Stmt, typical: Mapping[ir.Var, int]) -> Iterator[Nest]:
    """`typical` has a value for each open size."""

    def under(
        node: tirx.Stmt, levels: tuple[Level, ...], bindings: tuple[s_tir.SBlockRealize, ...]
    ) -> Iterator[Nest]:
        if isinstance(node, tirx.For):
            bound, fixed = node.thread_binding, constant(node.extent)
            kind = tirx.ForKind(node.kind).name.lower() if bound is None else str(bound.thread_tag)
            extent = fixed or _usual_extent(node, Nest(levels, node, bindings, typical))
            level = Level(node.loop_var, extent, kind, fixed is None, len(node.annotations))
            yield from under(node.body, (*levels, level), bindings)
        elif isinstance(node, tirx.SeqStmt):
            for child in node.seq:
                yield from under(child, levels, bindings)
        elif isinstance(node, s_tir.SBlockRealize):
            yield from under(node.block.body, levels, (*bindings, node))
        elif isinstance(node, tirx.IfThenElse) and find(node.then_case, s_tir.SBlockRealize):
            yield from (
                replace(x, is_conditional=True) for x in under(node.then_case, levels, bindings)
            )
        else:
            yield Nest(levels, node, bindings, typical)

    return under(node, (), ())
