"""Long float32 sums are added in blocks, whether their length is fixed or open."""

import numpy as np
import pytest
from tvm import te

import metasched
from metasched import testing
from metasched.backends import stage
from metasched_cpu.backend import CpuBackend

LENGTH = 400_003


def product(length):
    a, b = te.placeholder((3, length), name="a"), te.placeholder((length, 5), name="b")
    k = te.reduce_axis((0, length))
    return [a, b, te.compute((3, 5), lambda i, j: te.sum(a[i, k] * b[k, j], k))]


def test_a_product_over_an_open_axis_is_accurate_at_every_length(tmp_path):
    result = metasched.build(product(te.var("n")), dims={"n": (200, 400)}, output=tmp_path / "out")
    assert result.sources == ["defaults"], result.warnings
    kernel, rng = metasched.load(result.artifact), np.random.default_rng(0)
    for n in (0, 1, 2047, 2048, 2049, 4096, 10_000):
        a, b = (rng.integers(-4, 5, shape).astype("f") for shape in ((3, n), (n, 5)))
        np.testing.assert_array_equal(kernel(a, b), a @ b)
    a, b = np.ones((3, LENGTH), "f"), np.full((LENGTH, 5), 1.1, "f")
    np.testing.assert_allclose(kernel(a, b), 1.1 * LENGTH, rtol=5e-5)


@pytest.mark.parametrize("space", ["cpu", lambda sch: None], ids=["tuned", "unscheduled"])
@pytest.mark.parametrize("shape", [(LENGTH, 1), (700, 600), (40, 10_000)])
def test_a_fixed_sum_is_accurate_under_any_schedule(tmp_path, space, shape):
    x = te.placeholder((*shape, 3), name="x")
    axes = [te.reduce_axis((0, extent)) for extent in shape]
    total = te.compute((3,), lambda j: te.sum(x[axes[0], axes[1], j], axes))
    result = metasched.build([x, total], space=space, output=tmp_path / "out")
    assert not result.warnings
    actual = metasched.load(result.artifact)(np.full((*shape, 3), 1.1, "f"))
    np.testing.assert_allclose(actual, 1.1 * np.prod(shape), rtol=5e-5)


def test_a_short_sum_gets_no_float64_totals():
    def has_totals(length):
        target, workload = testing.processor(threads=1), testing.workload(product(length))
        staged = stage(workload, testing.draw(workload, target=target).func)
        return "cvtps2pd" in CpuBackend().source(staged, target)

    assert has_totals(16384) and not has_totals(8192)


def rows(length):
    x, k = te.placeholder((5, length), name="x"), te.reduce_axis((0, length))
    return [x, te.compute((5,), lambda i: te.sum(x[i, k], k))]


@pytest.mark.slow
@pytest.mark.parametrize("definition", [product(20_011), rows(1_000_003)], ids=["product", "rows"])
def test_drawn_schedules_stay_right(definition):
    testing.assert_conforms(definition, samples=4)
