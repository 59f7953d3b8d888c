"""No wrong kernel is recorded as good or exported."""

import contextlib

import numpy as np
import pytest
from tvm import te
from tvm.script import tirx as T

import metasched
from faulty_rules import Sabotage, space_of
from metasched import testing
from metasched.language.trial import UNTUNED
from metasched.measure import interchange, reference
from metasched.measure.builder import Builder, bind
from metasched.measure.compare import Expectation, Tolerance
from metasched.rules import Choice, Schedule
from metasched.store.store import Store
from metasched_cpu.backend import CpuBackend

SMALL = "matmul:m=8,n=16,k=8"


@pytest.mark.parametrize(
    ("how", "shape"),
    [
        ("idle-lanes", (8, 8, 13)),
        ("buffer-in-vector", (8, 16, 8)),
        ("across-rows", (13, 4, 17)),
        ("fused-kinds", (4, 5, 3)),
    ],
)
def test_schedules_that_tvm_miscompiles_are_caught(cli, install_plugin, tmp_path, how, shape):
    install_plugin("faulty", "from faulty_rules import metasched_rules")
    (tmp_path / "bad.yaml").write_text(
        f"version: 1\nrules:\n  - use: miscompile\n    with: {{how: {how}}}\n"
    )
    m, n, k = shape
    workload = f"matmul:m={m},n={n},k={k}"
    outcome = cli("tune", workload, "--space", "bad.yaml", "-o", "out", "--json")

    assert outcome.status == 1
    assert outcome.json["failures"] in ({"wrong": 1}, {"crash": 1})
    with contextlib.closing(Store()) as store:
        records = store.best(testing.workload(workload), testing.target(), limit=9)
    assert [record.candidate.fingerprint for record in records] == [UNTUNED.fingerprint]
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, s).astype("f") for s in ((m, k), (k, n)))
    np.testing.assert_array_equal(metasched.load("out")(a, b), a @ b)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kernel-is-wrong", "wrong"), ("kernel-writes-input", "wrong"), ("kernel-overruns", "crash")],
)
def test_stray_writes_are_caught(fault, cause):
    result = metasched.sample(SMALL, 1, check=True, space=space_of(Sabotage(faults=(fault,))))
    assert (result.valid, result.correct, result.failures) == (1, 0, {cause: 1})


def test_build_passes_over_a_wrong_default(tmp_path):
    space = space_of(Sabotage(faults=("kernel-is-wrong",)))
    result = metasched.build(SMALL, output=tmp_path / "out", space=space)
    assert result.sources == ["untuned"]
    assert "1 of 128 elements" in result.warnings[0]


def test_a_sites_fallbacks_come_between_its_default_and_the_untuned_program(tmp_path):
    def schedule(sch):
        ways = Choice(["best", "older", "oldest"], fallbacks=["older", "oldest"])
        if sch.sample("way", ways) == "oldest":
            sch.parallel(sch.loops(sch.blocks()[0])[0])
        else:
            Sabotage(faults=("kernel-is-wrong",)).rewrite(sch)

    result = metasched.build(SMALL, output=tmp_path / "out", space=schedule)
    assert result.sources == ["defaults"] and len(result.warnings) == 2


def test_the_tolerance_follows_the_narrowest_type_on_a_values_path():
    def relative(narrows_input, narrows_sum):
        def rounded(value, is_rounded):
            return value.astype("float16").astype("float32") if is_rounded else value

        x, k = te.placeholder((8, 16), name="x"), te.reduce_axis((0, 16))
        total = te.compute((8,), lambda i: te.sum(rounded(x[i, k], narrows_input), k))
        y = te.compute((8,), lambda i: rounded(total[i], narrows_sum))
        return Tolerance.of(testing.workload([x, y])).relative

    assert relative(False, True) > np.finfo("float16").eps
    assert relative(True, False) == relative(False, False) < 1e-5


def expectation(workload, expected):
    return Expectation("y", expected, Tolerance.of(testing.workload(workload)))


def test_tolerance_grows_with_the_sum_and_the_coarseness_of_the_type():
    def relative(spec):
        return Tolerance.of(testing.workload(spec)).relative

    assert relative("matmul:m=4,n=4,k=16") < relative("matmul:m=4,n=4,k=4096") < 1e-4
    assert relative("matmul:m=4,n=4,k=4096,dtype=float64") < 1e-12
    assert relative("matmul:m=4,n=4,k=4096,dtype=int8") == 0


