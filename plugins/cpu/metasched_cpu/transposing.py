"""Vector loops that read across rows, as squares that are turned over in registers.

    for r, vectorised j: y[r, j] = f(x[j, r])

gathers each vector from single elements. Computed along `r`, a square of 16 by 16 takes 16 plain
loads and 64 shuffles, in place of 256 loads and 240 insertions.
"""

from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from metasched.rules import constant, find, substitute

from .masks import renewed

_LANES = (4, 8, 16)


def transpose_in_registers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Expects flattened buffers."""
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _in_squares)))


def _in_squares(first: tirx.For) -> tirx.Stmt:
    nest = [first]
    while isinstance(nest[-1].body, tirx.For):
        nest.append(nest[-1].body)
    *outer, vector = nest
    store, lanes = vector.body, constant(vector.extent)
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
        if int(rows.extent) >= lanes and _reads_across(joint, own):
            return _transposed(own, joint, lanes)
    return first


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


def _transposed(nest: list[tirx.For], store: tirx.BufferStore, lanes: int) -> tirx.Stmt:
    """The operands are contiguous along the first loop. Its last square may overlap another."""
    rows, *between, vector = nest
    store = _simplified(store, nest)
    row, lane, dtype = rows.loop_var, vector.loop_var, rows.loop_var.ty
    square = tirx.decl_buffer([lanes * lanes], store.buffer.dtype, "square", layout=None)
    block, step = ir.Var("block", dtype), ir.Var("step", dtype)
    top = (
        tirx.min(block * lanes, rows.extent - lanes) if int(rows.extent) % lanes else block * lanes
    )
    value = substitute(store.value, {row: top + step})
    filling = tirx.BufferStore(square, value, [lane.astype(dtype) * lanes + step])
    filling = tirx.For(step, tirx.const(0, dtype), tirx.const(lanes, dtype), vector.kind, filling)
    filling = tirx.For(lane, vector.min, vector.extent, tirx.ForKind.UNROLLED, filling)

    statements = [tirx.AllocBuffer(square), renewed(filling)]
    for n, turned in enumerate(_turned(square, lanes, statements)):
        start = substitute(store.indices[0], {row: top + n, lane: vector.min})
        run = tirx.Ramp(start, tirx.const(1, start.ty), lanes)
        statements.append(tirx.BufferStore(store.buffer, turned, [run]))
    body = tirx.stmt_seq(*statements)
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


def _reads_across(store: tirx.BufferStore, nest: list[tirx.For]) -> bool:
    store, row, lane = _simplified(store, nest), nest[0].loop_var, nest[-1].loop_var

    def stride(index: Any, var: ir.Var) -> int | None:
        slope = sym.detect_linear_equation(index, [var])
        return constant(slope[0]) if slope and not find(index, ir.TensorLoad) else None

    loads = find(store.value, ir.TensorLoad)
    if any(load.source.same_as(store.buffer) for load in loads):
        return False
    strides = [(stride(x.indices[0], row), stride(x.indices[0], lane)) for x in loads]
    is_across = any(along == 1 and across not in (0, 1) for along, across in strides)
    is_plain = all(along in (0, 1) for along, _ in strides)
    return is_across and is_plain and stride(store.indices[0], lane) == 1


def _turned(square: ir.Var, lanes: int, statements: list[tirx.Stmt]) -> list[Any]:
    """Its columns. Each round interleaves the first half of the rows with the second."""
    half = lanes // 2
    rows = [tirx.BufferLoad(square, [tirx.Ramp(n * lanes, 1, lanes)]) for n in range(lanes)]
    orders = [[first + n // 2 + n % 2 * lanes for n in range(lanes)] for first in (0, half)]
    for _ in range(half.bit_length()):
        mixed = [tirx.Shuffle([rows[n], rows[n + half]], x) for n in range(half) for x in orders]
        spare = tirx.decl_buffer([lanes * lanes], square.dtype, "mixed", layout=None)
        runs = [[tirx.Ramp(n * lanes, 1, lanes)] for n in range(lanes)]
        statements += [
            tirx.AllocBuffer(spare),
            *map(tirx.BufferStore, [spare] * lanes, mixed, runs),
        ]
        rows = [tirx.BufferLoad(spare, run) for run in runs]
    return rows
