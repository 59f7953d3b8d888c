"""The last rules of the cuda space. Programs are checked in the emulator."""

import re

import pytest
import tvm
from tvm import te

import metasched
from metasched import testing
from metasched_cuda.lowering import lower


def test_a_block_that_no_rule_took_gets_threads(without_nvcc):
    workload = "einsum:ij->ji:i=37,j=50"
    testing.assert_conforms(
        workload, "cuda", applies="bind-threads", target="cuda:sm_80", samples=1
    )


def test_a_bound_block_is_declined():
    target = testing.target("cuda:sm_80")
    testing.assert_declines(
        "bind-threads", "matmul:m=64,n=64,k=64", "cuda", target=target, samples=1
    )


def gated(dtype, rows=64):
    """With a broadcast, a transposed and a guarded read beside those that can be vectors."""
    a, b = (te.placeholder((rows, 64), dtype, name) for name in "ab")
    turned, scale = te.placeholder((64, rows), dtype, "turned"), te.placeholder((64,), name="scale")

    def element(i, j):
        shifted = te.if_then_else(j >= 8, b[i, j - 8], te.const(0, dtype))
        total = sum(x.astype("float32") for x in (a[i, j], turned[j, i], shifted))
        return te.min(te.abs(total * scale[j]), 100).astype(dtype)

    return [a, b, turned, scale, te.compute((rows, 64), element, "y")]


def source_of(definition, arch="sm_80"):
    sch = testing.draw(definition, "cuda", testing.target(f"cuda:{arch}"))
    return lower(tvm.IRModule({"run": sch.func}), arch).kernel_source


def test_a_large_elementwise_kernel_moves_16_bytes_at_a_time():
    source = source_of(gated("float16", rows=1 << 16))
    assert set(re.findall(r"\*\((?:uint|float)4\*\)\((\w+)_ptr \+", source)) == {"a", "scale", "y"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "float64"])
def test_vectors_of_every_width_are_right(dtype, without_nvcc):
    result = metasched.sample(gated(dtype), 3, check=True, wide=True, target="cuda:sm_80")
    assert result.correct == 3


@pytest.mark.parametrize(("arch", "is_ahead"), [("sm_75", False), ("sm_80", True)])
def test_a_float32_matmul_fetches_ahead_where_it_can(arch, is_ahead):
    assert ("cp.async" in source_of("matmul:m=1024,n=1024,k=1024", arch)) == is_ahead


@pytest.mark.parametrize(("arch", "count"), [("sm_89", 0), ("sm_90", 2)])
def test_each_kernel_that_may_start_early_first_waits_for_the_last(arch, count):
    source = source_of("matmul:m=16,n=64,k=4096", arch)
    assert (
        len(re.findall(r"\) \{\n(?:.*griddepcontrol.*\n)*.*griddepcontrol.wait", source)) == count
    )