def test_another_order_of_summing_passes_and_half_precision_does_not():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 64, 1024), np.float32)
    in_order = np.cumsum(a[:, None] * b[None], axis=-1)[..., -1]
    expected = expectation("matmul:m=64,n=64,k=1024", in_order)
    expected.check(a @ b.T)
    with pytest.raises(metasched.WrongResult):
        expected.check(a.astype("f2").astype("f") @ b.T)


def test_one_missing_term_in_a_million_is_caught():
    sums = np.array([[250_000, -90_000]], np.float32)
    with pytest.raises(metasched.WrongResult, match="1 of 2"):
        expectation("matmul:m=1,n=2,k=1000000", sums).check(sums + np.float32([0, 1]))


@pytest.mark.parametrize(
    "actual", [[np.nan, np.nan, 1.5], [1, np.inf, 1.5], [np.nan, -np.inf, 1.5]]
)
def test_nan_and_infinity_must_be_where_they_are_expected(actual):
    expected = expectation(SMALL, np.float32([np.nan, np.inf, 1.5]))
    expected.check(np.float32([np.nan, np.inf, 1.5]))
    with pytest.raises(metasched.WrongResult):
        expected.check(np.float32(actual))


@pytest.fixture
def builder():
    return Builder(CpuBackend(), testing.target())


def test_inputs_are_drawn_again_until_the_outputs_tell_something(builder, tmp_path):
    x = te.placeholder((64,), name="x")
    workload = testing.workload([x, te.compute((64,), lambda i: te.log(x[i]))])
    for number in (0, 1):
        (case,) = reference.make_cases(workload, builder, number, tmp_path / str(number))
        _, logarithms = case.load(workload.arguments)
        assert np.isfinite(logarithms).all()
        assert np.unique(logarithms).size > 1


def test_a_program_that_gives_only_nan_is_refused():
    x = te.placeholder((8,), name="x")
    y = te.compute((8,), lambda i: te.sqrt(-1 - x[i] * x[i]))
    with pytest.raises(metasched.UsageError, match="only NaN"):
        metasched.sample([x, y], 1, check=True)


def test_a_program_that_leaves_elements_unwritten_is_refused():
    @T.prim_func(s_tir=True)
    def upper(x: T.Buffer((4, 4), "float32"), y: T.Buffer((4, 4), "float32")):
        for i, j in T.grid(4, 4):
            if j >= i:
                y[i, j] = x[i, j]

    with pytest.raises(metasched.UsageError, match="'y' is not written everywhere"):
        metasched.sample(upper, 1, check=True)


def test_a_program_that_reads_out_of_bounds_is_blamed_itself():
    x = te.placeholder((64,), name="x")
    with pytest.raises(metasched.UsageError, match="outside a tensor"):
        metasched.sample([x, te.compute((64,), lambda i: x[i + 1] - x[i])], 1, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("last", [te.tanh, te.sin, lambda v: te.round(v * 40).astype("int32")])
def test_a_last_stage_that_amplifies_rounding_does_not_fail_a_right_kernel(last):
    x, w, r = te.placeholder((2048,)), te.placeholder((2048, 2048)), te.reduce_axis((0, 2048))
    sums = te.compute((2048,), lambda i: te.sum(x[r] * w[i, r], r))
    result = metasched.sample([x, w, te.compute((2048,), lambda i: last(sums[i]))], 2, check=True)
    assert (result.correct, result.failures) == (2, {})


def test_integer_division_gets_divisors_that_are_not_zero():
    x, y = (te.placeholder((64,), "int32", name) for name in "xy")
    assert metasched.sample(
        [x, y, te.compute((64,), lambda i: x[i] // y[i])], 1, check=True
    ).correct


@pytest.mark.parametrize("spec", ["matmul:m=33,n=47,k=129", "conv2d:h=9,w=9,ci=5,co=19,k=3,pad=1"])
def test_the_faster_reference_agrees_to_the_bit(spec, builder, tmp_path, monkeypatch):
    monkeypatch.setattr(interchange, "HEAVY_ITERATIONS", 0)
    workload = testing.workload(spec)
    sch = Schedule(workload, builder.target)
    faster = interchange.reference_program(sch)
    assert "reorder" in [step.op for step in sch.trace().steps]
    results = []
    for name, func in (("plain", workload.func), ("faster", faster)):
        rng = np.random.default_rng(0)
        values = [rng.standard_normal(a.shape, np.float32) for a in workload.arguments]
        built = builder.compile(workload, func, tmp_path / name)
        run, arguments = bind(builder.open(built), built.signature, values)
        run(*arguments)
        results.append(values[-1])
    np.testing.assert_array_equal(*results)
