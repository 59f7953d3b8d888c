import re
from dataclasses import replace

import pytest
from tvm import s_tir, tirx

from metasched import testing
from metasched.backends import stage
from metasched.commands import Registry, make_builder
from metasched.rules import find


def shapes(sch):
    return [tuple(map(int, buffer.shape)) for buffer in sch.func.body.block.alloc_buffers]


def test_an_operand_is_packed_into_panels_of_the_tiles_width():
    pinned = {"registers": (4, 32, 1), "operand1": "whole"}
    assert (4, 48, 32) in shapes(testing.draw("matmul:m=64,n=128,k=48", pinned=pinned))
    pinned["operand1"] = "in place"
    assert (4, 48, 32) not in shapes(testing.draw("matmul:m=64,n=128,k=48", pinned=pinned))


def test_a_transposed_operand_is_packed_by_default():
    sch = testing.draw("einsum:ik,jk->ij:i=8,j=64,k=48", pinned={"registers": (4, 64, 1)})
    assert (1, 48, 64) in shapes(sch)


def test_a_constant_is_packed_outside_the_timed_function():
    sch = testing.draw(testing.workload("matmul:m=64,n=512,k=48", ["b"]))
    module = stage(sch.workload, sch.func).module
    prepare, run = (
        [str(block.name_hint) for block in find(module[name].body, s_tir.SBlock)]
        for name in ("prepare", "run")
    )
    assert "b_global" in prepare
    assert "b_global" not in run


def test_padding_leaves_the_register_tile_without_a_predicate():
    sch = testing.draw("matmul:m=127,n=1009,k=16", pinned={"registers": (6, 64, 1)})
    (update,) = [block for block in sch.blocks() if sch.plan_of(block)]
    assert [axis.extent for axis in sch.info(update).axes] == [132, 1024, 16]
    assert isinstance(sch.realize(update).predicate, tirx.IntImm)


def test_half_precision_operands_are_widened_only_where_they_are_reused():
    def types(spec):
        sch = testing.draw(spec)
        (update,) = [block for block in sch.blocks() if sch.plan_of(block)]
        return [read.dtype for read in sch.info(update).reads][-2:]

    assert types("matmul:m=64,n=64,k=48,dtype=bfloat16") == ["float32", "float32"]
    assert types("matmul:m=1,n=64,k=48,dtype=float16") == ["float32", "float16"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "constants"),
    [
        ("matmul:m=13,n=71,k=19", []),
        ("dense:m=11,n=53,k=7,act=relu", ["w"]),
        ("einsum:ik,jk->ij:i=23,j=37,k=9", []),
        ("conv2d:h=7,w=7,ci=5,co=19,k=3,pad=1,dtype=bfloat16", ["w"]),
        ("einsum:ik,jk->ij:i=50,j=264,k=300", []),
        ("matmul:m=1,n=250,k=40", ["b"]),
    ],
)
def test_it_conforms(spec, constants):
    testing.assert_conforms(testing.workload(spec, constants))


def decided(sch, ending):
    return [d.value for d in sch.trace().decisions if d.site.endswith(ending)]


def test_a_panel_is_not_packed_again_for_each_few_rows():
    spec, tile = "einsum:ik,jk->ij:i=784,j=128,k=512", {"registers": (6, 64, 1)}
    assert decided(testing.draw(spec, pinned=tile | {"sharing": "rows"}), "operand1") == ["whole"]
    assert decided(testing.draw(spec, pinned=tile | {"sharing": "columns"}), "operand1") == [
        "panel"
    ]


@pytest.mark.parametrize("depth", [512, 4096], ids=["one run", "several rows"])
def test_the_next_panel_is_fetched_and_accumulators_stay_in_registers(depth):
    spec, target = f"einsum:ik,jk->ij:i=396,j=512,k={depth}", testing.processor()
    pinned = {"registers": (6, 64, 1), "sharing": "columns"}
    sch = testing.draw(spec, pinned=pinned)
    builder = make_builder(Registry.discover(), "cpu:skylake-avx512", target.threads)
    staged = replace(stage(sch.workload, sch.func), lowerings=builder.lowerings)
    loops = re.split(r"\n\.LBB\w+:", builder.backend.source(staged, target))
    steps = [x.partition("\tj")[0] for x in loops if "prefetcht1" in x]
    assert steps and all(
        "vfmadd" in x and not re.search(r"vmov\w+\s+%zmm\d+, .*\(", x) for x in steps
    )
