"""Taking a group's long reductions a chunk at a time, so that no stage holds a whole row.

Each reduction becomes a running result. A softmax needs the row's maximum before its sums, so its
sums are kept relative to the maximum so far, and scaled down when that grows. This is the online
softmax of Milakov and Gimelshein (arXiv 1805.02867):

    top = max(x)                      for each chunk:
    total = sum(exp(x - top))     ->      new = max(top, max(x[chunk]))
    y = sum(exp(x - top) / total * v)     total = total * exp(top - new) + sum(exp(x[chunk] - new))
                                          y likewise, and top = new
                                      y = y / total

Until that last division, `y` could be n times the largest `v`, and overflow. So where a sum is
divided afterwards, all the weights are taken 1/n times as large, and the results scaled back.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Axis, find, is_call, substitute

from .cuts import Cut, cuts_of
from .groups import Group, by_components, is_float_sum
from .masks import is_minus_infinity, unmasked
from .stages import Affine, Stage, factors_of, is_equal, like, same

_SHORTEST = 32


@dataclass(frozen=True, eq=False)
class Running:
    """What is carried from chunk to chunk: a reduction so far, or a recurrence's state."""

    state: ir.Var
    first: Stage
    updated: Stage
    chunk: Stage | None = None
    """A reduction's result over one chunk."""
    unmasked: tuple[Affine, ...] = ()
    """Over the axes of `chunk`. Where one is negative, the term changes nothing."""
    row: Sequence[Any] | None = None
    """For a sum that is relative to the maximum, which is the first to be carried: its indices."""


@dataclass(frozen=True, eq=False)
class Stream:
    """A group as `step`, for each chunk, and then `finish`. With no `length`, all is `finish`."""

    finish: Group
    step: Group = ()
    running: tuple[Running, ...] = ()
    length: int | None = None
    dims: dict[ir.Var, int] = field(default_factory=dict)
    """For each buffer that has the long axis, its dimension."""
    base: ir.Var | None = None
    """In an online softmax, the maximum that a chunk's weights are relative to."""
    time: ir.Var | None = None
    """In a recurrence, it counts the chunks, which are single steps. Each fills a row of the
    step's results."""

    @property
    def is_online(self) -> bool:
        return self.base is not None

    @property
    def is_masked(self) -> bool:
        """Whether some chunks may be skipped."""
        return bool(self.running) and all(each.unmasked for each in self.running)

    @property
    def start(self) -> Group:
        return tuple(each.first for each in self.running)

    @functools.cached_property
    def stages(self) -> Group:
        return *self.start, *self.step, *self.finish

    @functools.cached_property
    def buffers(self) -> frozenset[ir.Var]:
        return frozenset(stage.buffer for stage in self.stages)

    @functools.cached_property
    def results(self) -> Group:
        return tuple(stage for stage in self.stages if stage.is_result)

    @functools.cached_property
    def cuts(self) -> list[Cut]:
        """The axes of a tile."""
        return cuts_of(self.results, self.stages, self.carried)

    @property
    def carried(self) -> dict[ir.Var, ir.Var]:
        """For each state of a recurrence, the buffer of its next value."""
        return {each.state: each.updated.buffer for each in self.running if each.chunk is None}


class _NoMatch(Exception):
    """The reductions depend on each other in some way other than a softmax's."""


@functools.lru_cache(maxsize=64)
def streamed(group: Group, *, over_inputs: bool = False) -> Stream:
    """With `over_inputs`, long sums of the group's inputs do too, where it has no others."""
    group = by_components(group)
    try:
        return _Rewrite(group, over_inputs).stream()
    except _NoMatch:
        return Stream(group)


