"""What the rules for scatters and segments write their loop nests with."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from metasched.rules import (
    Block,
    BlockInfo,
    Choice,
    CpuTarget,
    Schedule,
    constant,
    find,
    substitute,
)

SERIAL, PARALLEL = tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL
LAUNCH_WORK = 20_000  # Elements that one core moves in the time of a parallel launch.


def with_producers_inlined(sch: Schedule, block: Block, root: Any) -> Any:
    """Cheap elementwise ones that serve `block` alone, such as a lookup of its terms."""
    formulas: dict[ir.Var, BlockInfo] = {}
    for producer in sch.producers(block):
        info = sch.info(producer)
        is_private = not sch.is_output(producer) and sch.consumers(producer) == [block]
        if info and is_private and not info.is_reduction and not info.calls_library:
            is_plain = list(info.write.indices) == [axis.var for axis in info.axes]
            formulas |= {info.write.buffer: info} if is_plain else {}

    def inlined(load: ir.TensorLoad) -> Any:
        if (info := formulas.get(load.source)) is None:
            return load
        at = {a.var: i.astype(a.var.ty) for a, i in zip(info.axes, load.indices, strict=True)}
        return renamed(info.node.body.value, at)

    return tvm_ffi.structural_map(root, (ir.TensorLoad, inlined))


def renamed(root: Any, values: dict[ir.Var, Any]) -> Any:
    """Also with new names for what it defines, which a function may define only once."""
    defined = {x.var: ir.Var(x.var.name, x.var.ty) for x in find(root, tirx.Let)}
    return substitute(root, values | defined)


def loop(extent: Any, body: Callable[[Any], tirx.Stmt], kind: Any = SERIAL) -> tirx.Stmt:
    extent = tirx.const(extent, "int32") if isinstance(extent, int) else extent
    var = ir.Var("i", extent.ty)
    return tirx.For(var, tirx.const(0, extent.ty), extent, kind, body(var))


def loops(
    extents: Sequence[Any], body: Callable[[list[Any]], tirx.Stmt], kind: Any = SERIAL
) -> tirx.Stmt:
    if not extents:
        return body([])
    return loop(extents[0], lambda i: loops(extents[1:], lambda rest: body([i, *rest]), kind), kind)


def in_pieces(extent: Any, width: int, body: Callable[[Any, Any], tirx.Stmt]) -> tirx.Stmt:
    """`body` gets the start and the length of each piece. All have `width`, but the last."""
    whole, rest = extent // width, extent % width
    pieces = [loop(whole, lambda n: body(n * width, tirx.const(width, extent.ty)))]
    pieces = pieces * (constant(whole) != 0)
    return tirx.stmt_seq(*pieces, *([body(whole * width, rest)] if constant(rest) != 0 else []))


def vector(extent: Any, body: Callable[[Any], tirx.Stmt]) -> tirx.Stmt:
    """An open extent is left to LLVM."""
    return loop(extent, body, SERIAL if (constant(extent) or 1) == 1 else tirx.ForKind.VECTORIZED)


def in_vectors(
    extents: Sequence[Any], width: int, body: Callable[[list[Any]], tirx.Stmt]
) -> tirx.Stmt:
    """Loops, of which the last runs in vectors of `width`."""

    def row(outer: list[Any]) -> tirx.Stmt:
        def piece(start: Any, length: Any) -> tirx.Stmt:
            return vector(length, lambda lane: body([*outer, start + lane]))

        return in_pieces(extents[-1], width, piece)

    return loops(extents[:-1], row) if extents else body([])


def widths(extent: Any, dtype: str, target: CpuTarget, most: int) -> Choice[int]:
    """For the pieces of a row: up to `most` vectors."""
    lanes = target.lanes(dtype)
    counts = [n for n in (1, 2, 4, 8) if n == 1 or n * lanes <= (constant(extent) or 2 * lanes)]
    return Choice([n * lanes for n in counts], [min(n / most, most / n) ** 2 for n in counts])


def local(name: str, size: int, dtype: Any) -> ir.Var:
    return tirx.decl_buffer([size], dtype, name, scope="local", layout=None)


def opaque(name: str, body: tirx.Stmt, own: Sequence[ir.Var] = ()) -> tirx.Stmt:
    """A block that allocates `own`, and that no other rule looks into."""
    inside = {*own, *(x for block in find(body, s_tir.SBlock) for x in block.alloc_buffers)}
    read = (load.source for load in find(body, ir.TensorLoad))
    written = (store.buffer for store in find(body, tirx.BufferStore))
    reads, writes = (
        [_all_of(x) for x in dict.fromkeys(side) if x not in inside] for side in (read, written)
    )
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], reads, writes, name, body, None, own))


def _all_of(buffer: ir.Var) -> Any:
    return tirx.BufferRegion(buffer, [ir.Range(tirx.const(0, n.ty), n) for n in buffer.shape])
