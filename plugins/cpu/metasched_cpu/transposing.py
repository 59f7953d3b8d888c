"""Vector loops that read across rows, as squares that are turned over in registers.

    for r, vectorised j: y[r, j] = f(x[j, r])

gathers each vector from single elements. Computed along `r`, a square of 16 by 16 takes 16 plain
loads and 64 shuffles, in place of 256 loads and 240 insertions. If other operands lie along `j`,
only the loads from `x` are turned over.
"""

from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from metasched.rules import constant, find, is_call, substitute

from .masks import renewed

_LANES = (4, 8, 16)
_MOST_TURNS = 3


def transpose_in_registers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Expects flattened buffers."""
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _in_squares)))


def _in_squares(first: tirx.For) -> tirx.Stmt:
    nest = [first]
    while isinstance(nest[-1].body, tirx.For):
        nest.append(nest[-1].body)
    *outer, vector = nest
    store, lanes, guard = vector.body, constant(vector.extent), None
    if isinstance(store, tirx.IfThenElse) and store.else_case is None:
        store, guard = store.then_case, store.condition
    if not outer or vector.kind != tirx.ForKind.VECTORIZED or lanes not in _LANES:
        return first
    if any(loop.kind != tirx.ForKind.SERIAL or constant(loop.extent) is None for loop in outer):
        return first
    if not isinstance(store, tirx.BufferStore) or store.buffer.dtype.bits != 32:
        return first
    # The operands may be contiguous along several loops together, as a convolution's weights are.
    for count in range(1, len(outer) + 1):
        rows, joint = _joined(nest[:count], store)
        own = [rows, *nest[count:]]
        if int(rows.extent) < lanes:
            continue
        joint = _simplified(joint, own)
        if terms := _terms_across(joint, rows, vector):
            if guard is None:
                return _transposed(own, joint, terms)
            if (is_whole := _throughout(guard, nest)) is not None:
                return tirx.IfThenElse(is_whole, _transposed(own, joint, terms), renewed(first))
    return first


def _throughout(guard: ir.Expr, nest: list[tirx.For]) -> ir.Expr | None:
    """Whether a ragged tile's guard holds in all of `nest`. None for other kinds of condition."""
    if isinstance(guard, tirx.And):
        both = [_throughout(each, nest) for each in (guard.a, guard.b)]
        return None if any(each is None for each in both) else tirx.And(*both)
    if not isinstance(guard, tirx.LT) or find(guard, ir.TensorLoad):
        return None
    counters = [loop.loop_var for loop in nest]
    slopes = [constant(x) for x in sym.detect_linear_equation(guard.a - guard.b, counters)][:-1]
    if not slopes or any(slope is None or slope < 0 for slope in slopes):
        return None
    return substitute(guard, {loop.loop_var: loop.min + loop.extent - 1 for loop in nest})


