"""Which inputs are used as indices, and which of their values stay in bounds."""

import bisect
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from metasched.ir.exprs import constant, find, is_call

_SAFE_GUESS = range(2)  # For an index that is computed in ways the analysis does not follow.
_FAR = 1 << 30


def index_range(func: tirx.PrimFunc, param: ir.Var) -> tuple[range | None, bool]:
    """`(values, strict)`: these values of `param` are safe, and if strict, no others are."""
    dtype = np.dtype(str(param.ty.dtype))
    if dtype.kind not in "iu":
        return None, False
    derived = _derived_from(func, param)
    guarded = _guarded_accesses(func)
    bounds = [[loop.min, loop.extent] for loop in find(func.body, tirx.For)]
    uses = [(_SAFE_GUESS, False)] if derived.intersection(find(bounds, ir.Var)) else []
    elements: set[tuple[int | None, ...]] = set()
    for access in find(func.body, (ir.TensorLoad, tirx.BufferStore)):
        buffer = access.source if isinstance(access, ir.TensorLoad) else access.buffer
        for index, extent in zip(access.indices, buffer.shape, strict=True):
            used = set(find(index, ir.Var))
            if param in used:
                values, exact = _safe_values(func, index, int(extent), param, dtype)
                uses.append((values, exact and access not in guarded))
                elements.update(_fixed_indices(load) for load in _loads_of(param, index))
            elif used & derived:
                uses.append((_SAFE_GUESS[: int(extent)], False))
    if strict := [values for values, exact in uses if exact]:
        # Columns that index different dimensions each have a range of their own.
        return _common(strict), len(elements) <= 1 or len(set(strict)) == 1
    return (_common([values for values, _ in uses]) if uses else None), False


def _common(ranges: list[range]) -> range:
    return range(max(r.start for r in ranges), min(r.stop for r in ranges)) or ranges[0]


def _loads_of(param: ir.Var, index: ir.Expr) -> list[ir.TensorLoad]:
    return [load for load in find(index, ir.TensorLoad) if load.source.same_as(param)]


def _fixed_indices(load: ir.TensorLoad) -> tuple[int | None, ...]:
    return tuple(map(constant, load.indices))


def _safe_values(
    func: tirx.PrimFunc, index: ir.Expr, extent: int, param: ir.Var, dtype: np.dtype[Any]
) -> tuple[range, bool]:
    value = ir.Var("value", str(dtype)) if tirx.is_buffer_var(param) else param
    index = tvm_ffi.structural_map(
        index, (ir.TensorLoad, lambda load: value if load.source.same_as(param) else load)
    )
    ranges = {
        iter_var.var: (constant(iter_var.dom.min), constant(iter_var.dom.extent))
        for block in find(func.body, s_tir.SBlock)
        for iter_var in block.iter_vars
    }

    def leaves(one: int, other: int) -> bool:
        analyzer = sym.Analyzer()
        analyzer.update(value, sym.ConstIntBound(min(one, other), max(one, other)))
        for var, (start, length) in ranges.items():
            if start is not None and length is not None:
                analyzer.update(var, sym.ConstIntBound(start, start + length - 1))
        bound = analyzer.const_int_bound(index)
        return bool(bound.min_value < 0 or bound.max_value >= extent)

    lowest, highest = max(-_FAR, int(np.iinfo(dtype).min)), min(_FAR, int(np.iinfo(dtype).max))
    if not leaves(lowest, highest):  # It is clamped or wrapped, so any value will do.
        return range(max(lowest, -extent), min(highest, 2 * extent)), False
    seed = next((n for n in range(min(extent, 64) + 1) if not leaves(n, n)), None)
    if seed is None:
        return _SAFE_GUESS[:extent], False
    up, down = (
        bisect.bisect_left(steps, True, key=lambda end: leaves(seed, end))
        for steps in (range(seed, highest + 1), range(seed, lowest - 1, -1))
    )
    values = range(seed - down + 1, seed + up)
    # One that is clamped on one side only has no bound worth enforcing there.
    return range(max(values.start, -2 * extent), min(values.stop, 2 * extent + seed)), len(
        values
    ) <= 2 * extent


def _derived_from(func: tirx.PrimFunc, param: ir.Var) -> set[ir.Var]:
    """The buffers and variables that hold something computed from `param`."""
    derived = {param}
    for statement in find(func.body, (tirx.BufferStore, tirx.Bind)):
        if derived & set(find(statement.value, ir.Var)):
            derived.add(statement.var if isinstance(statement, tirx.Bind) else statement.buffer)
    return derived


def _guarded_accesses(func: tirx.PrimFunc) -> set[Any]:
    """Accesses under a branch, which may itself keep bad indices away."""
    branches = [call.args[1:] for call in find(func.body, ir.Call) if is_call(call, "if_then_else")]
    branches += [
        [branch.then_case, branch.else_case] for branch in find(func.body, tirx.IfThenElse)
    ]
    return set(find(branches, (ir.TensorLoad, tirx.BufferStore)))
