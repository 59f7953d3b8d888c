"""Indices that come from data. Each is checked before a call, or else clamped in the kernel."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from metasched.ir.exprs import accessed_regions, constant, evaluate, find, is_call, substitute
from metasched.ir.open_sizes import Sizes, size_params
from metasched_runtime.signature import Argument, Side

_SAFE_GUESS = range(2)  # For an index that is computed in ways the analysis does not follow.
_FAR = 1 << 30
_ACCESSES = (ir.TensorLoad, tirx.BufferStore)


@dataclass(frozen=True)
class _Use:
    """The values of an input that keep one index in bounds."""

    values: range
    is_exact: bool = False
    """No others do, apart from those that `skipped` names."""
    skipped: Side | None = None
    """A condition keeps the values on this side of the range away from the tensor."""


class Gathers:
    """The indices of one function, at some values of its open sizes."""

    def __init__(self, func: tirx.PrimFunc, sizes: Sizes) -> None:
        self._func = func
        self._sizes = {var: sizes[str(var.name)] for var in size_params(func)}

    def marked(self, argument: Argument, param: ir.Var) -> Argument:
        """With the range of its values, if it is used as an index."""
        found = self._range(param)
        if found is None:
            return argument
        return dataclasses.replace(
            argument,
            index_floor=found.values.start,
            index_limit=found.values.stop,
            limit_is_strict=found.is_exact,
            skipped_side=found.skipped,
        )

    def clamped(self) -> tirx.PrimFunc:
        """No data makes it read or write outside a tensor, once a call has checked its ranges."""
        unsafe = {
            access: dims
            for access in find(self._func.body, _ACCESSES)
            if (dims := [d for d in range(len(access.indices)) if not self._is_safe(access, d)])
        }
        if not unsafe:
            return self._func
        return self._func.with_body(_with_clamps(self._func.body, unsafe))

    def _is_safe(self, access: Any, dim: int) -> bool:
        used = set(find(access.indices[dim], ir.Var))
        if used.isdisjoint(self._data):
            return True
        extent = _buffer(access).shape[dim]
        if constant(extent) is not None and used.isdisjoint(self._sizes):
            bound = self._analyzer().const_int_bound(access.indices[dim])
            if 0 <= bound.min_value <= bound.max_value < constant(extent):
                return True
        param, *others = used & self._data
        whole = self._range(param) if param in self._inputs and not others else None
        if whole is None or not whole.is_exact:
            return False
        own = self._use(access, dim, param)
        is_within = own.values.start <= whole.values.start and whole.values.stop <= own.values.stop
        return own.is_exact and is_within and whole.skipped in (None, own.skipped)

    @functools.cached_property
    def _inputs(self) -> set[ir.Var]:
        written = {store.buffer for store in find(self._func.body, tirx.BufferStore)}
        return set(self._func.params) - written - self._sizes.keys()

    @functools.cached_property
    def _data(self) -> set[ir.Var]:
        """The tensors, the scalar inputs, and every variable that depends on one."""
        buffers = {load.source for load in find(self._func.body, ir.TensorLoad)}
        return _derived_from(self._func, self._inputs | buffers)

    def _range(self, param: ir.Var) -> _Use | None:
        if np.dtype(str(param.ty.dtype)).kind not in "iu":
            return None
        derived = _derived_from(self._func, {param})
        bounds = [[loop.min, loop.extent] for loop in find(self._func.body, tirx.For)]
        uses = [_Use(_SAFE_GUESS)] if derived.intersection(find(bounds, ir.Var)) else []
        elements: set[tuple[int | None, ...]] = set()
        for access in find(self._func.body, _ACCESSES):
            for dim, index in enumerate(access.indices):
                used = set(find(index, ir.Var))
                if param in used:
                    uses.append(self._use(access, dim, param))
                    elements.update(_fixed_indices(load) for load in _loads_of(param, index))
                elif used & derived:
                    uses.append(_Use(_SAFE_GUESS[: self._number(_buffer(access).shape[dim])]))
        exact = [use for use in uses if use.is_exact]
        exact = [use for use in exact if not use.skipped] or exact
        if not exact:
            return _Use(_common(uses)) if uses else None
        # Columns that index different dimensions each have a range of their own.
        is_shared = len(elements) <= 1 or len(set(exact)) == 1
        sides = {use.skipped for use in exact}
        if not is_shared or len(sides) > 1:
            return _Use(_common(exact))
        return _Use(_common(exact), True, sides.pop())

    def _use(self, access: Any, dim: int, param: ir.Var) -> _Use:
        dtype, extent = np.dtype(str(param.ty.dtype)), self._number(_buffer(access).shape[dim])
        value = ir.Var("value", str(dtype)) if tirx.is_buffer_var(param) else param
        first = next(iter(_loads_of(param, access.indices[dim])), None)

        def of_value(expr: Any, *, any_element: bool) -> Any:
            def load(x: ir.TensorLoad) -> Any:
                is_same = x.source.same_as(param) if any_element else _same(x, first)
                return value if is_same else x

            sizes = {var: tirx.const(n, var.ty) for var, n in self._sizes.items()}
            return substitute(tvm_ffi.structural_map(expr, (ir.TensorLoad, load)), sizes)

        def within(one: int, other: int) -> sym.Analyzer:
            analyzer = self._analyzer()
            analyzer.update(value, sym.ConstIntBound(min(one, other), max(one, other)))
            return analyzer

        index = of_value(access.indices[dim], any_element=True)

        def leaves(one: int, other: int) -> bool:
            bound = within(one, other).const_int_bound(index)
            return bool(bound.min_value < 0 or bound.max_value >= extent)

        limits = np.iinfo(dtype)
        lowest, highest = max(-_FAR, int(limits.min)), min(_FAR, int(limits.max))
        if not leaves(lowest, highest):  # It is clamped or wrapped, so any value will do.
            return _Use(range(max(lowest, -extent), min(highest, 2 * extent)))
        seed = next((n for n in range(min(extent, 64) + 1) if not leaves(n, n)), None)
        if seed is None:
            return _Use(_SAFE_GUESS[:extent])
        up, down = (
            bisect.bisect_left(steps, True, key=lambda end: leaves(seed, end))
            for steps in (range(seed, highest + 1), range(seed, lowest - 1, -1))
        )
        safe = range(seed - down + 1, seed + up)
        # One that is clamped on one side only has no bound worth enforcing there.
        values = range(max(safe.start, -2 * extent), min(safe.stop, 2 * extent + seed))
        if len(safe) > 2 * extent:
            return _Use(values)
        paths = self._guards.get(access, [()])
        if not any(paths):
            return _Use(values, is_exact=True)
        if len(paths) > 1 or not all(
            _same(x, first) for x in _loads_of(param, access.indices[dim])
        ):
            return _Use(values)
        test = of_value(tirx.all(*paths[0]), any_element=False)

        def is_taken(one: int, other: int) -> bool | None:
            """None where that depends on more than the side that the value is on."""
            if one > other:
                return True
            analyzer = within(one, other)
            return False if analyzer.can_prove(tirx.Not(test)) else analyzer.can_prove(test) or None

        sides = is_taken(lowest, safe.start - 1), is_taken(safe.stop, highest)
        skipping: dict[tuple[bool | None, ...], Side | None] = {
            (True, True): None,
            (False, True): "below",
            (True, False): "above",
        }
        return _Use(values, sides in skipping, skipping.get(sides))

    @functools.cached_property
    def _guards(self) -> dict[Any, list[tuple[Any, ...]]]:
        """For each place where an access occurs: the conditions that it is under."""
        found: dict[Any, list[tuple[Any, ...]]] = {}
        for access, tests in _under_conditions(self._func.body, ()):
            found.setdefault(access, []).append(tests)
        return found

    def _analyzer(self) -> sym.Analyzer:
        analyzer = sym.Analyzer()
        for var, (low, high) in self._axes.items():
            analyzer.update(var, sym.ConstIntBound(low, high))
        return analyzer

    @functools.cached_property
    def _axes(self) -> dict[ir.Var, tuple[int, int]]:
        axes = (x for block in find(self._func.body, s_tir.SBlock) for x in block.iter_vars)
        return {
            x.var: (self._number(x.dom.min), self._number(x.dom.min + x.dom.extent) - 1)
            for x in axes
            if self._sizes.keys() >= set(find([x.dom.min, x.dom.extent], ir.Var))
        }

    def _number(self, expr: Any) -> int:
        return int(evaluate(expr, self._sizes))


def _with_clamps(body: tirx.Stmt, unsafe: dict[Any, list[int]]) -> tirx.Stmt:
    """An access is found before its indices are rewritten, since they may hold other accesses."""

    def access(node: Any) -> Any:
        if node not in unsafe:
            return node
        indices = [rewritten(index) for index in node.indices]
        for dim in unsafe[node]:
            wide = indices[dim].astype(_signed(indices[dim]))
            indices[dim] = tirx.max(tirx.min(wide, _buffer(node).shape[dim] - 1), 0)
        if isinstance(node, ir.TensorLoad):
            return tirx.BufferLoad(node.source, indices)
        return tirx.BufferStore(node.buffer, rewritten(node.value), indices)

    def rewritten(root: Any) -> Any:
        return tvm_ffi.structural_map(root, (_ACCESSES, access), order="pre")

    def block(old: s_tir.SBlock) -> s_tir.SBlock:
        if old in unchanged or not old.iter_vars:
            return old
        rest = old.name_hint, old.body, old.init, old.alloc_buffers, old.match_buffers
        return s_tir.SBlock(old.iter_vars, *accessed_regions(old), *rest, old.annotations)

    unchanged = set(find(body, s_tir.SBlock))
    return tvm_ffi.structural_map(rewritten(body), (s_tir.SBlock, block))


def _signed(index: Any) -> str:
    """A type that holds both it and any extent."""
    return "int64" if str(index.ty) in ("uint32", "int64", "uint64") else "int32"


def _buffer(access: Any) -> ir.Var:
    return access.source if isinstance(access, ir.TensorLoad) else access.buffer


def _same(a: Any, b: Any) -> bool:
    return b is not None and bool(tvm_ffi.structural_equal(a, b))


def _common(uses: Sequence[_Use]) -> range:
    ranges = [use.values for use in uses]
    return range(max(r.start for r in ranges), min(r.stop for r in ranges)) or ranges[0]


def _loads_of(param: ir.Var, index: ir.Expr) -> list[ir.TensorLoad]:
    return [load for load in find(index, ir.TensorLoad) if load.source.same_as(param)]


def _fixed_indices(load: ir.TensorLoad) -> tuple[int | None, ...]:
    return tuple(map(constant, load.indices))


def _derived_from(func: tirx.PrimFunc, sources: set[ir.Var]) -> set[ir.Var]:
    """The buffers and variables that hold something computed from `sources`."""
    definitions: list[tuple[ir.Var, Any]] = []
    kinds = tirx.BufferStore, tirx.Bind, tirx.Let, tirx.For, s_tir.SBlockRealize
    for x in find(func.body, kinds):
        if isinstance(x, s_tir.SBlockRealize):
            definitions += zip((axis.var for axis in x.block.iter_vars), x.iter_values, strict=True)
        elif isinstance(x, tirx.For):
            definitions.append((x.loop_var, [x.min, x.extent]))
        else:
            definitions.append((x.buffer if isinstance(x, tirx.BufferStore) else x.var, x.value))
    reads = [(var, set(find(value, ir.Var))) for var, value in definitions]
    derived = set(sources)
    while new := {var for var, used in reads if used & derived} - derived:
        derived |= new
    return derived


def _under_conditions(root: Any, tests: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each access, with the conditions that decide whether it happens."""
    accesses, branches = list[Any](), list[tuple[Any, ...]]()

    def branch(node: Any) -> Any:
        if isinstance(node, tirx.IfThenElse):
            branches.append((node.condition, node.then_case, node.else_case))
        elif is_call(node, "if_then_else"):
            branches.append(tuple(node.args))
        else:
            return None
        return tvm_ffi.WalkResult.SKIP

    visitors = [(_ACCESSES, accesses.append), ((tirx.IfThenElse, ir.Call), branch)]
    tvm_ffi.structural_walk(root, visitors, order="pre")
    yield from ((access, tests) for access in accesses)
    for test, taken, other in branches:
        yield from _under_conditions(test, tests)
        yield from _under_conditions(taken, (*tests, test))
        yield from _under_conditions([other], (*tests, tirx.Not(test)))
