"""Groups as kernels of a GPU. They run in the emulator."""

from functools import partial

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import pytest
import tvm
from tvm import te

import fuse_cases as cases
from metasched import Workload, testing
from metasched_cuda import emulator, nvcc
from metasched_cuda.architecture import describe
from metasched_cuda.host import render
from metasched_cuda.lowering import lower

SPACE = "cuda-tensorcore"


def lowered(definition, pinned=None, arch="sm_90", space=SPACE):
    return lower(
        tvm.IRModule({"run": testing.draw(definition, space, describe(arch), pinned).func}), arch
    )


def launches(program):
    return program.functions[0].launches


def emulated(program, *inputs, like):
    """The last parameter of `run`."""
    result = np.empty_like(like)
    with emulator.load(render(program), program.arch) as library:
        given = [x if np.isscalar(x) else library.upload(x.view("uint8")) for x in inputs]
        library.call("run", [*given, place := library.allocate(result.nbytes)])
        library.download(place, result.view("uint8"))
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("definition", "rule"),
    [
        (partial(cases.blur, "n", "m", "int32"), "fuse-stages"),
        (cases.padded_steps, "fuse-stages"),
        (cases.volume, "fuse-stages"),
        (cases.log_sum_exp, "fuse-stages"),
        (cases.mean_shift, "fuse-stages"),
        (partial(cases.attention, 20, 70, "window", largest=cases.LOWEST), "fuse-stages"),
        (partial(cases.narrow_attention, 40, 70, 32), "fuse-stages"),
        (partial(cases.siblings, 40, 32, 96), "fuse-stages"),
        (partial(cases.residual_and_norm, 5), "fuse-rows"),
        (partial(cases.rnn, 12), "tile-recurrence"),
        (cases.state_space, "tile-recurrence"),
    ],
)
def test_it_conforms(definition, rule, without_nvcc):
    testing.assert_conforms(definition(), SPACE, applies=rule, target="cuda:sm_90", samples=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype", "width", "pinned", "instructions"),
    [
        ("sm_90", "float16", 64, {}, ["_held", "load_box"]),
        ("sm_90", "bfloat16", 24, {"b7.unit": "wgmma", "b7.parts": 2}, ["_held"]),
        ("sm_80", "float16", 80, {}, ["mma.sync", "cp.async.cg"]),
    ],
)
def test_attention_of_any_length_on_tensor_cores(arch, dtype, width, pinned, instructions):
    definition = cases.narrow_attention("n", "m", width, dtype=dtype, heads=(4, 2))
    program = lowered(Workload.of(definition).for_sizes([{"n": 4096, "m": 4096}]), pinned, arch)
    assert all(word in program.kernel_source for word in instructions)
    assert len(launches(program)) == 1 + bool(pinned)
    rng, before = np.random.default_rng(0), emulator.bank_conflicts()
    for rows, keys in ((150, 150), (1, 1), (70, 33)):
        shapes = (4, rows, width), (2, keys, width), (2, keys, width)
        q, k, v = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
        scores = q.astype("f8") @ k.astype("f8").repeat(2, 0).swapaxes(1, 2) * width**-0.5
        weights = np.exp(scores) * np.tri(rows, keys)
        expected = weights / weights.sum(-1, keepdims=True) @ v.astype("f8").repeat(2, 0)
        actual = emulated(program, rows, keys, q, k, v, like=q).astype("f8")
        np.testing.assert_allclose(actual, expected, atol=3e-3 if dtype == "float16" else 3e-2)
    assert emulator.bank_conflicts() == before


@pytest.mark.slow
@pytest.mark.nvcc
def test_attention_keeps_its_scores_in_registers(tmp_path):
    program = lowered(cases.narrow_attention(2048, 2048, heads=(32, 32)))
    (launch,), source = launches(program), render(program)
    used = nvcc.compile_library(source, program.arch, tmp_path / "attention.so")[launch.kernel]
    assert not program.functions[0].workspaces and used.stack_bytes == 0
    assert "blockIdx" in next(x for x in source.splitlines() if "for (int chunk" in x)


def test_without_its_rule_a_space_has_no_tensor_cores():
    source = lowered(cases.narrow_attention(512, 512), space="cuda").kernel_source
    assert "softmax_weight" in source and "mma" not in source


@pytest.mark.parametrize(
    "definition",
    [
        partial(cases.siblings, 128, 1024, 1024),
        partial(cases.residual_and_norm, 512),
        partial(cases.blur, 1536, 2560),
    ],
)
def test_it_is_one_launch(definition):
    assert len(launches(lowered(definition()))) == 1


def test_few_rows_share_their_sums_among_blocks():
    first, merge = launches(lowered(cases.forces(16, 1 << 20)))
    assert first.grid[0] >= 64 > merge.grid[0]


def test_a_lone_maximum_may_start_from_minus_infinity():
    x, k = te.placeholder((3, 500), name="x"), cases.over(500)
    program = lowered([x, te.compute((3,), lambda i: cases.LOWEST(x[i, k], k))])
    rows = np.random.default_rng(0).standard_normal((3, 500), "f")
    rows[1], rows[2, 77] = -np.inf, np.nan
    np.testing.assert_array_equal(emulated(program, rows, like=rows[:, 0].copy()), rows.max(1))
    assert launches(program)[0].block[0] * launches(program)[0].grid[0] > 32
