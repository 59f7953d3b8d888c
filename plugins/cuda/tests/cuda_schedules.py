"""Hand-written GPU schedules, each showing one feature of TVM's CUDA code generator."""

import tvm
from tvm import te

ACCUMULATES_IN = {"float16": "float32", "bfloat16": "float32", "int8": "int32", "uint8": "int32"}


def schedule_of(tensors, name="run"):
    sch = tvm.s_tir.Schedule(tvm.IRModule({name: te.create_prim_func(tensors)}))
    sch.work_on(name)
    return sch


def matmul(size, dtype, *, transposed=False):
    wide = ACCUMULATES_IN.get(dtype, dtype)
    a = te.placeholder((size, size), dtype, "a")
    b = te.placeholder((size, size), dtype, "b")
    k = te.reduce_axis((0, size), "k")

    def element(i, j):
        left, right = (a[k, i], b[j, k]) if transposed else (a[i, k], b[k, j])
        return te.sum(left.astype(wide) * right.astype(wide), axis=k)

    return [a, b, te.compute((size, size), element, "c")]


def fetch_together(sch, block, threads, lanes):
    """Share a two-dimensional copy between `threads` ({axis: extent}), `lanes` elements each."""
    fused = sch.fuse(*sch.get_loops(block)[-2:])
    _, *thread_loops, vector = sch.split(fused, [None, *threads.values(), lanes])
    for loop, axis in zip(thread_loops, threads, strict=True):
        sch.bind(loop, axis)
    sch.vectorize(vector)


def spread(sch, name, *, threads=32, lanes=1):
    """Give each thread `lanes` consecutive elements of an elementwise block."""
    fused = sch.fuse(*sch.get_loops(sch.get_sblock(name)))
    block, thread, vector = sch.split(fused, [None, threads, lanes])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(vector)


def simt_matmul(size=64, dtype="float32", *, scope="shared", lanes=4, overlap=None):
    """32x32 blocks of 64 threads and 4 virtual threads. `overlap` hides the fetch's latency."""
    sch = schedule_of(matmul(size, dtype))
    block = sch.get_sblock("c")
    i, j, k = sch.get_loops(block)
    rows, columns = sch.split(i, [None, 2, 8, 2]), sch.split(j, [None, 2, 8, 2])
    k_stage, k_inner = sch.split(k, [None, 16])
    levels = list(zip(rows, columns, strict=True))
    sch.reorder(*levels[0], *levels[1], *levels[2], k_stage, k_inner, *levels[3])
    for level, axis in zip(levels, ["blockIdx.x", "vthread.x", "threadIdx.x"], strict=False):
        thread = sch.fuse(*level)
        sch.bind(thread, axis)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), thread)
    for operand in (0, 1):
        staged = sch.cache_read(block, operand, scope)
        sch.compute_at(staged, k_stage)
        fetch_together(sch, staged, {"threadIdx.x": 64}, lanes)
        if overlap == "double_buffer":
            sch.annotate(staged, "double_buffer_scope", 0)
    sch.decompose_reduction(block, k_stage)
    if overlap == "pipeline":
        sch.annotate(k_stage, "software_pipeline_stage", [0, 0, 1])
        sch.annotate(k_stage, "software_pipeline_order", [0, 1, 2])
    return sch.mod


def elementwise(function, dtype, *, size=512, lanes=1, name="run"):
    x = te.placeholder((size,), dtype, "x")
    sch = schedule_of([x, te.compute((size,), lambda i: function(x(i)), "y")], name)
    spread(sch, "y", lanes=lanes)
    return sch.mod


def row_sum(threads, dtype="float32"):
    """Each block sums one row of 200 elements across its threads."""
    x = te.placeholder((6, 200), dtype, "x")
    k = te.reduce_axis((0, 200), "k")
    sch = schedule_of([x, te.compute((6,), lambda i: te.sum(x[i, k], axis=k), "y")])
    row, column = sch.get_loops(sch.get_sblock("y"))
    sch.bind(row, "blockIdx.x")
    sch.bind(sch.split(column, [None, threads])[1], "threadIdx.x")
    return sch.mod


def two_kernels(*, bind_second=True):
    """y = reversed(x + 1) * scale, through a global intermediate buffer."""
    x = te.placeholder((100,), "float32", "x")
    scale = te.var("scale", "float32")
    shifted = te.compute((100,), lambda i: x[i] + 1, "shifted")
    sch = schedule_of([x, scale, te.compute((100,), lambda i: shifted[99 - i] * scale, "y")])
    spread(sch, "shifted")
    if bind_second:
        spread(sch, "y", threads=64)
    return sch.mod


def prepare_and_run():
    """`prepare` doubles its input, and `run` adds one."""
    mod = elementwise(lambda x: x + 1, "float32")
    mod.update(elementwise(lambda x: x * 2, "float32", name="prepare"))
    return mod


def many_functions(x):
    """One expression with most of the math functions that models use."""
    one = tvm.tirx.const(1, x.ty.dtype)
    positive = te.abs(x) + one
    smooth = te.exp(x) + te.tanh(x) + te.erf(x) + te.sigmoid(x) + te.sin(x) * te.cos(x)
    roots = te.log(positive) + te.sqrt(positive) + te.rsqrt(positive)
    # TVM has no power of bfloat16.
    power = te.exp(x * te.log(positive)) if x.ty.dtype == "bfloat16" else te.power(positive, x)
    return smooth + roots + power + te.max(te.floor(x), te.min(x, one))
