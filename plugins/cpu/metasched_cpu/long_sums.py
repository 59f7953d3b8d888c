"""Adding up a long float32 sum in blocks, whatever its schedule.

Each addition rounds by a share of the running total, so a million terms in a row can be 1% off.
Between blocks, the accumulators are therefore emptied into float64 totals:

    for k: sum[j] += x[k, j]    ->    for each block:
                                          total[j] += sum[j]; sum[j] = 0    (not before the first)
                                          for k in the block: sum[j] += x[k, j]
                                      sum[j] += total[j]

The innermost loop stays as it is, and a sum of one block never touches the totals.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from metasched.rules import constant, find

from .masks import renewed

_BLOCK = 2048
_LONGEST_PLAIN_SUM = 8192

Path = tuple[Any, ...]
"""The loops and the conditions around a statement, outermost first."""


@dataclass(frozen=True)
class _Sum:
    """A statement `sum[i] = sum[i] + term`, in a loop that adds to the same elements each time."""

    store: tirx.BufferStore
    around: Path
    """What leads to each of its elements once."""
    terms: Any
    """How many each element gets in one iteration of that loop."""

    @functools.cached_property
    def totals(self) -> ir.Var:
        size = math.prod((x.extent.astype("int32") for x in self._loops), start=tirx.const(1))
        return tirx.decl_buffer([size], "float64", "totals", layout=None)

    def cleared(self) -> tirx.Stmt:
        return self._each(lambda at: [tirx.BufferStore(self.totals, _zero("float64"), at)])

    def emptied(self) -> tirx.Stmt:
        return self._each(
            lambda at: [tirx.BufferStore(self.totals, self._both(at), at), self._set(_zero())]
        )

    def restored(self) -> tirx.Stmt:
        return self._each(lambda at: [self._set(self._both(at).astype("float32"))])

    @property
    def _loops(self) -> list[tirx.For]:
        return [x for x in self.around if isinstance(x, tirx.For)]

    def _both(self, at: Sequence[Any]) -> Any:
        return tirx.BufferLoad(self.totals, at) + self.store.value.a.astype("float64")

    def _set(self, value: Any) -> tirx.Stmt:
        return tirx.BufferStore(self.store.buffer, value, self.store.indices)

    def _each(self, statements: Callable[[Sequence[Any]], list[tirx.Stmt]]) -> tirx.Stmt:
        at = tirx.const(0)
        for x in self._loops:
            at = at * x.extent.astype("int32") + (x.loop_var - x.min).astype("int32")
        body = tirx.stmt_seq(*statements([at]))
        for x in reversed(self.around):
            if isinstance(x, tirx.For):
                body = tirx.For(x.loop_var, x.min, x.extent, x.kind, body, None, x.annotations)
            else:
                body = tirx.IfThenElse(x, body, None)
        return renewed(body)


def block_long_sums(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Expects flattened buffers, and vector loops that are still loops."""
    # Found ahead of any change, since an inner loop's totals would hide a sum from an outer loop.
    long = {loop.loop_var: sums for loop in find(func.body, tirx.For) if (sums := _long_sums(loop))}

    def blocked(loop: tirx.For) -> tirx.Stmt:
        return _in_blocks(loop, long[loop.loop_var]) if loop.loop_var in long else loop

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, blocked))) if long else func


