"""Blocks as formulas, which are easier to take apart and put together than loop nests."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Axis, BlockInfo, constant, find, is_call, substitute

Affine = dict[ir.Var | None, int]
"""A sum of multiples of variables. The constant term is under None."""

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max, tirx.Select, tirx.Cast)
_CHEAP_CALLS = ("if_then_else", "fabs", "reinterpret", "floor", "ceil", "isnan")
_DIVISION_COST, _CALL_COST = 3, 16


@dataclass(frozen=True, eq=False)
class Read:
    load: ir.TensorLoad
    forms: tuple[Affine | None, ...]
    """Each index, where it is affine."""
    clamped: tuple[Affine | None, ...]
    """For each index that clamps an axis plus a number to that axis's range, the bare sum."""
    variables: frozenset[ir.Var]

    @cached_property
    def buffer(self) -> ir.Var:
        return self.load.source

    @cached_property
    def dim_variables(self) -> tuple[frozenset[ir.Var], ...]:
        return tuple(frozenset(find(index, ir.Var)) for index in self.load.indices)

    def dim_of(self, axis: Axis) -> int | None:
        """The dimension whose index is just `axis`, if no other depends on it."""
        dims = [dim for dim, used in enumerate(self.dim_variables) if axis.var in used]
        return dims[0] if len(dims) == 1 and self.forms[dims[0]] == {axis.var: 1} else None


@dataclass(frozen=True, eq=False)
class Stage:
    """`buffer[axes] = value`, or for a reduction, `init` combined with `value` over `over`."""

    buffer: ir.Var
    axes: tuple[Axis, ...]
    value: Any
    over: tuple[Axis, ...] = ()
    combine: Any = None
    init: Any = None
    is_result: bool = False
    """It fills a tensor outside the group, and no stage reads it."""

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(
            Read(
                load,
                tuple(map(affine, load.indices)),
                tuple(_unclamped(index, self.axes) for index in load.indices),
                frozenset(find(load.indices, ir.Var)),
            )
            for load in find(self.value, ir.TensorLoad)
        )

    @cached_property
    def distinct_reads(self) -> tuple[Read, ...]:
        return tuple({tvm_ffi.StructuralKey(read.load): read for read in self.reads}.values())

    @cached_property
    def sources(self) -> frozenset[ir.Var]:
        return frozenset(read.buffer for read in self.reads)

    @cached_property
    def variables(self) -> frozenset[ir.Var]:
        return frozenset(find(self.value, ir.Var))

    @property
    def copied(self) -> ir.Var | None:
        """The buffer that it is a plain copy of, if any."""
        if self.over or not isinstance(self.value, ir.TensorLoad):
            return None
        source, extents = self.value.source, zip(self.axes, self.value.indices, strict=False)
        is_plain = all(axis.extent == 1 or axis.var.same_as(i) for axis, i in extents)
        return source if is_plain and same(source.shape, self.buffer.shape) else None

    @property
    def is_product(self) -> bool:
        """Whether it sums over two tensors, and uses the elements of one many times."""
        summed = [x for x in self.distinct_reads if any(y.var in x.variables for y in self.over)]
        return len(summed) > 1 and any(self.reuse(read) > 1 for read in summed)

    @property
    def is_transposition(self) -> bool:
        """Whether it copies a tensor whose last dimension it does not run along."""
        is_copy = isinstance(self.value, ir.TensorLoad) and not self.over
        return is_copy and self.reads[0].dim_of(self.axes[-1]) not in (
            None,
            len(self.value.indices) - 1,
        )

    @cached_property
    def operations(self) -> int:
        """Roughly the instructions for one value or term, leaving out loads and their indices."""

        def count(root: Any) -> int:
            calls = [x for x in find(root, ir.Call) if not any(is_call(x, n) for n in _CHEAP_CALLS)]
            divisions = [x for x in find(root, tirx.Div) if find(x.b, ir.Var)]
            plain = len(find(root, (*_ARITHMETIC, ir.Call)))
            return plain + _DIVISION_COST * len(divisions) + _CALL_COST * len(calls)

        return max(0, count(self.value) - count([read.load.indices for read in self.reads]))

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def terms(self) -> int:
        return math.prod(axis.extent for axis in self.over)

    def reuse(self, read: Read) -> int:
        """How many iterations load the same element."""
        axes = (*self.axes, *self.over)
        return math.prod(axis.extent for axis in axes if axis.var not in read.variables)

    def own(self, buffer: ir.Var) -> Any:
        """The element of `buffer`, which has this stage's shape, at this stage's axes."""
        return tirx.BufferLoad(buffer, [axis.var for axis in self.axes])

    def at(self, indices: Sequence[Any]) -> Any:
        """The formula for one element. A reduction is written out term by term."""
        place = {a.var: i.astype(a.var.ty) for a, i in zip(self.axes, indices, strict=True)}

        def term(steps: Sequence[int]) -> Any:
            at = {a.var: tirx.const(n, a.var.ty) for a, n in zip(self.over, steps, strict=True)}
            named = {x.var: ir.Var(x.var.name, x.var.ty) for x in find(self.value, tirx.Let)}
            return substitute(self.value, place | at | named)

        terms = map(term, itertools.product(*(range(axis.extent) for axis in self.over)))
        return functools.reduce(self.combine, terms, self.init) if self.combine else next(terms)

    def reading(self, buffer: ir.Var, element: Callable[[Any], Any]) -> "Stage":
        """With `element(indices)` in place of each load from `buffer`."""
        if buffer not in self.sources:
            return self
        swap = ir.TensorLoad, lambda x: element(x.indices) if x.source.same_as(buffer) else x
        return replace(self, value=tvm_ffi.structural_map(self.value, swap))


