import pytest
from tvm import te, tirx

from metasched import testing
from metasched.rules import find


def extents(sch, kind):
    return [int(loop.extent) for loop in find(sch.func.body, tirx.For) if loop.kind == kind]


def doubled(*shape, dtype="float32"):
    x = te.placeholder(shape, dtype)
    return [x, te.compute(shape, lambda *index: x(*index) + x(*index))]


@pytest.mark.parametrize(
    ("arch", "dtype", "lanes"),
    [("skylake-avx512", "float32", 16), ("haswell", "float32", 8), ("haswell", "float64", 4)],
)
def test_vectors_have_the_targets_width(arch, dtype, lanes):
    sch = testing.draw(doubled(8, 64, dtype=dtype), target=testing.processor(arch))
    assert extents(sch, tirx.ForKind.VECTORIZED) == [lanes]


def test_a_short_innermost_loop_is_fused_with_its_neighbour():
    assert extents(testing.draw(doubled(4, 32, 3)), tirx.ForKind.VECTORIZED) == [16]


def test_large_work_is_parallel_and_tiny_work_is_not():
    assert extents(testing.draw(doubled(1 << 20)), tirx.ForKind.PARALLEL)
    assert extents(testing.draw(doubled(1 << 20)), tirx.ForKind.VECTORIZED)
    assert not extents(testing.draw("matmul:m=8,n=16,k=8"), tirx.ForKind.PARALLEL)
    one_thread = testing.processor(threads=1)  # It may be loaded with more.
    assert extents(testing.draw(doubled(1 << 20), target=one_thread), tirx.ForKind.PARALLEL)


def test_in_between_it_is_sampled():
    serial = testing.draw("matmul:m=64,n=64,k=64", pinned={"parallelize/use": False})
    assert not extents(serial, tirx.ForKind.PARALLEL)


def test_the_reduction_is_unrolled_as_drawn_and_initialised_outside():
    sch = testing.draw("matmul:m=5,n=16,k=28", pinned={"registers": (5, 16, 1), "steps": 7})
    assert set(extents(sch, tirx.ForKind.UNROLLED)) == {5, 7}
    assert all(block.node.init is None for block in sch.blocks())


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(100_003,), (7, 13, 3), (1,), (300, 301)])
def test_it_conforms(shape):
    testing.assert_conforms(doubled(*shape), samples=2)