class _Rewrite:
    def __init__(self, group: Group, over_inputs: bool) -> None:
        self._group, self._over_inputs = group, over_inputs
        self._stages = {stage.buffer: stage for stage in group}
        self._dims: dict[ir.Var, int] = {}
        self._folds = self._find_folds()
        self._late = {fold.buffer for fold in self._folds}
        """What is known only after the last chunk."""
        for stage in group:
            self._late |= {stage.buffer} if stage.sources & self._late else set()
        self._top: Stage | None = None
        self._weights: dict[Stage, Any] = {}
        """For each sum that has one, its factor `exp(x - top)`."""
        self._roundings: dict[ir.Var, Stage] = {}
        """For a stage of weights, one that rounds them before they are divided."""

    def _find_folds(self) -> list[Stage]:
        """The last long reduction, and the others along the same axis of its operands."""
        sums = [stage for stage in self._group if len(stage.over) == 1]
        folds = list(filter(self._is_long, sums))[-1:]
        if not folds and self._over_inputs:
            alike = (x for x in sums if is_equal(x.over[0].extent, sums[-1].over[0].extent))
            folds = [x for x in alike if x.over[0].extent >= _SHORTEST]
        if not folds:
            raise _NoMatch
        while True:
            known = len(self._dims)
            for stage in reversed(self._group):
                if stage in folds:
                    self._mark(stage, stage.over[0])
                elif stage.buffer in self._dims:
                    self._mark(stage, stage.axes[self._dims[stage.buffer]])
            for stage in (x for x in self._group if not x.over and not x.is_result):
                self._mark_reader(stage)
            length = folds[0].over[0].extent
            others = [
                stage
                for stage in self._group
                if stage not in folds
                and stage.buffer not in self._dims
                and (not stage.sources.isdisjoint(self._dims) or _is_open_like(stage, length))
            ]
            if not others and len(self._dims) > known:
                continue
            if not others:
                return sorted(folds, key=self._group.index)
            if not all(len(x.over) == 1 and is_equal(x.over[0].extent, length) for x in others):
                raise _NoMatch
            folds += others

    def _is_long(self, stage: Stage) -> bool:
        (axis,) = stage.over
        inner = [read for read in stage.reads if read.buffer in self._stages]
        is_over_a_stage = any(axis.var in read.variables for read in inner)
        return axis.is_open or (axis.extent >= _SHORTEST and is_over_a_stage)

    def _mark(self, stage: Stage, axis: Axis) -> None:
        for read in stage.reads:
            is_along = axis.var in read.variables or read.buffer in self._dims
            if read.buffer in self._stages and is_along:
                dim = read.dim_of(axis)
                if dim is None or self._dims.setdefault(read.buffer, dim) != dim:
                    raise _NoMatch

    def _mark_reader(self, stage: Stage) -> None:
        """Elementwise work on a stage that has the long axis has it too."""
        for read in (x for x in stage.reads if x.buffer in self._dims):
            dims = [read.dim_of(axis) for axis in stage.axes]
            if self._dims[read.buffer] in dims:
                self._dims.setdefault(stage.buffer, dims.index(self._dims[read.buffer]))

    def stream(self) -> Stream:
        if any(fold.buffer in self._dims for fold in self._folds):
            raise _NoMatch
        pieces = {fold: self._pieces(fold) for fold in self._folds}
        step: list[Stage] = []
        finish: list[Stage] = []
        running: list[Running] = []
        base = scale = None
        divided = [fold for fold, (_, row, x) in pieces.items() if row is not None and x]
        gain = self._gain() if not all(map(_is_of_halves, divided)) else None
        stored = {x.source for x in self._weights.values() if isinstance(x, ir.TensorLoad)}
        for stage in self._group:
            if stage not in pieces:
                is_scaled = gain is not None and stage.buffer in stored
                kept = replace(stage, value=tirx.Mul(stage.value, gain)) if is_scaled else stage
                (finish if self._is_after(stage) else step).append(kept)
                step += filter(None, [self._roundings.get(stage.buffer)])
                continue
            term, row, factors = pieces[stage]
            partial, updated, state = (
                like(stage.buffer, x) for x in ("chunk", "updated", "so_far")
            )
            before = result = stage.own(state)
            if row is not None:
                assert base and scale and self._top
                before = tirx.Mul(before, tirx.BufferLoad(scale.buffer, row))
                result = self._with_nan_for_empty_rows(result, row)
            for operator, factor in factors:
                result = operator(result, factor)
            if gain is not None and row is not None:
                result, term = tirx.Div(result, gain), _scaled(term, self._weights[stage], gain)
            if stage.over[0].is_open and (factors or row is not None):
                result = tirx.Select(_extent(stage.over[0]) > 0, result, stage.init)
            chunk = replace(stage, buffer=partial, value=term, is_result=False)
            update = Stage(updated, stage.axes, stage.combine(before, stage.own(partial)))
            first = Stage(state, stage.axes, stage.init)
            running.append(Running(state, first, update, chunk, unmasked(stage, self._opened), row))
            step += [chunk, update]
            finish.append(Stage(stage.buffer, stage.axes, result, is_result=stage.is_result))
            if stage is self._top:
                # While a row has met nothing but -inf, any finite number will do as its maximum.
                base = Stage(like(stage.buffer, "base"), stage.axes, finite(stage.own(updated)))
                falls = tirx.exp(tirx.Sub(stage.own(state), stage.own(base.buffer)))
                scale = Stage(like(stage.buffer, "scale"), stage.axes, falls)
                step += [base, scale]
        if base and self._top:
            relative = functools.partial(tirx.BufferLoad, base.buffer)
            renamed = {x: x.reading(self._top.buffer, relative) for x in step}
            running = [replace(each, chunk=each.chunk and renamed[each.chunk]) for each in running]
            step = list(renamed.values())
        step, finish = _needed(step, finish, running)
        if any(stage.sources & {x.buffer for x in finish} for stage in step):
            raise _NoMatch
        length, relative_to = self._folds[0].over[0].extent, base.buffer if base else None
        return Stream(tuple(finish), tuple(step), tuple(running), length, self._dims, relative_to)

    def _gain(self) -> Any:
        """At most 1/n. For a fixed length it is a power of two, which changes no bit."""
        (axis,), dtype = self._folds[0].over, self._folds[0].buffer.dtype
        if axis.is_open:
            return tirx.Div(tirx.const(1, dtype), tirx.max(_extent(axis), 1).astype(dtype))
        return tirx.const(0.5 ** (axis.extent - 1).bit_length(), dtype)

    def _is_after(self, stage: Stage) -> bool:
        return stage.buffer in self._late and stage.buffer not in self._dims

    def _pieces(self, fold: Stage) -> tuple[Any, Any, list[tuple[Any, Any]]]:
        """Its term; the row of the maximum that weights it, if any; and its common factors."""
        if not self._is_late(fold.value):
            return fold.value, None, []
        if not is_float_sum(fold):
            raise _NoMatch
        inner, common, rows = [], [], []
        for operator, factor in self._factors(fold.value):
            if not self._is_late(factor):
                inner.append((operator, factor))
            elif fold.over[0].var not in set(find(factor, ir.Var)):
                common.append((operator, factor))
            elif operator is tirx.Mul:
                weight, factor, divisors = self._unrounded(factor, fold.over[0])
                inner.append((operator, factor))
                common += divisors
                rows.append(self._row_of_weight(weight, fold))
                self._weights[fold] = weight
            else:
                raise _NoMatch
        if len(rows) > 1 or not inner or inner[0][0] is not tirx.Mul:
            raise _NoMatch
        term = functools.reduce(lambda x, pair: pair[0](x, pair[1]), inner[1:], inner[0][1])
        return term, rows[0] if rows else None, common

    def _factors(self, expr: Any) -> Iterator[tuple[Any, Any]]:
        if not self._is_late(expr):
            yield tirx.Mul, expr
        elif isinstance(expr, tirx.Mul):
            yield from (*self._factors(expr.a), *self._factors(expr.b))
        elif isinstance(expr, tirx.Div):
            yield from (*self._factors(expr.a), (tirx.Div, expr.b))
        elif (formula := self._opened(expr)) is not expr and not is_call(formula, "exp"):
            yield from self._factors(formula)
        else:
            yield tirx.Mul, expr

    def _unrounded(self, factor: Any, axis: Axis) -> tuple[Any, Any, list[tuple[Any, Any]]]:
        """Its weight, the factor that takes its place, and the common factors that leave it.

        Where it is `narrow(weight / total)`, the weight is narrowed instead, which is at most 1.
        """
        narrow = self._opened(factor.value) if isinstance(factor, tirx.Cast) else None
        if not isinstance(narrow, tirx.Cast) or narrow.value.ty != factor.ty:
            return factor, factor, []
        pairs = list(self._factors(narrow.value))
        moving = [pair for pair in pairs if axis.var in set(find(pair[1], ir.Var))]
        if len(moving) != 1 or moving[0][0] is not tirx.Mul:
            raise _NoMatch
        weight = moving[0][1]
        rounded = weight.astype(narrow.ty)
        if narrow is not factor.value and isinstance(weight, ir.TensorLoad):
            source = self._stages[weight.source]  # A stage keeps the product a plain one.
            buffer = tirx.decl_buffer(source.buffer.shape, narrow.ty.dtype, "rounded", layout=None)
            new = Stage(buffer, source.axes, source.own(source.buffer).astype(narrow.ty))
            buffer = self._roundings.setdefault(source.buffer, new).buffer
            self._dims[buffer] = self._dims[source.buffer]
            rounded = tirx.BufferLoad(buffer, weight.indices)
        return weight, rounded.astype(factor.ty), [x for x in pairs if x is not moving[0]]

    def _row_of_weight(self, factor: Any, fold: Stage) -> Any:
        """For `exp(x - top[row])`, where `top` is the maximum of that very `x`."""
        power = self._opened(factor)
        shifted = self._opened(power.args[0]) if is_call(power, "exp") else None
        if not isinstance(shifted, tirx.Sub) or not isinstance(shifted.b, ir.TensorLoad):
            raise _NoMatch
        top, row = self._stages.get(shifted.b.source), shifted.b.indices
        if top is not self._folds[0] or top is None or top.combine is not tirx.Max:
            raise _NoMatch
        term = Stage(top.buffer, (*top.axes, *top.over), top.value).at([*row, fold.over[0].var])
        if self._is_late(term) or not same(self._bare(term), self._bare(shifted.a)):
            raise _NoMatch
        if fold.over[0].var in set(find(row, ir.Var)):
            raise _NoMatch
        self._top = top
        return row

    def _bare(self, expr: Any) -> Any:
        """With 0 for every axis of extent 1, which programs spell either way."""
        axes = (axis for stage in self._group for axis in stage.axes if axis.extent == 1)
        return substitute(expr, {axis.var: tirx.const(0, axis.var.ty) for axis in axes})

    def _with_nan_for_empty_rows(self, total: Any, row: Any) -> Any:
        """Where the maximum is -inf, the original has `exp(-inf + inf)` for every weight."""
        assert self._top
        top = tirx.BufferLoad(self._top.buffer, row)
        if not is_minus_infinity(self._top.init):
            return total
        return tirx.Add(total, tirx.Sub(top, top))

    def _opened(self, expr: Any) -> Any:
        """For a load of an elementwise stage along the long axis, its formula."""
        is_along = isinstance(expr, ir.TensorLoad) and expr.source in self._dims
        stage = self._stages[expr.source] if is_along else None
        return stage.at(expr.indices) if stage and not stage.over else expr

    def _is_late(self, expr: Any) -> bool:
        return not self._late.isdisjoint(find(expr, ir.Var))


