"""Which inputs are used as indices, and which of their values stay in bounds."""

import bisect
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from metasched.ir.exprs import constant, find, is_call

_SAFE_GUESS = 2  # For an index that is computed in ways the analysis does not follow.


def index_limit(func: tirx.PrimFunc, param: ir.Var) -> tuple[int | None, bool]:
    """`(limit, strict)`: values of `param` in [0, limit) are safe, and if strict, no others are."""
    dtype = np.dtype(str(param.ty.dtype))
    if dtype.kind not in "iu":
        return None, False
    derived = _derived_from(func, param)
    guarded = _guarded_accesses(func)
    limits: list[tuple[int, bool]] = []
    for access in find(func.body, (ir.TensorLoad, tirx.BufferStore)):
        buffer = access.source if isinstance(access, ir.TensorLoad) else access.buffer
        for index, extent in zip(access.indices, buffer.shape, strict=True):
            used = set(find(index, ir.Var))
            if param in used:
                limit, exact = _largest_safe_range(func, index, int(extent), param, dtype)
                limits.append((limit, exact and access not in guarded))
            elif used & derived:
                limits.append((min(_SAFE_GUESS, int(extent)), False))
    if strict := [limit for limit, exact in limits if exact]:
        return min(strict), True
    return min((limit for limit, _ in limits), default=None), False


def _largest_safe_range(
    func: tirx.PrimFunc, index: ir.Expr, extent: int, param: ir.Var, dtype: np.dtype[Any]
) -> tuple[int, bool]:
    value = ir.Var("value", str(dtype)) if tirx.is_buffer_var(param) else param
    index = tvm_ffi.structural_map(
        index, (ir.TensorLoad, lambda load: value if load.source.same_as(param) else load)
    )
    ranges = {
        iter_var.var: (constant(iter_var.dom.min), constant(iter_var.dom.extent))
        for block in find(func.body, s_tir.SBlock)
        for iter_var in block.iter_vars
    }

    def stays_inside(low: int, high: int) -> bool:
        analyzer = sym.Analyzer()
        analyzer.update(value, sym.ConstIntBound(low, high))
        for var, (start, length) in ranges.items():
            if start is not None and length is not None:
                analyzer.update(var, sym.ConstIntBound(start, start + length - 1))
        bound = analyzer.const_int_bound(index)
        return bool(bound.min_value >= 0 and bound.max_value < extent)

    tried = range(min(2 * extent, int(np.iinfo(dtype).max) + 1))
    limit = bisect.bisect_left(tried, True, key=lambda high: not stays_inside(0, high))
    if limit == 0:
        return min(_SAFE_GUESS, extent), False
    clamped = stays_inside(0, 2 * extent) or (dtype.kind == "i" and stays_inside(-1, 0))
    return limit, not clamped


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
