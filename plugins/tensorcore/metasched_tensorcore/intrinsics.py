"""For each WMMA call, the loops that it replaces and the call itself."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, s_tir, tirx

TILE = 16
SHARED = "shared.dyn"
ACCUMULATOR = "wmma.accumulator"
OPERAND_SCOPES = ("wmma.matrix_a", "wmma.matrix_b")
LAYOUTS = ("row_major", "col_major")

Intrinsic = tuple[tirx.PrimFunc, tirx.PrimFunc]
_SHAPE = (TILE, TILE, TILE)


def oriented(layout: str, row: Any, column: Any) -> tuple[Any, Any]:
    """The indices of an element of a matrix that is stored in `layout`."""
    return (row, column) if layout == "row_major" else (column, row)


def fill(dtype: str) -> Intrinsic:
    zero = tirx.const(0, dtype)
    return _intrinsic(
        [(dtype, ACCUMULATOR)],
        "SS",
        lambda c, i, j: zero,
        lambda c: tirx.tvm_fill_fragment(c.data, *_SHAPE, _fragment(c), zero),
    )


def load(dtype: str, scope: str, layout: str) -> Intrinsic:
    return _intrinsic(
        [(dtype, SHARED), (dtype, scope)],
        "SS",
        lambda memory, tile, i, j: memory[i, j],
        lambda memory, tile: tirx.tvm_load_matrix_sync(*_transfer(tile, memory, "r"), layout),
    )


def store(dtype: str) -> Intrinsic:
    return _intrinsic(
        [(dtype, ACCUMULATOR), (dtype, SHARED)],
        "SS",
        lambda tile, memory, i, j: tile[i, j],
        lambda tile, memory: tirx.tvm_store_matrix_sync(*_transfer(tile, memory, "w"), LAYOUTS[0]),
    )


def multiply(dtype: str, total: str, left: str, right: str) -> Intrinsic:
    def step(a: Any, b: Any, c: Any, i: Any, j: Any, k: Any) -> Any:
        x, y = a[oriented(left, i, k)], b[oriented(right, k, j)]
        return c[i, j] + x.astype(total) * y.astype(total)

    def call(a: Any, b: Any, c: Any) -> Any:
        return tirx.tvm_mma_sync(
            *(x for tile in (c, a, b, c) for x in (tile.data, _fragment(tile)))
        )

    tiles = [*((dtype, scope) for scope in OPERAND_SCOPES), (total, ACCUMULATOR)]
    return _intrinsic(tiles, "SSR", step, call)


def _fragment(tile: Any) -> Any:
    """Which fragment of its array `tile` is, counting along rows."""
    offset, width = tile.elem_offset, tile.strides[0]
    return offset // width // TILE * (width // TILE) + offset % width // TILE


def _transfer(tile: Any, memory: Any, access: str) -> tuple[Any, ...]:
    pointer = memory.access_ptr(access, ptr_type=str(memory.dtype))
    return tile.data, *_SHAPE, _fragment(tile), pointer, memory.strides[0]


def _intrinsic(
    tiles: Sequence[tuple[str, str]], axes: str, value: Callable[..., Any], call: Callable[..., Any]
) -> Intrinsic:
    """`tiles` are (type, scope). The last one is written, at the first two of the `axes`."""
    whole = ir.Range(0, TILE)
    is_update = "R" in axes

    def function(body: Callable[..., tirx.Stmt], *, strided: bool) -> tirx.PrimFunc:
        buffers = [_buffer(dtype, scope, strided=strided) for dtype, scope in tiles]
        *inputs, output = (tirx.BufferRegion(buffer, [whole, whole]) for buffer in buffers)
        root = s_tir.SBlock([], [output] * is_update + inputs, [output], "root", body(*buffers))
        return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root))

    def loops(*buffers: Any) -> tirx.Stmt:
        kinds = {"S": tirx.IterVar.DataPar, "R": tirx.IterVar.CommReduce}
        iter_vars = [tirx.IterVar(whole, ir.Var("v", "int32"), kinds[kind]) for kind in axes]
        index = [axis.var for axis in iter_vars]
        update = tirx.BufferStore(buffers[-1], value(*buffers, *index), index[:2])
        bare = s_tir.SBlock(iter_vars, [], [], "tile", update)
        regions = s_tir.analysis.get_sblock_read_write_region(bare, {b: b for b in buffers})
        counters = [ir.Var("i", "int32") for _ in axes]
        nest = s_tir.SBlockRealize(
            counters, True, s_tir.SBlock(iter_vars, *regions, "tile", update)
        )
        for counter in reversed(counters[2:] + counters[:2]):  # Tiling leaves the depth outermost.
            nest = tirx.For(counter, 0, TILE, tirx.ForKind.SERIAL, nest)
        return nest

    return function(loops, strided=False), function(
        lambda *b: tirx.Evaluate(call(*b)), strided=True
    )


def _buffer(dtype: str, scope: str, *, strided: bool) -> ir.Var:
    strides = [ir.Var("stride", "int32") for _ in range(2)] if strided else None
    return tirx.decl_buffer(
        (TILE, TILE), dtype, "tile", strides=strides, scope=scope, offset_factor=TILE, layout=None
    )