def _scaled(term: Any, weight: Any, gain: Any) -> Any:
    """A weight that has a stage of its own is scaled there, so that a product stays plain."""
    if isinstance(weight, ir.TensorLoad):
        return term
    return tvm_ffi.structural_map(
        term, (ir.Call, lambda x: tirx.Mul(x, gain) if x.same_as(weight) else x)
    )


def _is_of_halves(fold: Stage) -> bool:
    """Such a sum cannot overflow, and its weights would underflow if they were scaled down."""
    factors = factors_of(fold.value)
    return fold.buffer.dtype != "float16" and all(str(x.ty) == "float16" for x in factors)


def _is_open_like(stage: Stage, length: int) -> bool:
    return any(axis.is_open and is_equal(axis.extent, length) for axis in stage.over)


def _needed(
    step: list[Stage], finish: list[Stage], running: list[Running]
) -> tuple[list[Stage], list[Stage]]:
    """Without the stages that nothing reads, and with those that no chunk needs at the end."""
    for_chunks = {each.updated.buffer for each in running}
    for_root = {stage.buffer for stage in (*step, *finish) if stage.is_result}
    for stage in reversed(step):
        for_chunks |= stage.sources if stage.buffer in for_chunks else set()
    rest = [*(stage for stage in step if stage.buffer not in for_chunks), *finish]
    for stage in reversed(rest):
        for_root |= stage.sources if stage.buffer in for_root else set()
    return [x for x in step if x.buffer in for_chunks], [x for x in rest if x.buffer in for_root]


