"""The limits that hold in every space: programs beyond them crash or stall the compiler."""

from tvm import s_tir, tirx

from metasched.errors import Reject
from metasched.ir.exprs import constant

MAX_VECTOR_ELEMENTS = 1024
MAX_UNROLLED_BODIES = 2048  # Twice this takes LLVM over four seconds.


def validate(func: tirx.PrimFunc) -> None:
    """Raise `Reject` for a program that should not be built."""
    if _bodies(func.body, lanes=1) > MAX_UNROLLED_BODIES:
        raise Reject(f"validator: over {MAX_UNROLLED_BODIES} statements after unrolling")


def _bodies(node: tirx.Stmt, *, lanes: int) -> int:
    """Count the statements under `node` once it is unrolled, checking each loop on the way."""
    if isinstance(node, s_tir.SBlockRealize):
        return _bodies(node.block.body, lanes=lanes)
    if isinstance(node, tirx.SeqStmt):
        return sum(_bodies(child, lanes=lanes) for child in node.seq)
    if isinstance(node, tirx.IfThenElse) and node.else_case is None:
        return _bodies(node.then_case, lanes=lanes)
    if not isinstance(node, tirx.For):
        return 1
    kind, extent = node.kind, constant(node.extent)
    if kind in (tirx.ForKind.VECTORIZED, tirx.ForKind.UNROLLED) and extent is None:
        raise Reject("validator: a vectorised or unrolled loop has no fixed extent")
    if kind == tirx.ForKind.PARALLEL and lanes > 1:
        raise Reject("validator: a parallel loop inside a vectorised one")
    if kind == tirx.ForKind.VECTORIZED:
        lanes *= extent or 1
        if lanes > MAX_VECTOR_ELEMENTS:
            raise Reject(f"validator: a vector of over {MAX_VECTOR_ELEMENTS} elements")
    copies = (extent or 1) if kind == tirx.ForKind.UNROLLED else 1
    return copies * _bodies(node.body, lanes=lanes)
