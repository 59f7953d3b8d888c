"""mma.sync, the swizzle and cp.async. Programs run in the emulator."""

import re
import subprocess
from dataclasses import replace

import pytest

from metasched.testing import draw, workload
from metasched_cuda import emulator, nvcc
from metasched_cuda.architecture import describe
from metasched_cuda.library import DeviceFault
from tensorcore_cases import BYTES, HALVES, SPACE, STEPS, assert_multiplies, calls, lowered, product

MMA = {"instruction": "mma"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "right", "dtypes", "pinned"),
    [
        ("ik", "kj", HALVES, {"warp": (2, 2), "pipeline_depth": 4}),
        ("ki", "jk", HALVES, {"lanes0": 2, "lanes1": 4, "pipeline_depth": 2}),
        ("ik", "jk", HALVES, {"lanes0": 1, "swizzle": False}),
        ("ki", "kj", ("bfloat16",) * 2, {"async_copies": False, "pipeline_depth": 2}),
        ("ik", "jk", BYTES, {"warp": (2, 1)}),
        ("ki", "kj", ("uint8",) * 2, {}),
        ("ik", "jk", ("uint8", "int8"), {}),
    ],
    ids=str,
)
def test_mma_multiplies_every_type_in_every_layout(left, right, dtypes, pinned):
    program = lowered(product(left, right, dtypes), MMA | pinned)
    assert calls(program, "mma_")
    assert_multiplies(program, left, right)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "right", "pinned"),
    [
        ("ik", "kj", {"warp": (2, 2), STEPS: 2, "pipeline_depth": 2}),
        ("ki", "jk", {"warp": (2, 1), STEPS: 4, "row_padding": 0, "async_copies": True}),
    ],
    ids=str,
)
def test_wmma_loads_bytes_from_aligned_tiles(left, right, pinned):
    """The emulator refuses a tile that starts 16 bytes into a row."""
    program = lowered(product(left, right, BYTES), {"instruction": "wmma"} | pinned)
    assert_multiplies(program, left, right)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "columns", "passes"), [(1, 2, (2, 4)), (4, 4, (8, 8))], ids=["short", "long"]
)
def test_the_swizzle_removes_every_bank_conflict(steps, columns, passes):
    """Rows of 32, 64, 128 and 256 bytes. Unswizzled, each 8x8 matrix takes `passes`."""
    warps = 1 if steps == 1 else 2
    definition = product("ik", "kj", HALVES, m=16, n=16 * columns * warps, k=128)
    tiles = MMA | {"warp": (1, columns), "warps": (1, warps), STEPS: steps}

    def conflicts(layout):
        before = emulator.bank_conflicts()
        assert_multiplies(lowered(definition, tiles | layout))
        return emulator.bank_conflicts() - before

    extra = warps * (128 // 16) * 4 * ((passes[0] - 1) + columns * (passes[1] - 1))
    assert conflicts({"swizzle": False, "row_padding": 0}) == extra
    assert conflicts({"swizzle": True}) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("wait_group 1;", "wait_group 2;", "unawaited-copy"),
        (
            "cp_async_wait_group_1();\n    __syncthreads();",
            "__syncthreads(); cp_async_wait_group_1();",
            "data-race",
        ),
    ],
)
def test_the_pipeline_needs_its_wait_and_then_its_barrier(old, new, kind):
    program = lowered(product("ik", "kj", HALVES), MMA | {"gpu-unroll/steps": 0})
    assert old in program.kernel_source
    with pytest.raises(DeviceFault) as caught:
        assert_multiplies(replace(program, kernel_source=program.kernel_source.replace(old, new)))
    assert caught.value.kind == kind


def test_a_padded_convolution_is_fetched_by_cp_async_with_one_barrier_a_stage():
    program = lowered("conv2d:h=14,w=14,ci=64,co=64,k=3,pad=1,dtype=float16", MMA)
    assert calls(program, "copy_async_16") == 4  # Two operands, before the loop and in it.
    assert calls(program, "__syncthreads") == 2


def test_constant_bytes_are_transposed_ahead_of_time():
    spec = "matmul:m=256,n=256,k=256,dtype=int8"
    for constants, lanes in ((["b"], 16), ([], 1)):
        decisions = draw(workload(spec, constants), SPACE, describe("sm_80"), MMA).trace().decisions
        assert [d.value for d in decisions if d.site.endswith("lanes1")] == [lanes]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("arch", "instructions"),
    [("sm_80", {"ldmatrix", "mma.sync", "cp.async.cg"}), ("sm_90", {"wgmma", "cp.async.bulk"})],
)
def test_the_default_is_the_best_family_of_the_target(arch, instructions, dtype):
    definition = product("ik", "jk", (dtype, dtype), m=4096, n=4096, k=4096)
    source = lowered(definition, arch=arch).kernel_source
    assert (
        set(re.findall(r"ldmatrix|w?g?mma\b(?:\.sync)?|cp\.async\.(?:cg|bulk)", source))
        >= instructions
    )
    assert ("wgmma" in source) == (arch == "sm_90") and "wmma::" not in source


def test_turing_is_offered_neither_instruction():
    sch = draw("matmul:m=256,n=256,k=256,dtype=float16", SPACE, describe("sm_75"))
    choices = {d.site.rpartition("/")[2]: d.choices for d in sch.trace().decisions}
    assert (choices["instruction"], choices["async_copies"]) == (1, 1)


@pytest.mark.slow
@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("arch", "right", "dtypes", "shape"),
    [("sm_80", "kj", HALVES, "m16n8k16"), ("sm_90", "jk", BYTES, "m16n8k32")],
)
def test_the_largest_tiles_stay_in_registers(arch, right, dtypes, shape, tmp_path):
    definition = product("ik", right, dtypes, m=4096, n=4096, k=4096)
    program = lowered(definition, MMA | {"warp": (4, 4), "warps": (2, 4)}, arch)
    (tmp_path / "kernel.cu").write_text(program.kernel_source)
    command = ["nvcc", f"-arch={arch}", "-cubin", "-keep", "-Xptxas=-v", "kernel.cu"]
    log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    (used,) = nvcc.parse_resources(log).values()
    assert (used.spill_store_bytes, used.stack_bytes) == (0, 0)
    ptx = (tmp_path / "kernel.ptx").read_text()
    for instruction in (f"mma.sync.aligned.{shape}", "ldmatrix", "cp.async.cg", "st.global.v2"):
        assert instruction in ptx
