"""Operators and shapes drawn from a seed: any sampled schedule must agree with NumPy.

These build and call the kernels directly, so the tuner's own check hides nothing.
METASCHED_TEST_SEEDS sets how many are drawn for each family.
"""

import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from tvm import te, tirx

from metasched import testing
from metasched.measure.builder import Builder, bind
from metasched.measure.fence import fenced
from metasched.rules import Reject
from metasched.searching import Recipe
from metasched_cpu.backend import CpuBackend

SEEDS = range(int(os.environ.get("METASCHED_TEST_SEEDS", "4")))
EXTENTS = [1, 1, 2, 3, 5, 7, 8, 13, 16, 17, 24, 31, 32, 48, 64, 67]
DTYPES = ["float32", "float32", "float64", "int32", "int64"]


def extents(rng, count, largest=99):
    return [int(n) for n in rng.choice([n for n in EXTENTS if n <= largest], count)]


def contraction(rng, dtype):
    """Two operands over batch, row, column and summed axes, each in any order."""
    sizes = dict(
        zip("bijkl", [*extents(rng, 1, 3), *extents(rng, 3), *extents(rng, 1, 3)], strict=True)
    )
    left, right, result = ("".join(rng.permutation(list(axes))) for axes in ("bikl", "bjkl", "bij"))
    a, b = (te.placeholder([sizes[x] for x in term], dtype) for term in (left, right))
    summed = {x: te.reduce_axis((0, sizes[x])) for x in "kl"}

    def body(p, q, r):
        at = summed | dict(zip(result, (p, q, r), strict=True))
        return te.sum(a(*map(at.get, left)) * b(*map(at.get, right)), list(summed.values()))

    c = te.compute([sizes[x] for x in result], body)
    return [a, b, c], lambda a, b: [np.einsum(f"{left},{right}->{result}", a, b)]


def tensor_used_twice(rng, dtype):
    m, n = extents(rng, 2)
    x, r = te.placeholder((m, n), dtype), te.reduce_axis((0, m))
    gram = te.compute((n, n), lambda i, j: te.sum(x[r, i] * x[r, j], r))
    return [x, te.compute((n, n), lambda i, j: gram[i, j] + gram[j, i])], lambda x: [2 * x.T @ x]


def several_outputs(rng, dtype):
    m, n, k = extents(rng, 3)
    a, b = te.placeholder((m, k), dtype), te.placeholder((k, n), dtype)
    r, s = te.reduce_axis((0, k)), te.reduce_axis((0, n))
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r))
    peak = te.compute((m,), lambda i: te.max(c[i, s], s))
    gap = te.compute((m, n), lambda i, j: peak[i] - c[i, j])
    return [a, b, c, peak, gap], lambda a, b: [
        a @ b,
        (a @ b).max(1),
        (a @ b).max(1)[:, None] - a @ b,
    ]


def chained_products(rng, dtype):
    m, n, k, p = extents(rng, 4)
    a, b, c = (te.placeholder(shape, dtype) for shape in ((m, k), (k, n), (n, p)))
    r, s = te.reduce_axis((0, k)), te.reduce_axis((0, n))
    first = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r))
    relu = te.compute((m, n), lambda i, j: te.max(first[i, j], tirx.const(0, dtype)))
    second = te.compute((m, p), lambda i, j: te.sum(relu[i, s] * c[s, j], s))
    return [a, b, c, second], lambda a, b, c: [np.maximum(a @ b, 0) @ c]


