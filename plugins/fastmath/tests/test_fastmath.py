import math

import numpy as np
import pytest
import tvm_ffi
from tvm import ir, te, tirx

import metasched
from metasched import testing
from metasched.rules import find, substitute
from metasched_fastmath import functions

BOUND = 5e-7
SIZE = 1 << 20
EXACT = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
SPECIAL = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-45,
    1.0,
    -1.0,
    88.7,
    88.8,
    -87.3,
    -103.9,
    -104.1,
    3e38,
    -3e38,
]


def elementwise(function, size=SIZE, dtype="float32"):
    x = te.placeholder((size,), dtype, "x")
    return [x, te.compute((size,), lambda i: function(x[i]))]


def calls(sch):
    return {call.op.name.rpartition(".")[2] for call in find(sch.func.body, ir.Call)}


def load(definition, folder, target="host"):
    result = metasched.build(definition, output=folder / "out", target=target)
    assert result.sources == ["defaults"], result.warnings
    return metasched.load(folder / "out")


def assert_within_bound(actual, exact):
    rounded, smallest = exact.astype("f"), np.finfo("f").smallest_normal
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    error = np.abs(actual[finite] - exact[finite])
    is_normal = np.abs(exact[finite]) >= smallest
    assert (error[is_normal] / np.abs(exact[finite][is_normal])).max() <= BOUND
    assert error[~is_normal].max(initial=0) <= smallest


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", ["host", "cpu:x86-64"])  # With and without fused multiply-add.
@pytest.mark.parametrize("name", EXACT)
def test_the_error_bound_and_the_special_values(name, target, tmp_path):
    if target != "host" and testing.target().machine != "x86_64":
        pytest.skip("needs an x86-64 machine")
    definition = elementwise(getattr(tirx, name))
    assert name not in calls(testing.draw(definition))
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 1 << 32, SIZE // 4, np.uint32).view("f")
    x = np.concatenate(
        [any_bits, *(rng.uniform(-r, r, SIZE // 4) for r in (1, 10, 110))], dtype="f"
    )
    x[: len(SPECIAL)] = SPECIAL
    y = load(definition, tmp_path, target)(x)
    assert_within_bound(y, EXACT[name](x.astype("f8")))
    if name in ("tanh", "erf", "sigmoid"):
        assert np.nanmax(np.abs(y)) == 1
    assert np.signbit(y[1]) == np.signbit(EXACT[name](-0.0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_division_by_a_shared_divisor_over_the_whole_range(tmp_path):
    values = np.float32([*SPECIAL, 1e-40, -7e-39, 1e-30, 0.3, -7.0, 1e31, 2e38])
    x, d = (te.placeholder(values.shape, name=name) for name in "xd")
    quotients = te.compute((values.size, values.size), lambda i, j: x[j] / d[i])
    exact = values.astype("f8") / values[:, None]
    assert_within_bound(load([x, d, quotients], tmp_path)(values, values), exact)


def test_a_result_that_is_rounded_later_stays_exact(tmp_path):
    x = te.placeholder((64,), name="x")
    shares = te.compute((64,), lambda i: x[i] / 41.0)
    buckets = te.compute((64,), lambda i: shares[i].astype("int32"))
    _, whole = load([x, shares, buckets], tmp_path)(np.arange(64, dtype="f") * 41)
    np.testing.assert_array_equal(whole, np.arange(64))
    assert "sigmoid" in calls(testing.draw(elementwise(lambda v: te.round(te.sigmoid(v) * 255))))


def test_other_types_and_functions_are_left_alone():
    assert "exp" in calls(testing.draw(elementwise(te.exp, dtype="float64")))
    assert testing.draw(elementwise(te.sin)).trace().error == 0
    assert testing.draw(elementwise(te.exp)).trace().error == BOUND


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["dense:m=5,n=37,k=8,act=gelu", "softmax:m=3,n=45"])
def test_it_conforms(spec):
    testing.assert_conforms(spec, samples=3)


def test_one_plus_erf_as_a_gpu_computes_it(tmp_path):
    """The same arithmetic, here on the processor."""
    gpu = testing.target("cuda:sm_90")
    assert "erf" not in calls(testing.draw(elementwise(lambda v: 1 + te.erf(v)), "cuda", gpu))
    assert "erf" in calls(testing.draw(elementwise(te.erf), "cuda", gpu))
    x = np.float32([*SPECIAL, *np.linspace(-12, 12, 1 << 16)])

    def spelt_out(v):  # A workload cannot hold a Let.
        inlined = (tirx.Let, lambda let: substitute(let.body, {let.var: let.value}))
        return tvm_ffi.structural_map(functions.one_plus_erf(v.asobject()), inlined)

    y = load(elementwise(spelt_out, x.size), tmp_path)(x)
    np.testing.assert_allclose(y, 1 + EXACT["erf"](x.astype("f8")), rtol=0, atol=BOUND)