@functools.lru_cache(maxsize=256)
def stage_of(info: BlockInfo) -> Stage | None:
    """None unless it fills its whole buffer, gathers nothing, and reduces by sum, max or min."""
    store, init, write = info.node.body, info.node.init, info.write
    by_dim = {write.dim_of(axis): info.axes[axis] for axis in info.spatial_axes}
    if set(by_dim) != set(range(len(write.shape))) or len(by_dim) != len(info.spatial_axes):
        return None
    axes = tuple(by_dim[dim] for dim in range(len(write.shape)))
    if not all(map(has_extent, axes, store.buffer.shape)) or any(r.is_gather for r in info.reads):
        return None
    stage = Stage(store.buffer, axes, store.value)
    if info.is_reduction:
        update = store.value
        if not isinstance(init, tirx.BufferStore) or find(init.value, ir.Var):
            return None
        if not isinstance(update, tirx.Add | tirx.Max | tirx.Min):
            return None
        if not tvm_ffi.structural_equal(update.a, stage.own(store.buffer)):
            return None
        over = [info.axes[axis] for axis in info.reduction_axes]
        units = {axis.var: tirx.const(0, axis.var.ty) for axis in over if axis.extent == 1}
        longer = tuple(axis for axis in over if axis.extent > 1)
        term = substitute(update.b, units)
        stage = Stage(store.buffer, axes, term, longer, type(update), init.value)
        if not longer:
            stage = Stage(store.buffer, axes, type(update)(init.value, term))
    return None if store.buffer in stage.sources else _without_branches(stage)


def factors_of(term: Any) -> list[Any]:
    """The one or two of a sum's term, as they are before any cast to the type of the sum."""
    factors = [term.a, term.b] if isinstance(term, tirx.Mul) else [term]
    return [x.value if isinstance(x, tirx.Cast) else x for x in factors]


def has_extent(axis: Axis, extent: Any) -> bool:
    expr = getattr(axis.extent, "expr", None)
    return constant(extent) == axis.extent if expr is None else same(expr, extent)


def is_equal(a: int, b: int) -> bool:
    """Of two extents, which may be open."""
    return same(getattr(a, "expr", int(a)), getattr(b, "expr", int(b)))


def like(buffer: ir.Var, suffix: str) -> ir.Var:
    return tirx.decl_buffer(buffer.shape, buffer.dtype, f"{buffer.name}_{suffix}", layout=None)


def same(a: Any, b: Any) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def _without_branches(stage: Stage) -> Stage:
    """A choice between values that are always in bounds needs no masked loads."""
    axes = {axis.var: axis for axis in (*stage.axes, *stage.over)}

    def is_inside(index: Any, extent: Any) -> bool:
        return constant(index) == 0 or (index in axes and has_extent(axes[index], extent))

    def select(call: ir.Call) -> Any:
        loads = find(call.args[1:], ir.TensorLoad) if is_call(call, "if_then_else") else None
        is_safe = loads is not None and all(
            all(map(is_inside, load.indices, load.source.shape)) for load in loads
        )
        return tirx.Select(*call.args) if is_safe and "float" in str(call.ty) else call

    return replace(stage, value=tvm_ffi.structural_map(stage.value, (ir.Call, select)))


def affine(index: Any) -> Affine | None:
    if isinstance(index, tirx.IntImm):
        return {None: index.value} if index.value else {}
    if not str(index.ty).startswith(("int32", "int64")):
        return None
    if isinstance(index, ir.Var):
        return {index: 1}
    if isinstance(index, tirx.Cast):
        return affine(index.value)
    if not isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return None
    a, b = affine(index.a), affine(index.b)
    if a is None or b is None:
        return None
    if not isinstance(index, tirx.Mul):
        return added(a, b, -1 if isinstance(index, tirx.Sub) else 1)
    factor, other = sorted((a, b), key=lambda form: any(key is not None for key in form))
    is_number = all(key is None for key in factor)
    return added({}, other, factor.get(None, 0)) if is_number else None


def _unclamped(index: Any, axes: Sequence[Axis]) -> Affine | None:
    bounds = []
    while isinstance(index, tirx.Min | tirx.Max):
        is_last = isinstance(index, tirx.Min)
        index, bound = sorted((index.a, index.b), key=lambda side: constant(side) is not None)
        bounds.append((constant(bound), is_last))
    form = affine(index) if bounds else None
    axis = next((x for x in axes if form and form.get(x.var) == 1 and not x.is_open), None)
    if form is None or axis is None or not form.keys() <= {axis.var, None}:
        return None
    is_wide = (n is not None and (n >= axis.extent - 1 if last else n <= 0) for n, last in bounds)
    return form if all(is_wide) else None


def added(a: dict[Any, int], b: dict[Any, int], factor: int = 1) -> dict[Any, int]:
    """`a + factor * b`"""
    total = dict(a)
    for key, n in b.items():
        total[key] = total.get(key, 0) + factor * n
    return {key: n for key, n in total.items() if n}
