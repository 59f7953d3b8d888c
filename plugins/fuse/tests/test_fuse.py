import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from tvm import s_tir, te, tirx

import fuse_cases as cases
import metasched
from metasched import testing
from metasched.backends import stage
from metasched.rules import constant, find

RULE = "fuse-stages"


def decisions(sch):
    return {d.site.removeprefix(f"{RULE}/"): d.value for d in sch.trace().decisions}


def largest_temporary(sch):
    buffers = (x for block in find(sch.func.body, s_tir.SBlock) for x in block.alloc_buffers)
    return max((np.prod([constant(n) or 1 for n in x.shape]) for x in buffers), default=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("definition", "constants"),
    [
        (cases.blur, ()),
        (partial(cases.blur, "n", "m", "int32"), ()),
        (cases.padded_steps, ()),
        (cases.clamped_edges, ()),
        (cases.volume, ["w"]),
        (cases.signal, ()),
        (cases.pyramid, ()),
        (cases.convolutions, ["a", "b"]),
        (cases.nearest, ["y"]),
        (partial(cases.forces, "n", "m"), ()),
        (cases.log_sum_exp, ()),
        (cases.mean_shift, ()),
        (partial(cases.gated_mlp, "n"), ["gate", "up", "down"]),
        (partial(cases.attention, mask="causal", shared=2), ()),
        (partial(cases.attention, mask="window", largest=cases.LOWEST), ()),
        (partial(cases.attention, mask="boolean"), ["q"]),
        (cases.centred_attention, ()),
    ],
)
def test_it_conforms(definition, constants):
    testing.assert_conforms(testing.workload(definition(), constants), applies=RULE, samples=3)


@pytest.mark.parametrize(
    "definition", ["paper:GMM", "paper:CBR", "paper:SFM", "paper:TBG", testing.opaque_workload()]
)
def test_one_anchor_needs_no_group(definition):
    testing.assert_declines(RULE, definition, samples=1)


def test_each_producer_is_inlined_tiled_or_whole():
    def drawn(placement):
        return testing.draw(cases.blur(2000, 1024), pinned={"b0.place": placement})

    inlined, tiled, whole = map(largest_temporary, map(drawn, ("inline", "tile", "whole")))
    assert inlined == 0 and 0 < tiled * 4 < 1 << 20 and whole == 2002 * 1024


def test_attention_holds_no_row_of_scores():
    assert largest_temporary(testing.draw(cases.attention(4096, 4096))) <= 4 * 4096 * 32


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_online_softmax_takes_any_float(dtype):
    sites = decisions(testing.draw(cases.attention(256, 256, dtype=dtype)))
    assert sites["b6.use"] and any(site.startswith("b6.step.") for site in sites)


def test_weights_are_packed_ahead_of_time():
    workload = testing.workload(cases.gated_mlp(256), ["gate", "up", "down"])
    sch = testing.draw(workload, pinned={"b3.use": True})
    assert stage(workload, sch.func).signature.packed


def test_other_rules_are_searched_inside_the_tile():
    sites = decisions(testing.draw(cases.attention(256, 256)))
    assert sum(site.endswith("multi-level-tiling/registers") for site in sites) == 2


@pytest.mark.parametrize(("mask", "skips"), [("causal", True), ("window", True), (None, False)])
def test_chunks_are_skipped_only_under_a_mask_of_indices(mask, skips):
    sch = testing.draw(cases.attention(512, 512, mask))
    groups = [x for x in find(sch.func.body, s_tir.SBlockRealize) if find(x.block.body, tirx.For)]
    assert any(constant(group.predicate) != 1 for group in groups) == skips


def test_several_sums_compute_their_producer_once():
    sch = testing.draw(cases.mean_shift(2000, 2000))
    assert sum(x.var.name == "rounded" for x in find(sch.func.body, tirx.Let)) == 1  # One exp.
    assert largest_temporary(sch) < 100 * 2000


def test_a_statistic_of_the_whole_image_stays_outside():
    x, i, j = te.placeholder((300, 300), name="x"), cases.over(300), cases.over(300)
    total = te.compute((1,), lambda _: te.sum(x[i, j], [i, j]), "total")
    scaled = te.compute(x.shape, lambda i, j: te.tanh(x[i, j] / total[0]), "scaled")
    y = te.compute((299, 300), lambda i, j: scaled[i, j] + scaled[i + 1, j], "y")
    sites = decisions(testing.draw([x, y]))
    assert sites["b2.use"] and "b1.place" in sites and "b0.place" not in sites


@pytest.fixture(scope="module")
def open_attention(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attention")
    definition = cases.attention("n", "m", "additive", largest=cases.LOWEST)
    dims = {"n": (100, 200), "m": (100, 200)}
    result = metasched.build(definition, dims=dims, output=folder / "out", db=folder / "db")
    assert result.sources == ["defaults"]
    return folder / "out"


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "keys"), [(0, 5), (3, 0), (1, 1), (7, 1000), (333, 65)])
def test_the_online_softmax_is_the_plain_one(open_attention, rows, keys):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((4, n, 24), np.float32) for n in (rows, keys, keys))
    mask = np.linspace(0, 300, keys, dtype="f") * np.ones((rows, 1), "f")  # The maximum grows.
    mask[1:2] = -np.inf
    mask[2:3, :-1] = -np.inf  # Whole chunks come before the first term that counts.
    mask[3:4, :1], mask[4:5, -1:], mask[5:6] = np.nan, np.inf, -1e30
    with np.errstate(invalid="ignore"):
        scores = q @ k.swapaxes(1, 2) * np.float32(0.2) + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(metasched.load(open_attention)(q, k, v, mask), expected, atol=2e-4)


@pytest.mark.slow
def test_memory_is_linear_in_the_length(tmp_path):
    definition = cases.attention("n", "n", "causal")
    metasched.build(definition, dims={"n": (100, 200)}, output=tmp_path / "out")
    script = f"""
import numpy, metasched_runtime
x = numpy.ones((4, 12000, 24), "f")
assert abs(metasched_runtime.load({str(tmp_path / "out")!r})(x, x, x) - 1).max() < 1e-3
print(next(x.split()[1] for x in open("/proc/self/status") if x.startswith("VmHWM")))"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert int(done.stdout) < 250_000  # Kilobytes. One head's scores would be 560,000.


@pytest.mark.slow
@pytest.mark.parametrize("keys", [1, 100, 3000])
def test_an_average_of_huge_values_is_finite(open_attention, keys):
    q, k, v = (np.full((4, n, 24), x, "f") for n, x in ((5, 0), (keys, 0), (keys, 1e38)))
    average = metasched.load(open_attention)(q, k, v, np.zeros((5, keys), "f"))
    np.testing.assert_allclose(average, 1e38, rtol=1e-5)