@functools.lru_cache(maxsize=64)
def with_end_guarded(stream: Stream) -> Stream:
    """For a last chunk that overshoots. Its inputs read as zeros there, and no term may count.

    A product gets zeros for its operands, so that it stays a plain product.
    """
    stages = {stage.buffer: stage for stage in stream.step}
    guarded: dict[Stage, Stage] = {}

    def guard(stage: Stage, axis: Axis, otherwise: Any) -> None:
        value = tirx.Select(axis.var < _extent(axis), stage.value, otherwise)
        guarded[stage] = replace(stage, value=value)

    for chunk in (each.chunk for each in stream.running if each.chunk):
        (axis,), factors = chunk.over, factors_of(chunk.value)
        operands = [stages[buffer] for buffer in chunk.sources if buffer in stages]
        is_product = is_float_sum(chunk) and all(isinstance(x, ir.TensorLoad) for x in factors)
        is_plain = all(read.dim_of(axis) is not None for read in chunk.reads)
        if is_product and is_plain and not any(operand.over for operand in operands):
            for operand in operands:
                zero = tirx.const(0, operand.buffer.dtype)
                guard(operand, operand.axes[stream.dims[operand.buffer]], zero)
        else:
            guard(chunk, axis, chunk.init)
    running = tuple(
        replace(x, chunk=x.chunk and guarded.get(x.chunk, x.chunk)) for x in stream.running
    )
    return replace(stream, step=tuple(guarded.get(x, x) for x in stream.step), running=running)


def _extent(axis: Axis) -> Any:
    return getattr(axis.extent, "expr", tirx.const(axis.extent, axis.var.ty))


def finite(value: Any) -> Any:
    return tirx.Max(value, tirx.min_value(str(value.ty)))
