"""A hand-written tensor-core matmul, and the 16x16x16 WMMA intrinsics that it needs."""

import math
from functools import cache

import tvm
from tvm.s_tir import TensorIntrin
from tvm.script import tirx as T

from cuda_schedules import fetch_together, matmul, schedule_of

TILE = 16
ACCUMULATOR = "wmma.accumulator"


def _tile(handle, dtype, scope, strides=None):
    return T.match_buffer(
        handle, (TILE, TILE), dtype, scope=scope, offset_factor=TILE, strides=strides
    )


def _index(fragments):
    """Which fragment of its array a matched tile is, counting along rows."""
    offset, width = fragments.elem_offset, fragments.strides[0]
    return offset // width // TILE * (width // TILE) + offset % width // TILE


def _register(name, description, implementation):
    TensorIntrin.register(name, description, implementation)
    return name


@cache
def _copy(dtype, source_scope, target_scope, layout):
    """Load a fragment from memory, or store one if the source is the accumulator."""

    def instruction(source, target):
        if source_scope == ACCUMULATOR:
            call, fragments, memory, access = T.tvm_store_matrix_sync, source, target, "w"
        else:
            call, fragments, memory, access = T.tvm_load_matrix_sync, target, source, "r"
        pointer = memory.access_ptr(access, ptr_type=dtype)
        return call(
            fragments.data, TILE, TILE, TILE, _index(fragments), pointer, memory.strides[0], layout
        )

    @T.prim_func(s_tir=True)
    def description(s: T.handle, t: T.handle):
        source = _tile(s, dtype, source_scope)
        target = _tile(t, dtype, target_scope)
        with T.sblock("root"):
            T.reads(source[0:TILE, 0:TILE])
            T.writes(target[0:TILE, 0:TILE])
            for i, j in T.grid(TILE, TILE):
                with T.sblock("copy"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    target[vi, vj] = source[vi, vj]

    @T.prim_func(s_tir=True)
    def implementation(s: T.handle, t: T.handle):
        source = _tile(s, dtype, source_scope, [T.int32(), T.int32()])
        target = _tile(t, dtype, target_scope, [T.int32(), T.int32()])
        with T.sblock("root"):
            T.reads(source[0:TILE, 0:TILE])
            T.writes(target[0:TILE, 0:TILE])
            T.evaluate(instruction(source, target))

    name = f"test_copy_{dtype}_{source_scope}_{target_scope}_{layout}"
    return _register(name, description, implementation)


@cache
def _fill(dtype):
    zero = tvm.tirx.const(0, dtype)

    @T.prim_func(s_tir=True)
    def description(handle: T.handle):
        c = _tile(handle, dtype, ACCUMULATOR)
        with T.sblock("root"):
            T.reads()
            T.writes(c[0:TILE, 0:TILE])
            for i, j in T.grid(TILE, TILE):
                with T.sblock("fill"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    c[vi, vj] = zero

    @T.prim_func(s_tir=True)
    def implementation(handle: T.handle):
        c = _tile(handle, dtype, ACCUMULATOR, [T.int32(), T.int32()])
        with T.sblock("root"):
            T.reads()
            T.writes(c[0:TILE, 0:TILE])
            T.evaluate(T.tvm_fill_fragment(c.data, TILE, TILE, TILE, _index(c), zero))

    return _register(f"test_fill_{dtype}", description, implementation)


@cache
def _multiply(dtype, wide, transposed):
    def product(a, b, i, j, k):
        left, right = (a[k, i], b[j, k]) if transposed else (a[i, k], b[k, j])
        return left.astype(wide) * right.astype(wide)

    @T.prim_func(s_tir=True)
    def description(ha: T.handle, hb: T.handle, hc: T.handle):
        a = _tile(ha, dtype, "wmma.matrix_a")
        b = _tile(hb, dtype, "wmma.matrix_b")
        c = _tile(hc, wide, ACCUMULATOR)
        with T.sblock("root"):
            T.reads(c[0:TILE, 0:TILE], a[0:TILE, 0:TILE], b[0:TILE, 0:TILE])
            T.writes(c[0:TILE, 0:TILE])
            for i, j, k in T.grid(TILE, TILE, TILE):
                with T.sblock("multiply"):
                    vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                    c[vi, vj] = c[vi, vj] + product(a, b, vi, vj, vk)

    @T.prim_func(s_tir=True)
    def implementation(ha: T.handle, hb: T.handle, hc: T.handle):
        a = _tile(ha, dtype, "wmma.matrix_a", [T.int32(), T.int32()])
        b = _tile(hb, dtype, "wmma.matrix_b", [T.int32(), T.int32()])
        c = _tile(hc, wide, ACCUMULATOR, [T.int32(), T.int32()])
        with T.sblock("root"):
            T.reads(c[0:TILE, 0:TILE], a[0:TILE, 0:TILE], b[0:TILE, 0:TILE])
            T.writes(c[0:TILE, 0:TILE])
            T.evaluate(
                T.tvm_mma_sync(
                    c.data, _index(c), a.data, _index(a), b.data, _index(b), c.data, _index(c)
                )
            )

    return _register(f"test_multiply_{dtype}_{transposed}", description, implementation)


def wmma_matmul(size=64, dtype="float16", *, transposed=False, scope="shared", padding=16):
    """Blocks of 2x2 warps, each with 2x2 fragments. `transposed` makes a and b column-major."""
    tensors = matmul(size, dtype, transposed=transposed)
    wide = str(tensors[-1].dtype)
    sch = schedule_of(tensors)
    block = sch.get_sblock("c")
    i, j, k = sch.get_loops(block)
    i_block, i_warp, i_fragment, i_tile = sch.split(i, [None, 2, 2, TILE])
    j_block, j_warp, j_fragment, j_tile = sch.split(j, [None, 2, 2, TILE])
    k_stage, k_fragment, k_tile = sch.split(k, [None, 2, TILE])
    sch.reorder(
        *(i_block, j_block, i_warp, j_warp, k_stage, k_fragment),
        *(i_fragment, j_fragment, i_tile, j_tile, k_tile),
    )
    sch.bind(sch.fuse(i_block, j_block), "blockIdx.x")
    warp = sch.fuse(i_warp, j_warp)
    sch.bind(warp, "threadIdx.y")

    def tensorize_tiles(copy, intrinsic):
        rows, columns = sch.get_loops(copy)[-2:]
        _, row = sch.split(rows, [None, TILE])
        outer_column, column = sch.split(columns, [None, TILE])
        sch.reorder(outer_column, row, column)
        sch.tensorize(row, intrinsic)

    store = sch.cache_write(block, 0, ACCUMULATOR)
    sch.reverse_compute_at(store, warp)
    layout = "col_major" if transposed else "row_major"
    loads = {}
    for operand, fragment_scope in enumerate(["wmma.matrix_a", "wmma.matrix_b"]):
        staged = sch.cache_read(block, operand, scope)
        load = sch.cache_read(block, operand, fragment_scope)
        sch.compute_at(load, k_fragment)
        sch.compute_at(staged, k_stage)
        sch.storage_align(staged, 0, axis=0, factor=32, offset=padding)
        fetch_together(sch, staged, {"threadIdx.y": 4, "threadIdx.x": 32}, math.gcd(padding, 8))
        loads[load] = _copy(dtype, scope, fragment_scope, layout)

    fill = sch.decompose_reduction(block, k_stage)
    for load, intrinsic in loads.items():
        tensorize_tiles(load, intrinsic)
    tensorize_tiles(store, _copy(wide, ACCUMULATOR, "global", "row_major"))
    sch.tensorize(sch.get_loops(fill)[-2], _fill(wide))
    sch.tensorize(i_tile, _multiply(dtype, wide, transposed))
    return sch.mod
