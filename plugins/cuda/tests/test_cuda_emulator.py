"""Correct programs give NumPy's results in the emulator, and raise no fault."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import tirx

from cuda_harness import emulate, emulate_schedule, kernel, random_integers
from cuda_schedules import elementwise, many_functions, row_sum, simt_matmul, two_kernels
from cuda_wmma import wmma_matmul
from metasched_cuda import emulator


def assert_multiplies(mod, dtype, *, transposed=False):
    a, b = (random_integers((64, 64), dtype, seed) for seed in (1, 2))
    left, right = (a.T, b.T) if transposed else (a, b)
    assert_array_equal(emulate_schedule(mod, a, b), left.astype("f8") @ right.astype("f8"))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("float32", {"scope": "shared.dyn", "lanes": 2}),
        ("float32", {"overlap": "pipeline"}),
        ("float32", {"overlap": "double_buffer"}),
        ("float64", {"lanes": 2}),
        ("float16", {"lanes": 8}),
        ("bfloat16", {"lanes": 4}),
        ("int8", {"lanes": 16}),
        ("int32", {"lanes": 1}),
    ],
    ids=str,
)
def test_simt_matmul(dtype, options):
    assert_multiplies(simt_matmul(dtype=dtype, **options), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8"])
@pytest.mark.parametrize(("transposed", "scope"), [(False, "shared"), (True, "shared.dyn")])
def test_wmma_matmul(dtype, transposed, scope):
    mod = wmma_matmul(dtype=dtype, transposed=transposed, scope=scope)
    assert_multiplies(mod, dtype, transposed=transposed)


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [
        *[("float16", lanes) for lanes in (2, 4, 8)],
        *[("bfloat16", lanes) for lanes in (2, 8)],
        *[("int8", lanes) for lanes in (2, 4)],
        *[("uint8", 4), ("int16", 4), ("int64", 2), ("float32", 4), ("float64", 4)],
    ],
)
def test_vector_arithmetic(dtype, lanes):
    x = random_integers(512, dtype)
    mod = elementwise(lambda x: x * x + tirx.const(3, dtype), dtype, lanes=lanes)
    assert_array_equal(emulate_schedule(mod, x), x * x + np.array(3, dtype))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float64", 1e-12), ("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 5e-2)],
)
def test_math_functions(dtype, tolerance):
    rounded = np.linspace(-2, 2, 512).astype(dtype)
    x = rounded.astype("f8")
    positive = abs(x) + 1
    smooth = np.exp(x) + np.tanh(x) + np.vectorize(math.erf)(x) + 1 / (1 + np.exp(-x))
    roots = np.log(positive) + positive**0.5 + positive**-0.5 + positive**x
    expected = smooth + np.sin(x) * np.cos(x) + roots + np.maximum(np.floor(x), np.minimum(x, 1))
    actual = emulate_schedule(elementwise(many_functions, dtype, lanes=2), rounded)
    assert_allclose(actual.astype("f8"), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_narrow_float_rounds_as_in_numpy(dtype):
    x = np.arange(1 << 16, dtype="uint16").view(dtype)
    mod = elementwise(lambda x: x * tirx.const(1.5, dtype), dtype, size=x.size)
    with np.errstate(all="ignore"):
        expected = (x.astype("f4") * 1.5).astype(dtype).astype("f4")
    assert_array_equal(emulate_schedule(mod, x).astype("f4"), expected)


@pytest.mark.parametrize(
    ("threads", "dtype"), [(8, "float32"), (32, "float64"), (64, "float16"), (96, "int32")]
)
def test_cross_thread_reduction(threads, dtype):
    x = random_integers((6, 200), dtype)
    assert_array_equal(emulate_schedule(row_sum(threads, dtype), x), x.astype("f8").sum(axis=1))


def test_kernels_share_a_workspace_and_take_a_scalar():
    x = random_integers(100, "float32")
    assert_array_equal(emulate_schedule(two_kernels(), x, 2.5), (x + 1)[::-1] * 2.5)


def test_active_mask_follows_branches():
    body = """
      if (t % 4 == 0) y[t] = __popc(__activemask());
      y[64 + t] = __popc(__activemask());"""
    y = emulate(kernel(body, block=(40, 1, 1)))
    assert_array_equal(y[0:40:4], [8] * 8 + [2] * 2)
    assert_array_equal(y[64:104], [32] * 32 + [8] * 8)


def test_shuffles_stay_within_their_width():
    body = """
      y[t] = __shfl_sync(~0u, t, 1, 8);
      y[64 + t] = __shfl_down_sync(~0u, t, 3, 8);
      y[128 + t] = __shfl_up_sync(~0u, t, 3, 8);
      y[192 + t] = __shfl_xor_sync(~0u, t, 3, 8);"""
    t = np.arange(64)
    expected = [t - t % 8 + 1, np.where(t % 8 < 5, t + 3, t), np.where(t % 8 < 3, t, t - 3), t ^ 3]
    assert_array_equal(emulate(kernel(body)).reshape(4, 64), expected)


def test_threads_may_write_the_same_value():
    y = emulate(kernel("y[t % 2] = 7 + t % 2;", grid=(3, 1, 1)))
    assert_array_equal(y[:2], [7, 8])
    assert np.isnan(y[2:]).all()


def test_large_dynamic_shared_memory_is_opted_into():
    body = """
      extern __shared__ float s[];
      s[t * 800] = t;
      __syncthreads();
      y[t] = s[(63 - t) * 800];"""
    assert_array_equal(emulate(kernel(body, shared_bytes=200 * 1024))[:64], np.arange(64)[::-1])


@pytest.mark.parametrize(("stride", "extra"), [(1, 0), (2, 1), (32, 31), (33, 0)])
def test_bank_conflicts_are_counted_for_each_warp(stride, extra):
    before = emulator.bank_conflicts(counts_all=True)
    emulate(kernel(f"__shared__ float s[2200]; ((volatile float*)s)[t * {stride}] = t;"))
    assert emulator.bank_conflicts() - before == 2 * extra
