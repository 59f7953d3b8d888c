"""wgmma and TMA. Programs run in the emulator."""

import re
import subprocess
from dataclasses import replace

import pytest
from tvm import te

import metasched
from metasched.searching import Recipe
from metasched.testing import assert_conforms, draw, load_space, workload
from metasched_cuda import backend, nvcc
from metasched_cuda.architecture import describe
from metasched_cuda.host import render
from metasched_cuda.library import DeviceFault
from tensorcore_cases import BYTES, HALVES, SPACE, STEPS, assert_multiplies, calls, lowered, product

ON_HOPPER = {"space": SPACE, "target": "cuda:sm_90"}


def on_hopper(definition, pinned=None):
    return lowered(definition, pinned, "sm_90")


def copies(program):
    """Which of the ways to move a tile it uses."""
    return {name for name in ("load_box", "copy_async", "store_box") if calls(program, name)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "right", "dtypes", "pinned"),
    [
        ("ik", "kj", HALVES, {"/tile": (128, 192), "warpgroups": 2, "pipeline_depth": 3}),
        ("ki", "jk", HALVES, {"/tile": (128, 32), "warpgroups": 1, STEPS: 8}),
        ("ki", "kj", ("bfloat16",) * 2, {"/tile": (64, 16), STEPS: 2}),
        ("ik", "jk", BYTES, {"/tile": (64, 64), "staged_store": False}),
        ("ik", "jk", ("uint8", "int8"), {}),
    ],
    ids=str,
)
def test_tma_feeds_every_type_in_every_layout(left, right, dtypes, pinned):
    program = on_hopper(product(left, right, dtypes, m=136, n=200, k=304), pinned)
    assert program.arch == "sm_90a" and "copy_async" not in copies(program)
    assert_multiplies(program, left, right)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "dtypes", "expected"),
    [
        ({"k": 100}, HALVES, {"copy_async", "load_box", "store_box"}),
        ({"k": 100, "n": 50}, HALVES, {"copy_async"}),
        ({"n": 49}, HALVES, {"load_box"}),
        ({}, BYTES, {"load_box", "store_box"}),  # The threads transpose the right one.
    ],
)
def test_threads_copy_what_is_no_aligned_window(sizes, dtypes, expected):
    program = on_hopper(product("ik", "kj", dtypes, **sizes))
    assert copies(program) == expected
    assert_multiplies(program)


def sliced(columns):
    """Past the ends of its sum and of its result, the tensors go on."""
    x, w = (te.placeholder((64, 128), "float16", name) for name in "xw")
    k = te.reduce_axis((0, columns), "k")
    wide = lambda value: value.astype("float32")  # noqa: E731
    return [x, w, te.compute((64, 64), lambda i, j: te.sum(wide(x[i, k]) * wide(w[j, k]), k), "y")]


def test_a_sum_over_part_of_a_row_is_a_window_only_in_whole_stages():
    assert "load_box" in copies(on_hopper(sliced(64), {STEPS: 4}))
    assert "load_box" not in copies(on_hopper(sliced(72), {STEPS: 4}))


def heads():
    """A projection whose result is split into heads, as attention takes it."""
    x, w, y = product("ik", "kj", HALVES, m=72, n=128, k=64)
    bias = te.placeholder((128,), name="bias")
    split = te.compute((2, 72, 64), lambda h, i, d: y[i, h * 64 + d] + bias[h * 64 + d], "split")
    return [x, w, bias, split]


@pytest.mark.slow
@pytest.mark.nvcc
@pytest.mark.parametrize(
    "definition",
    [
        "conv2d:n=2,h=7,w=8,ci=64,co=24,k=3,pad=1,dtype=float16",
        "conv2d:h=15,w=15,ci=32,co=16,k=3,stride=2,pad=1,dtype=float16",
        "dense:m=1..150,n=40,k=72,act=gelu,dtype=float16",
        heads(),
    ],
    ids=["padded", "strided", "open", "heads"],
)
def test_windows_of_all_kinds_come_and_go_by_tma(definition, tmp_path):
    result = metasched.build(definition, output=tmp_path, **ON_HOPPER)
    assert set(result.sources) == {"defaults"} and not result.warnings
    assert copies(on_hopper(definition)) == {"load_box", "store_box"}


@pytest.mark.slow
def test_samples_with_a_split_sum_are_right(without_nvcc):
    spec = "dense:m=20,n=40,k=2048,act=relu,dtype=float16"
    assert_conforms(spec, SPACE, applies="split-reduction", target="cuda:sm_90", samples=3)


def test_a_constant_that_is_no_window_is_packed_into_one():
    constant = workload("matmul:m=64,n=64,k=128,dtype=int8", ["b"])
    sch = draw(constant, SPACE, describe("sm_90"))
    assert not any(d.site.endswith(("lanes0", "lanes1")) for d in sch.trace().decisions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "buffer-in-use"),
        ("wait_group.sync.aligned 0", "wait_group.sync.aligned 1", "unawaited-sum"),
        ("fence_proxy_async_shared_cta();", "", "missing-fence"),
        ('"r"(bytes)', '"r"(bytes + 16)', "deadlock"),
    ],
)
def test_each_wait_and_fence_is_needed(old, new, kind):
    program = on_hopper(product("ik", "kj", HALVES, k=512), {STEPS: 4, "pipeline_depth": 3})
    assert old in program.kernel_source
    with pytest.raises(DeviceFault) as caught:
        assert_multiplies(replace(program, kernel_source=program.kernel_source.replace(old, new)))
    assert caught.value.kind == kind


def test_the_older_families_are_its_fallbacks():
    subject, space = workload("matmul:m=64,n=64,k=64,dtype=float16"), load_space(SPACE)
    runs = [space.run(subject, describe("sm_90"), Recipe(fallback=n)) for n in range(4)]
    assert [sch.trace().decisions[0].value for sch in runs] == ["wgmma", "mma", "wmma", "wmma"]


@pytest.mark.slow
def test_a_sum_that_is_rounded_and_widened_again_may_differ_by_that_rounding(without_nvcc):
    """Its parts are added in another order than the reference's, as on tensor cores."""
    x, w, sums = product("ik", "kj", HALVES, m=64, n=64, k=2048)
    y = te.compute(sums.shape, lambda i, j: sums[i, j].astype("float16").astype("float32"), "y")
    result = metasched.sample([x, w, y], 2, check=True, **ON_HOPPER)
    assert result.failures == {}


@pytest.mark.slow
@pytest.mark.nvcc
def test_the_main_loop_of_a_large_product(tmp_path):
    program = on_hopper("dense:m=4096,n=4096,k=4096,dtype=float16")
    (tmp_path / "kernel.cu").write_text(render(program))
    flags = [nvcc.architecture_flag(program.arch), "-cubin", "-keep", "-Xptxas=-v"]
    log = subprocess.check_output(
        ["nvcc", *flags, "kernel.cu"], cwd=tmp_path, stderr=subprocess.STDOUT, text=True
    )
    backend.require_fit(program, nvcc.parse_resources(log), describe("sm_90"))
    assert "serializ" not in log
    ptx = (tmp_path / "kernel.ptx").read_text()
    loop = ptx[ptx.index("wgmma.fence") : ptx.index("wgmma.wait_group.sync.aligned 1")]
    assert re.findall(r"wgmma\.mma_async\S*?(m\w+k16)", loop) == ["m64n256k16"] * 4
    assert ".global.nc" not in ptx  # Such a load may be made before `griddepcontrol.wait`.
