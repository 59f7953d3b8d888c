import math

import pytest
from tvm import te, topi

from metasched import testing
from metasched.rules import Role, Space


def plan_of(spec, **options):
    sch = testing.draw(spec, **options)
    return next(plan for plan in map(sch.plan_of, sch.blocks()) if plan and plan.tiles)


def register_tile(plan):
    return [loop.extent for loop in (*plan.roles[Role.ROW], *plan.roles[Role.LANE])]


def tiler(**options):
    rule = testing.load_space("cpu").library["multi-level-tiling"].configure(options)
    return Space("tiler", "cpu", (rule,))


@pytest.mark.parametrize("arch", ["skylake-avx512", "haswell", "neoverse-n1"])
def test_the_default_tile_fills_the_registers_without_spilling(arch):
    target = testing.processor(arch)
    *vectors, lanes = register_tile(plan_of("matmul:m=960,n=960,k=512", target=target))
    assert lanes == target.lanes("float32")
    assert target.vector_registers / 2 <= math.prod(vectors) < target.vector_registers


@pytest.mark.parametrize("threads", [1, 2, 3, 8, 14])
def test_the_default_gives_all_threads_equal_work(threads):
    sch = testing.draw("matmul:m=1024,n=1024,k=256", tiler(), testing.processor(threads=threads))
    tasks = math.prod(loop.extent for loop in sch.plan_of(sch.blocks()[0]).roles[Role.PARALLEL])
    assert tasks / (math.ceil(tasks / threads) * threads) >= 0.95


def test_a_long_reduction_is_blocked_for_the_cache():
    assert plan_of("matmul:m=256,n=256,k=16384").tiles[2][0] > 1
    assert plan_of("matmul:m=256,n=256,k=256").tiles[2][0] == 1


def test_a_prime_extent_gets_a_full_tile_only_when_ragged():
    spec = "matmul:m=127,n=64,k=64"
    assert plan_of(spec, space=tiler()).tiles[0][-1] == 1
    assert plan_of(spec, space=tiler(ragged=True)).tiles[0][-1] > 3


def test_no_vector_straddles_two_groups():
    assert 24 % plan_of("conv2d:h=8,w=8,ci=16,co=96,k=3,groups=4").tiles[3][-1] == 0


@pytest.mark.slow
def test_a_strided_channels_first_convolution_runs_along_its_output_channels():
    x, w = te.placeholder((1, 8, 13, 13), name="x"), te.placeholder((40, 8, 3, 3), name="w")
    workload = testing.workload([x, w, topi.nn.conv2d_nchw(x, w, 2, 1, 1)], ["w"])
    assert plan_of(workload).vector_axis == 1
    testing.assert_conforms(workload)


def test_options_widen_the_choice():
    def choices(**options):
        return (
            testing.draw("matmul:m=256,n=256,k=64", tiler(**options)).trace().decisions[1].choices
        )

    assert choices(max_accumulators=8) < choices() < choices(max_accumulators=64)


def test_a_sum_along_rows_is_declined():
    x, r = te.placeholder((64, 64)), te.reduce_axis((0, 64))
    assert (
        testing.draw([x, te.compute((64,), lambda i: te.sum(x[i, r], r))], tiler()).trace().steps
        == ()
    )


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["SRS", "SSRS", "SRSRS", "SSSRRSRS"])
def test_other_structures_conform(structure):
    testing.assert_conforms("matmul:m=24,n=48,k=20", tiler(structure=structure), samples=2)


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
def test_it_conforms_with_the_other_rules(wide):
    testing.assert_conforms("conv2d:h=9,w=10,ci=6,co=40,k=3,pad=1", wide=wide)
