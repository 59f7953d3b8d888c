"""Loop nests as stages of TE, for what `te.compute` cannot say."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from metasched.ir.exprs import accessed_regions, find

_IS_NESTS = "is_nests"


def extern(
    nests: Sequence[tirx.Stmt], inputs: Mapping[te.Tensor, ir.Var], outputs: Sequence[ir.Var]
) -> list[te.Tensor]:
    """A tensor for each buffer in `outputs`. `inputs` has the buffer that stands for each."""
    found = te.extern(
        [buffer.shape for buffer in outputs],
        list(inputs),
        lambda *_: tirx.stmt_seq(*nests),
        str(outputs[0].name),
        in_buffers=list(inputs.values()),
        out_buffers=list(outputs),
        attrs={_IS_NESTS: True},
    )
    return found if isinstance(found, list) else [found]


def with_externs_opened(body: tirx.Stmt) -> tirx.Stmt:
    """TE puts each in a block, which would hide its nests from the rules."""
    if not any(_IS_NESTS in block.annotations for block in find(body, s_tir.SBlock)):
        return body

    def opened(node: s_tir.SBlockRealize) -> tirx.Stmt:
        return node.block.body if _IS_NESTS in node.block.annotations else node

    flat = tirx.SeqStmt, lambda node: tirx.stmt_seq(*node.seq)
    nests = tvm_ffi.structural_map(body, [(s_tir.SBlockRealize, opened), flat])
    is_alone = _IS_NESTS in body.block.annotations  # TE then takes its block for the root.
    return in_loops(s_tir.SBlock([], [], [], "root", nests)) if is_alone else nests


def buffer_like(x: te.Tensor, name: str = "", shape: Sequence[Any] | None = None) -> ir.Var:
    return tirx.decl_buffer(shape or x.shape, x.dtype, name or x.op.name, layout=None)


def axes_over(shape: Sequence[Any], serial: int | None = None) -> list[tirx.IterVar]:
    """Their steps are independent, but for those along the dimension `serial`."""
    kinds = tirx.IterVar.DataPar, tirx.IterVar.Opaque
    return [
        tirx.IterVar(
            ir.Range.from_min_extent(tirx.const(0, extent.ty), extent),
            ir.Var(f"v_i{dim}", extent.ty),
            kinds[dim == serial],
        )
        for dim, extent in enumerate(shape)
    ]


def block_of(
    name: str, axes: Sequence[tirx.IterVar], body: tirx.Stmt, own: Sequence[ir.Var] = ()
) -> s_tir.SBlock:
    """It allocates the buffers in `own`."""
    sides = accessed_regions(s_tir.SBlock(axes, [], [], name, body))
    reads, writes = ([x for x in side if x.source not in set(own)] for side in sides)
    return s_tir.SBlock(axes, reads, writes, name, body, None, own)


def in_loops(block: s_tir.SBlock) -> tirx.Stmt:
    """With one for each of its axes."""
    axes = block.iter_vars
    loops = [ir.Var(str(x.var.name).removeprefix("v_"), x.var.ty) for x in axes]
    nest: tirx.Stmt = s_tir.SBlockRealize(loops, True, block)
    for var, axis in zip(reversed(loops), reversed(axes), strict=True):
        nest = tirx.For(var, axis.dom.min, axis.dom.extent, tirx.ForKind.SERIAL, nest)
    return nest


def assignment(target: ir.Var, source: ir.Var, row: ir.Var | None = None) -> tirx.Stmt:
    """Of all of `source`, to all of `target` or to one row of it."""
    axes = axes_over(source.shape)
    index = [axis.var for axis in axes]
    place = index if row is None else [row, *index[1:]]
    store = tirx.BufferStore(target, tirx.BufferLoad(source, index), place)
    return in_loops(block_of(str(target.name), axes, store))
