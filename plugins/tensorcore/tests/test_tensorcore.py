"""Use-Tensor-Core. Programs are checked in the emulator, and nothing here runs on a GPU."""

import json
import lzma
import subprocess
from pathlib import Path

import pytest
from tvm import te

import metasched
from metasched.testing import assert_conforms, draw, load_space
from metasched_cuda.architecture import describe

SPACE = "cuda-tensorcore"
GPU = describe("sm_80")


def uses_tensor_cores(sch):
    return any(step.op == "tensorize" for step in sch.trace().steps)


def chained_with_two_outputs():
    def product(a, b, name):
        k, wide = te.reduce_axis((0, 32), "k"), "float32"
        return te.compute(
            (24, 32), lambda i, j: te.sum(a[i, k].astype(wide) * b[k, j].astype(wide), k), name
        )

    x, w = te.placeholder((24, 32), "float16", "x"), te.placeholder((32, 32), "float16", "w")
    first = product(x, w, "first")
    signs = te.compute((24, 32), lambda i, j: (first[i, j] > 0.5).astype("float16"), "signs")
    second = product(signs, w, "second")
    return [x, w, second, te.compute((32, 24), lambda i, j: second[j, i] + 1, "turned")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "definition",
    [
        "matmul:m=1,n=1000,k=512,dtype=float16",
        "dense:m=40,n=72,k=100,act=gelu,dtype=float16",
        "einsum:bki,bjk->bij:b=3,i=32,j=48,k=64,dtype=bfloat16",
        "conv2d:h=9,w=9,ci=8,co=24,k=3,stride=2,pad=1,dtype=int8",
    ],
)
def test_each_kind_of_contraction_is_one_right_kernel(definition, without_nvcc):
    sch = draw(definition, SPACE, GPU)
    assert uses_tensor_cores(sch)
    assert len({sch.loops(block)[0] for block in sch.blocks()}) == 1
    assert_conforms(definition, SPACE, target="cuda:sm_80", samples=2)


@pytest.mark.slow
def test_every_side_of_a_product_may_be_open(without_nvcc):
    spec, settings = "matmul:m=20..40,n=20..40,k=20..40,dtype=float16", {"target": "cuda:sm_80"}
    assert uses_tensor_cores(draw(spec, SPACE, GPU))
    assert metasched.sample(spec, 2, check=True, space=SPACE, **settings).correct == 2


@pytest.mark.slow
def test_chained_products(without_nvcc):
    assert_conforms(chained_with_two_outputs(), SPACE, target="cuda:sm_80", samples=2)


def test_a_constant_is_padded_ahead_of_time(without_nvcc, tmp_path):
    settings = {"space": SPACE, "target": "cuda:sm_90", "constants": ["b"]}
    workload = "matmul:m=32,n=50,k=70,dtype=float16"
    assert metasched.sample(workload, 1, check=True, output=tmp_path, **settings).correct == 1
    assert "prepare_kernel" in (tmp_path / "sample_000.cu").read_text()


@pytest.mark.parametrize(
    ("definition", "arch"),
    [
        ("matmul:m=64,n=64,k=64", "sm_90"),
        ("matmul:m=64,n=64,k=64,dtype=bfloat16", "sm_75"),
        ("depthwise_conv2d:h=8,w=8,c=32,k=3,dtype=float16", "sm_90"),
    ],
)
def test_the_ordinary_rules_take_what_it_declines(definition, arch):
    sch = draw(definition, SPACE, describe(arch))
    assert not uses_tensor_cores(sch)
    assert any(step.rule == "gpu-tiling" and step.op == "bind" for step in sch.trace().steps)


@pytest.mark.slow
@pytest.mark.nvcc
def test_the_ptx_has_mma_instructions(tmp_path):
    workload = "matmul:m=256,n=256,k=256,dtype=float16"
    assert metasched.sample(workload, 1, output=tmp_path, space=SPACE, target="cuda:sm_80").valid
    subprocess.run(["nvcc", "-arch=sm_80", "-ptx", "sample_000.cu"], cwd=tmp_path, check=True)
    assert "mma.sync" in (tmp_path / "sample_000.ptx").read_text()


def test_without_the_plugin_the_space_says_what_is_needed():
    with pytest.raises(metasched.UsageError, match="plugin 'tensorcore' is needed"):
        metasched.sample("paper:GMM", space=SPACE, disable_plugins=["tensorcore"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["wmma", "mma"])
def test_a_trace_that_a_release_stored_is_still_right(family, without_nvcc):
    """They were timed on an H100."""
    stored = Path(__file__).with_name("fixtures") / "traces-format-1.json.xz"
    trace = metasched.Trace.loads(json.loads(lzma.decompress(stored.read_bytes()))[family])
    intrinsics = load_space(SPACE).intrinsics

    def replayed(sch):
        sch.rewrite(metasched.replay(sch.func, trace, intrinsics))

    spec = "dense:m=200,n=136,k=264,act=relu,dtype=float16"
    assert metasched.sample(spec, 1, check=True, space=replayed, target="cuda:sm_90").correct == 1