def _joined(loops: list[tirx.For], store: tirx.BufferStore) -> tuple[tirx.For, tirx.BufferStore]:
    """One loop in place of `loops`, whose body is of no account, and the store in its terms."""
    last, count = loops[-1], 1
    if len(loops) == 1:
        return last, store
    row, values = ir.Var("row", last.loop_var.ty), {}
    for loop in reversed(loops):
        values[loop.loop_var] = (row // count % int(loop.extent)).astype(loop.loop_var.ty)
        count *= int(loop.extent)
    zero, extent = (tirx.const(n, row.ty) for n in (0, count))
    return tirx.For(row, zero, extent, last.kind, store), substitute(store, values)


def _transposed(nest: list[tirx.For], store: tirx.BufferStore, terms: list[ir.Expr]) -> tirx.Stmt:
    """The `terms` are contiguous along the first loop. Its last square may overlap another."""
    rows, *between, vector = nest
    row, lane, dtype = rows.loop_var, vector.loop_var, rows.loop_var.ty
    block, step, lanes = ir.Var("block", dtype), ir.Var("step", dtype), int(vector.extent)
    top = (
        tirx.min(block * lanes, rows.extent - lanes) if int(rows.extent) % lanes else block * lanes
    )

    def over_square(each: tirx.Stmt, unrolled: ir.Var, vectorised: ir.Var) -> tirx.Stmt:
        for var, kind in (vectorised, vector.kind), (unrolled, tirx.ForKind.UNROLLED):
            each = tirx.For(var, tirx.const(0, var.ty), tirx.const(lanes, var.ty), kind, each)
        return renewed(substitute(each, {row: top + step}))

    statements, turned = [], {}
    for term in terms:
        square = tirx.decl_buffer([lanes * lanes], str(term.ty), "square", layout=None)
        filling = tirx.BufferStore(square, term, [lane.astype(dtype) * lanes + step])
        statements += [tirx.AllocBuffer(square), over_square(filling, lane, step)]
        columns = _turned(square, lanes, statements)
        turned[term] = tirx.BufferLoad(columns, [step * lanes + lane.astype(dtype)])
    value = tvm_ffi.structural_map(store.value, (ir.Expr, lambda x: turned.get(x, x)), order="pre")
    result = tirx.BufferStore(store.buffer, value, store.indices)
    body = tirx.stmt_seq(*statements, over_square(result, step, lane))
    body = tirx.For(block, rows.min, (rows.extent + lanes - 1) // lanes, tirx.ForKind.SERIAL, body)
    for loop in reversed(between):
        body = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)
    return body


def _simplified(store: tirx.BufferStore, nest: list[tirx.For]) -> tirx.BufferStore:
    """Its indices, and nothing else: TVM's simplifier would change the arithmetic of floats."""
    analyzer = sym.Analyzer()
    for loop in nest:
        analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent))

    def load(x: ir.TensorLoad) -> Any:
        return tirx.BufferLoad(x.source, [analyzer.simplify(x.indices[0])])

    value = tvm_ffi.structural_map(store.value, (ir.TensorLoad, load))
    return tirx.BufferStore(store.buffer, value, [analyzer.simplify(store.indices[0])])


def _terms_across(store: tirx.BufferStore, rows: tirx.For, vector: tirx.For) -> list[ir.Expr]:
    """What to compute along the rows: the whole value, some of its loads, or nothing."""

    def stride(index: Any, loop: tirx.For) -> int | None:
        slope = sym.detect_linear_equation(index, [loop.loop_var])
        return constant(slope[0]) if slope and not find(index, ir.TensorLoad) else None

    loads = find(store.value, ir.TensorLoad)
    if stride(store.indices[0], vector) != 1 or any(x.source.same_as(store.buffer) for x in loads):
        return []
    down = [stride(x.indices[0], rows) for x in loads]
    across = [
        load
        for load, step in zip(loads, down, strict=True)
        if step == 1 and stride(load.indices[0], vector) not in (0, 1)
    ]
    if across and set(down) <= {0, 1}:
        return [store.value]
    # A load may not leave its guard, or the scope of a variable.
    is_guarded = any(is_call(x, "if_then_else") for x in find(store.value, ir.Call))
    bound = {let.var for let in find(store.value, tirx.Let)}
    if is_guarded or bound & set(find(across, ir.Var)) or int(rows.extent) % int(vector.extent):
        return []
    words = [load for load in across if load.source.dtype.bits == 32]
    return words if len(words) <= _MOST_TURNS else []


def _turned(square: ir.Var, lanes: int, statements: list[tirx.Stmt]) -> ir.Var:
    """A buffer of its columns. Each round interleaves the two halves of the rows."""
    half = lanes // 2
    runs = [[tirx.Ramp(n * lanes, 1, lanes)] for n in range(lanes)]
    orders = [[first + n // 2 + n % 2 * lanes for n in range(lanes)] for first in (0, half)]
    for _ in range(half.bit_length()):
        rows = [tirx.BufferLoad(square, run) for run in runs]
        mixed = [tirx.Shuffle([rows[n], rows[n + half]], x) for n in range(half) for x in orders]
        square = tirx.decl_buffer([lanes * lanes], square.dtype, "mixed", layout=None)
        statements += [
            tirx.AllocBuffer(square),
            *map(tirx.BufferStore, [square] * lanes, mixed, runs),
        ]
    return square