def strided_convolution(rng, dtype):
    """Padded, with channels first or last."""
    (length, ci, co), (k, stride, pad) = extents(rng, 3), (int(n) for n in rng.integers(1, 4, 3))
    order = (lambda *index: index) if rng.random() < 0.5 else (lambda *index: index[::-1])
    x, w = te.placeholder(order(length, ci), dtype), te.placeholder((k, ci, co), dtype)

    def padding(*index):
        i, c = order(*index)
        inside = tirx.all(i >= pad, i < length + pad)
        return tirx.if_then_else(inside, x(*order(i - pad, c)), tirx.const(0, dtype))

    padded = te.compute(order(length + 2 * pad, ci), padding)
    r, c = te.reduce_axis((0, k)), te.reduce_axis((0, ci))

    def body(*index):
        i, o = order(*index)
        return te.sum(padded(*order(i * stride + r, c)) * w[r, c, o], [r, c])

    def meaning(x, w):
        rows = np.pad(x.transpose(order(0, 1)), [(pad, pad), (0, 0)])
        windows = sliding_window_view(rows, k, 0)[::stride]
        return [np.einsum("icr,rco->io", windows, w).transpose(order(0, 1))]

    return [x, w, te.compute(order((length + 2 * pad - k) // stride + 1, co), body)], meaning


def pooling(rng, dtype):
    (h, channels), (k, stride) = extents(rng, 2), (int(n) for n in rng.integers(1, 4, 2))
    x, r = te.placeholder((h + k, channels), dtype), te.reduce_axis((0, k))
    y = te.compute((h // stride + 1, channels), lambda i, c: te.max(x[i * stride + r, c], r))
    return [x, y], lambda x: [sliding_window_view(x, k, 0)[::stride].max(-1)]


def conditionals(rng, dtype):
    m, n = extents(rng, 2)
    x, r, zero = te.placeholder((m, n), dtype), te.reduce_axis((0, n)), tirx.const(0, dtype)
    lower = te.compute((m, n), lambda i, j: tirx.if_then_else(j <= i, x[i, j], zero))
    shifted = te.compute((m, n), lambda i, j: tirx.if_then_else(j > 0, lower[i, j - 1], x[i, 0]))
    y = te.compute(
        (m,), lambda i: te.sum(tirx.Select(shifted[i, r] > zero, shifted[i, r], zero), r)
    )

    def meaning(x):
        moved = np.hstack([x[:, :1], np.tril(x)[:, :-1]])
        return [moved, np.maximum(moved, 0).sum(1)]

    return [x, shifted, y], meaning


def gather(rng, dtype):
    rows, count, k, n = extents(rng, 4)
    table, w = te.placeholder((rows, k), dtype), te.placeholder((k, n), dtype)
    ids, r = te.placeholder((count,), str(rng.choice(["int32", "int64"]))), te.reduce_axis((0, k))
    picked = te.compute((count, k), lambda i, j: table[ids[i], j])
    y = te.compute((count, n), lambda i, j: te.sum(picked[i, r] * w[r, j], r))
    return [table, w, ids, y], lambda table, w, ids: [table[ids] @ w]


def argmax(rng, dtype):
    """A reduction of two values at once, which no rule understands."""
    m, n = extents(rng, 2)
    x, r = te.placeholder((m, n), dtype), te.reduce_axis((0, n))
    first_largest = te.comm_reducer(
        lambda a, b: tuple(tirx.Select(a[1] >= b[1], p, q) for p, q in zip(a, b, strict=True)),
        lambda index, value: (tirx.const(-1, index), te.min_value(value)),
    )
    where, largest = te.compute((m,), lambda i: first_largest((r.var, x[i, r]), r))
    return [x, where, largest], lambda x: [x.argmax(1), x.max(1)]


FAMILIES = [
    contraction,
    tensor_used_twice,
    several_outputs,
    chained_products,
    strided_convolution,
    pooling,
    conditionals,
    gather,
    argmax,
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_schedules_agree_with_numpy(family, seed, tmp_path):
    rng = np.random.default_rng([FAMILIES.index(family), seed])
    tensors, meaning = family(rng, str(rng.choice(DTYPES)))
    workload = testing.workload(tensors)
    inputs = [argument for argument in workload.arguments if argument.kind == "input"]
    workload = workload.with_constants(a.name for a in inputs if rng.random() < 0.3)
    # Small integers are exact in every type, so the results must be equal.
    arrays = [
        fenced(
            rng.integers(*((0, a.index_limit) if a.index_limit else (-3, 4)), a.shape).astype(
                a.dtype
            )
        )
        for a in inputs
    ]
    space, builder = testing.load_space("cpu"), Builder(CpuBackend(), testing.target())
    recipes = [Recipe(seed, explore=e, wide=w) for e, w in ((0, False), (1, False), (1, True))]
    for number, recipe in enumerate(recipes):
        try:
            func = space.run(workload, builder.target, recipe).func
        except Reject:
            assert number > 0, "the default must always be legal"
            continue
        built = builder.compile(workload, func, tmp_path / str(number))
        outputs = [fenced(np.full(a.shape, 77, a.dtype)) for a in built.signature.outputs]
        run, arguments = bind(builder.open(built), built.signature, [*arrays, *outputs])
        run(*arguments)
        for actual, expected in zip(outputs, meaning(*arrays), strict=True):
            np.testing.assert_array_equal(actual, expected)
