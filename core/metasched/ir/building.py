"""Making new blocks and putting them into a function, for rules that rewrite."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, s_tir, tirx

from metasched.errors import Reject
from metasched.ir.blocks import Axis
from metasched.ir.exprs import accessed_regions, constant, find, substitute
from metasched.ir.externs import in_loops
from metasched.ir.open_sizes import OpenExtent
from metasched.ir.workload import unique_name, written_buffers


class Rewriter:
    """Collects new buffers and blocks, and swaps them in for one block of `func`.

    The blocks in `others` go as well.
    """

    def __init__(self, func: tirx.PrimFunc, block: s_tir.SBlock, *others: s_tir.SBlock) -> None:
        self._func = func
        self._old = block, *others
        self._index_type = next((axis.var.ty for axis in block.iter_vars), ir.PrimType("int32"))
        self._names = {str(node.name_hint) for node in find(func.body, s_tir.SBlock)}
        self._buffers: list[ir.Var] = []
        self._nests: list[tirx.Stmt] = []

    def index(self, value: int) -> Any:
        """A literal of the type that this function's indices have, or an open extent's value."""
        if isinstance(value, OpenExtent):
            return value.expr.astype(self._index_type)
        return tirx.IntImm(self._index_type, value)

    def buffer(self, name: str, shape: Sequence[int], dtype: str) -> ir.Var:
        """A new intermediate tensor."""
        extents = [self.index(extent) for extent in shape]
        return self.declare(tirx.decl_buffer(extents, dtype, name, layout=None))

    def declare(self, buffer: ir.Var) -> ir.Var:
        """Take a buffer that exists already as an intermediate tensor of the function."""
        self._buffers.append(buffer)
        return buffer

    def fill(self, buffer: ir.Var, value: Callable[..., Any], name: str | None = None) -> None:
        """Add a block that sets every element of `buffer` to `value(*indices)`."""
        extents = (constant(extent) or OpenExtent(extent, 0) for extent in buffer.shape)
        axes = [self.axis(f"i{n}", extent) for n, extent in enumerate(extents)]
        indices = [axis.var for axis in axes]
        store = tirx.BufferStore(buffer, value(*indices), indices)
        self.block(self.unused_name(name or str(buffer.name)), axes, store)

    def unused_name(self, wanted: str) -> str:
        """`wanted`, changed if need be so that it clashes with no other name."""
        return unique_name(wanted, self._names)

    def axis(self, name: str, extent: int, *, is_reduction: bool = False) -> Axis:
        """A new axis, for a new block."""
        return Axis(ir.Var(f"v_{name}", self._index_type), extent, is_reduction)

    def block(
        self,
        name: str,
        axes: Sequence[Axis],
        store: tirx.BufferStore,
        init: tirx.BufferStore | None = None,
    ) -> None:
        """Add a block, in a loop for each axis. With the old one's name, it takes its plan."""
        self.nest(loop_nest(name, axes, store, init))

    def nest(self, statement: tirx.Stmt) -> None:
        """Add a loop nest as it is."""
        self._names.update(str(node.name_hint) for node in find(statement, s_tir.SBlock))
        self._nests.append(statement)

    def finish(self, renamed: dict[ir.Var, ir.Var] | None = None) -> tirx.PrimFunc:
        """The new function. `renamed` swaps intermediate tensors for others in the other blocks."""
        root, renamed = self._func.body.block, renamed or {}
        nests = list(root.body.seq) if isinstance(root.body, tirx.SeqStmt) else [root.body]
        place, *others = (_position(block, nests) for block in self._old)
        nests = [substitute(nest, renamed) for nest in nests] if renamed else nests
        swapped = {n: self._nests * (n == place) for n in (place, *others)}
        nests = [new for n, nest in enumerate(nests) for new in swapped.get(n, [nest])]
        nests = _without_dead_stores(nests, set(self._func.params))
        used = set(find(nests, ir.Var))
        buffers = [buffer for buffer in (*root.alloc_buffers, *self._buffers) if buffer in used]
        new_root = s_tir.SBlock(
            [], [], [], root.name_hint, tirx.stmt_seq(*nests), None, buffers, [], root.annotations
        )
        return self._func.with_body(s_tir.SBlockRealize([], True, new_root))


def _position(block: s_tir.SBlock, nests: Sequence[tirx.Stmt]) -> int:
    own = find(block, s_tir.SBlock)
    found = [n for n, nest in enumerate(nests) if find(nest, s_tir.SBlock) == own]
    if len(found) != 1:
        raise Reject("only a block that stands alone in its loop nest can be rewritten")
    return found[0]


def loop_nest(
    name: str, axes: Sequence[Axis], store: tirx.BufferStore, init: tirx.BufferStore | None = None
) -> tirx.Stmt:
    """A block, in a loop for each axis."""
    fresh = {axis.var: ir.Var(axis.var.name, axis.var.ty) for axis in axes}
    store, init = substitute(store, fresh), None if init is None else substitute(init, fresh)
    iter_vars = [
        tirx.IterVar(
            ir.Range.from_min_extent(*_bounds(axis)),
            fresh[axis.var],
            tirx.IterVar.CommReduce if axis.is_reduction else tirx.IterVar.DataPar,
        )
        for axis in axes
    ]
    reads, writes = accessed_regions(s_tir.SBlock(iter_vars, [], [], name, store, init))
    return in_loops(s_tir.SBlock(iter_vars, reads, writes, name, store, init))


def _bounds(axis: Axis) -> tuple[Any, Any]:
    dtype, extent = axis.var.ty, axis.extent
    end = (
        extent.expr.astype(dtype) if isinstance(extent, OpenExtent) else tirx.IntImm(dtype, extent)
    )
    return tirx.IntImm(dtype, 0), end


def _without_dead_stores(nests: list[tirx.Stmt], results: set[ir.Var]) -> list[tirx.Stmt]:
    """Drop the producers that the new blocks have no more use for."""
    live, kept = set(results), []
    for nest in reversed(nests):
        written = written_buffers(nest)
        if not written or written & live:
            live.update(find(nest, ir.Var))
            kept.append(nest)
    return kept[::-1]