def _in_blocks(loop: tirx.For, sums: Sequence[_Sum]) -> tirx.Stmt:
    block, zero = ir.Var("block", loop.loop_var.ty), tirx.const(0, loop.loop_var.ty)
    terms = functools.reduce(tirx.max, (each.terms for each in sums), tirx.const(1, "int64"))
    step = tirx.max(_BLOCK // terms, 1).astype(block.ty)
    start, extent = loop.min + block * step, tirx.min(step, loop.extent - block * step)

    def only_if(test: Any, action: Callable[[_Sum], tirx.Stmt]) -> tirx.Stmt:
        return tirx.IfThenElse(test, tirx.stmt_seq(*map(action, sums)), None)

    one_block = tirx.stmt_seq(
        only_if(block > 0, _Sum.emptied),
        tirx.For(loop.loop_var, start, extent, loop.kind, loop.body, None, loop.annotations),
    )
    return tirx.stmt_seq(
        *(tirx.AllocBuffer(each.totals, {}) for each in sums),
        only_if(loop.extent > step, _Sum.cleared),
        tirx.For(block, zero, (loop.extent + step - 1) // step, tirx.ForKind.SERIAL, one_block),
        only_if(loop.extent > step, _Sum.restored),
    )


def _long_sums(loop: tirx.For) -> list[_Sum]:
    if loop.kind != tirx.ForKind.SERIAL:
        return []
    stores = list(_stores(loop.body, ()))
    updates = [(x, path) for x, path in stores if _is_update(x)]
    found = (
        _as_sum(loop, *each) for each in updates if loop.loop_var not in _used(each[0].indices)
    )
    return [
        each
        for each in found
        if each and (constant(each.terms * loop.extent) or math.inf) > _LONGEST_PLAIN_SUM
        if _only_accumulates(loop, each.store.buffer, stores)
    ]


def _stores(statement: Any, path: Path) -> Iterator[tuple[tirx.BufferStore, Path]]:
    if isinstance(statement, tirx.BufferStore):
        yield statement, path
    elif isinstance(statement, tirx.For):
        yield from _stores(statement.body, (*path, statement))
    elif isinstance(statement, tirx.IfThenElse):
        yield from _stores(statement.then_case, (*path, *_conjuncts(statement.condition)))
        yield from _stores(statement.else_case, (*path, tirx.Not(statement.condition)))
    elif isinstance(statement, tirx.SeqStmt):
        for each in statement.seq:
            yield from _stores(each, path)
    elif isinstance(statement, tirx.AttrStmt):
        yield from _stores(statement.body, path)


def _conjuncts(test: Any) -> list[Any]:
    return [*_conjuncts(test.a), *_conjuncts(test.b)] if isinstance(test, tirx.And) else [test]


def _is_update(store: tirx.BufferStore) -> bool:
    if str(store.value.ty) != "float32" or not isinstance(store.value, tirx.Add):
        return False
    own, term = store.value.a, store.value.b
    is_own = isinstance(own, ir.TensorLoad) and own.source.same_as(store.buffer)
    is_in_place = is_own and tvm_ffi.structural_equal(own.indices, store.indices)
    return is_in_place and store.buffer not in _used(term)


def _as_sum(loop: tirx.For, store: tirx.BufferStore, path: Path) -> _Sum | None:
    """None unless its elements can be visited apart from its terms."""
    moving = _used(store.indices)
    loops = [x for x in path if isinstance(x, tirx.For)]
    inner = {loop.loop_var, *(x.loop_var for x in loops), *(x.var for x in find(loop, tirx.Bind))}
    of_terms = inner - {x.loop_var for x in loops if x.loop_var in moving}
    if moving & of_terms or find(store.indices, ir.TensorLoad):
        return None
    around, terms = [], tirx.const(1, "int64")
    for x in path:
        used = _used([x.min, x.extent] if isinstance(x, tirx.For) else x)
        if isinstance(x, tirx.For) and x.loop_var in moving:
            if used & inner:
                return None
            around.append(x)
        elif isinstance(x, tirx.For):
            terms *= x.extent.astype("int64") if not used & inner else 1
        elif not used & of_terms and not find(x, ir.TensorLoad):
            around.append(x)
        elif used & moving and not _tests_first(x, loop):
            return None
    return _Sum(store, tuple(around), terms)


def _only_accumulates(
    loop: tirx.For, buffer: ir.Var, stores: Sequence[tuple[tirx.BufferStore, Path]]
) -> bool:
    """Whether nothing else in the loop touches `buffer`, but to start it in the first iteration."""
    own = [(x, path) for x, path in stores if x.buffer.same_as(buffer)]
    updates = [x for x, _ in own if _is_update(x)]
    starts = [x for x, path in own if any(_tests_first(each, loop) for each in path)]
    loads = {x for x in find(loop.body, ir.TensorLoad) if x.source.same_as(buffer)}
    written = {x for x in find(loop.body, tirx.BufferStore) if x.buffer.same_as(buffer)}
    declared = {x.buffer for x in find(loop.body, (tirx.AllocBuffer, tirx.DeclBuffer))}
    is_alone = loads <= {x.value.a for x in updates} and written <= {*updates, *starts}
    return is_alone and buffer not in declared


def _tests_first(test: Any, loop: tirx.For) -> bool:
    """Whether it holds in no iteration but the first. Counters are never negative."""
    if not isinstance(test, tirx.EQ) or loop.loop_var not in _used(test) or constant(loop.min):
        return False
    analyzer = sym.Analyzer()
    for var in {x.loop_var for x in find(loop, tirx.For)}:
        analyzer.update(var, sym.ConstIntBound(int(var.same_as(loop.loop_var)), 1 << 30))
    return bool(analyzer.const_int_bound(test.a - test.b).min_value > 0)


def _used(root: Any) -> set[ir.Var]:
    return set(find(root, ir.Var))


def _zero(dtype: str = "float32") -> Any:
    return tirx.const(0, dtype)
