"""Vector loops that are not plain loads and stores: clamped, ragged, or across rows."""

import numpy as np
import pytest
from tvm import te, tirx

import metasched
from metasched import testing
from metasched.backends import stage
from metasched_cpu.backend import CpuBackend

on_x86 = pytest.mark.skipif(testing.target().machine != "x86_64", reason="reads x86 assembly")


def assembly(definition, arch="haswell"):
    target, workload = testing.processor(arch, threads=1), testing.workload(definition)
    return CpuBackend().source(stage(workload, testing.draw(workload, target=target).func), target)


def built(definition, folder):
    assert metasched.build(definition, output=folder / "out").sources == ["defaults"]
    return metasched.load(folder / "out")


def transposed():
    x, bias = te.placeholder((48, 32), name="x"), te.placeholder((48,), name="bias")
    return [x, bias, te.compute((32, 48), lambda i, j: x[j, i] + bias[j])]


def test_a_transpose_is_right(tmp_path):
    x, bias = np.arange(48 * 32, dtype="f").reshape(48, 32), np.arange(48, dtype="f") / 64
    np.testing.assert_array_equal(built(transposed(), tmp_path)(x, bias), x.T + bias)


@on_x86
def test_a_transpose_inserts_no_single_elements():
    assert "vinsertps" not in assembly(transposed())


def symmetrised(size):
    x = te.placeholder((size, size), name="x")
    return [x, te.compute(x.shape, lambda i, j: (x[i, j] - 2 * x[j, i]) / 4)]


@pytest.mark.parametrize("size", [64, 53])
def test_operands_that_lie_both_ways_are_right(size, tmp_path):
    x = np.arange(size * size, dtype="f").reshape(size, size)
    np.testing.assert_array_equal(built(symmetrised(size), tmp_path)(x), (x - 2 * x.T) / 4)


@on_x86
@pytest.mark.parametrize("size", [64, 53])
def test_whole_squares_are_turned_among_other_operands_and_ragged_edges(size):
    assert "vunpckhps" in assembly(symmetrised(size))


def test_a_guarded_load_is_not_turned_ahead_of_its_guard(tmp_path):
    x, y = te.placeholder((5, 64), name="x"), te.placeholder((64, 4096), name="y")
    z = te.compute(y.shape, lambda i, j: tirx.if_then_else(j < 5, x[j, i], 0.0) + y[i, j])
    a, b = np.arange(320, dtype="f").reshape(5, 64), np.ones((64, 4096), "f")
    expected = np.pad(a.T, [(0, 0), (0, 4091)]) + 1
    np.testing.assert_array_equal(built([x, y, z], tmp_path)(a, b), expected)


def test_a_clamped_index_is_right_at_both_edges(tmp_path):
    x = te.placeholder((100,), name="x")
    y = te.compute((140,), lambda i: x[tirx.max(tirx.min(119 - i, 99), 0)] + x[tirx.min(i, 99)])
    values, i = np.arange(100, dtype="f"), np.arange(140)
    expected = np.clip(119 - i, 0, 99) + np.minimum(i, 99)
    np.testing.assert_array_equal(built([x, y], tmp_path)(values), expected)


def test_a_choice_does_not_unguard_its_loads(tmp_path):
    x = te.placeholder((5,), name="x")

    def element(i):
        return tirx.Select(i < 5, 1 + tirx.if_then_else(i < 5, x[i], 0.0), 7.0)

    y = built([x, te.compute((100_000,), element)], tmp_path)(np.zeros(5, "f"))
    np.testing.assert_array_equal(y, [1] * 5 + [7] * 99_995)


def test_loops_that_are_contiguous_together_are_transposed_as_one(tmp_path):
    """27 elements, so that the second square overlaps the first."""
    w = te.placeholder((16, 3, 3, 3), name="w")
    tensors = [w, te.compute((3, 3, 3, 16), lambda c, r, s, o: w[o, c, r, s])]
    x = np.random.default_rng(0).random((16, 3, 3, 3), "float32")
    np.testing.assert_array_equal(built(tensors, tmp_path)(x), np.moveaxis(x, 0, -1))
    assert "vinsertps" not in assembly(tensors)
