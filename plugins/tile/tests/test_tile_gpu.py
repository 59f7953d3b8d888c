"""GPU tiling and staging. Programs are checked in the cuda plugin's emulator."""

import pytest
from tvm import te

from metasched.testing import assert_conforms, draw

architecture = pytest.importorskip("metasched_cuda.architecture")
GPU = architecture.describe("sm_80")


def two_layers():
    def product(a, b, name):
        k = te.reduce_axis((0, a.shape[1]), "k")
        return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k), name)

    x, v, w = (te.placeholder((32, 32), name=name) for name in "xvw")
    first = product(x, v, "first")
    hidden = te.compute((32, 32), lambda i, j: te.max(first[i, j], 0.0), "hidden")
    return [x, v, w, product(hidden, w, "second")]


def test_a_large_matmul_gets_every_level_and_vector_fetches():
    sch = draw("matmul:m=1024,n=4096,k=1024", "cuda", GPU)
    text = sch.func.script()
    assert all(axis in text for axis in ("blockIdx.x", "vthread.x", "threadIdx.x"))
    assert text.count('scope="shared"') == 2
    assert text.count("T.vectorized(") == 2
    assert sch.func.body.block.body.thread_binding.thread_tag == "blockIdx.x"


def test_a_prime_extent_is_rounded_up():
    sch = draw("paper:DIL", "cuda", GPU)
    rounded = [d.value for d in sch.trace().decisions if "/extent" in d.site]
    assert rounded[1:3] == [112, 112]


def test_padding_and_the_epilogue_join_the_convolutions_kernel():
    sch = draw("paper:CBR", "cuda", GPU)
    assert len({sch.loops(block)[0] for block in sch.blocks()}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "definition",
    ["conv2d:h=17,w=9,ci=8,co=16,k=3,stride=2,pad=1,groups=2,dilation=2", two_layers()],
)
def test_samples_are_right(definition, without_nvcc):
    assert_conforms(definition, "cuda", target="cuda:sm_80", samples=3)


def launches(sch):
    return len({sch.loops(block)[0] for block in sch.blocks()})


@pytest.mark.parametrize(
    ("definition", "count"),
    [
        ("dense:m=16,n=1024,k=4096,act=relu", 2),
        ("conv2d:h=7,w=7,ci=512,co=512,k=3,pad=1", 2),
        ("dense:m=4096,n=1024,k=4096,act=relu", 1),
        ("matmul:m=16,n=1024,k=4099", 1),
    ],
)
def test_a_long_sum_is_split_where_tiles_are_few(definition, count):
    assert launches(draw(definition, "cuda", GPU)) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    "definition", ["dense:m=1..9,n=24,k=2048,act=relu", "conv2d:h=4,w=4,ci=256,co=8,k=3,pad=1"]
)
def test_a_split_sum_is_right(definition, without_nvcc):
    assert_conforms(definition, "cuda", applies="split-reduction", target="cuda:sm_80", samples=2)


def test_a_transposed_convolution_multiplies_no_zeros():
    steps = draw("paper:T2D", "cuda", GPU).trace().steps
    assert any(step.rule == "skip-zeros" for step in steps)


def test_the_weights_of_a_phase_are_fetched_one_by_one():
    sch = draw("conv2d_transpose:h=4,w=4,ci=64,co=16,k=4,stride=2,pad=1", "cuda", GPU)
    assert [d.value for d in sch.trace().decisions if d.site.endswith("lanes1")] == [1]
