"""Operators with sizes that are known only at run time."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi
from tvm import te, tirx

import metasched
import simulated
from metasched import UsageError, Workload, testing
from metasched.backends import Program, sub_ranges
from metasched.rules import OpenExtent, Rule, Space
from metasched_runtime.sizes import Size, value_of

DENSE = "dense:m=1..200,n=48,k=24,act=relu"
SIZES = [0, 1, 2, 5, 6, 7, 16, 17, 127, 129, 1009]
RNG = np.random.default_rng(0)


def whole(*shape):
    return RNG.integers(-4, 5, shape).astype("f")


W, BIAS = whole(24, 48), whole(48)


def built(folder, workload, **options):
    result = metasched.build(workload, output=folder / "out", db=folder / "db", **options)
    assert set(result.sources) == {"defaults"}, result.warnings
    return result.artifact


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    out = built(tmp_path_factory.mktemp("dense"), DENSE, constants=["w", "bias"])
    return metasched.load(out, {"w": W, "bias": BIAS})


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    """All three of its sizes are open."""
    return built(tmp_path_factory.mktemp("product"), "matmul:m=20..40,n=20..40,k=20..40")


def test_any_number_of_rows_is_right_inside_the_range_or_not(dense):
    assert str(dense.inputs[0]) == "x: float32[m, 24]"
    for x in (whole(m, 24) for m in SIZES):
        np.testing.assert_array_equal(dense(x), np.maximum(x @ W + BIAS, 0))


def test_the_sizes_of_a_sum_and_of_its_columns_may_be_open(product):
    kernel = metasched.load(product)
    for m, n, k in RNG.choice(SIZES[:-1], (60, 3)):
        a, b = whole(m, k), whole(k, n)
        np.testing.assert_array_equal(kernel(a, b, out=np.full((m, n), np.nan, "f")), a @ b)


def test_shapes_that_do_not_fit_are_refused_by_the_dimensions_name(product, dense):
    kernel = metasched.load(product)
    with pytest.raises(UsageError, match=r"disagree on k: it is 5 in 'b'.*'a' makes k 4"):
        kernel(whole(3, 4), whole(5, 6))
    with pytest.raises(
        UsageError, match=r"'c' has the shape \(3, 7\), and this call is for \(3, 6\)"
    ):
        kernel(whole(3, 4), whole(4, 6), out=whole(3, 7))
    with pytest.raises(UsageError, match=r"m=40000, n=40000: a tensor would have over 2\^30"):
        kernel(whole(40000, 1), whole(1, 40000))
    with pytest.raises(UsageError, match=r"\(3, 25\), and this kernel is for \(m, 24\)"):
        dense(whole(3, 25))


def test_an_open_input_can_be_given_to_load(product):
    a, b = whole(3, 4), whole(4, 9)
    np.testing.assert_array_equal(metasched.load(product, {"b": b})(a), a @ b)


def test_c_takes_the_sizes_and_tells_the_outputs_shapes(product, tmp_path):
    example = Path(__file__).parents[1] / "examples" / "call_open.c"
    flags = ["-Wall", "-Wextra", "-Werror", "-I", product, "-ldl"]
    subprocess.run(["cc", example, "-o", tmp_path / "call", *flags], check=True)

    def call(*shapes):
        command = ["./call", product, *shapes]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    a, b = whole(7, 19), whole(19, 33)
    a.tofile(tmp_path / "a")
    b.tofile(tmp_path / "b")
    assert call("7x19", "19x33").stdout == "c: 7 33\n"
    np.testing.assert_array_equal(np.fromfile(tmp_path / "c", "f").reshape(7, 33), a @ b)
    assert "k=19 n=33: dimension 0 of 'b' must be 19, and is 18" in call("7x19", "18x33").stderr
    assert "over 2^30 elements" in call("40000x1", "1x40000").stderr


def test_a_size_is_found_from_an_input_that_is_larger(tmp_path):
    n = te.var("n")
    x, k = te.placeholder((n + 2,), name="x"), te.reduce_axis((0, 3))
    y = te.compute((n,), lambda i: te.sum(x[i + k], k), name="y")
    kernel = metasched.load(built(tmp_path, [x, y], dims={"n": (200, 4096)}))
    for values in (whole(n + 2) for n in SIZES):
        np.testing.assert_array_equal(kernel(values), values[:-2] + values[1:-1] + values[2:])
    with pytest.raises(UsageError, match="cannot take n=-1: an input is too small"):
        kernel(whole(1))


def test_rows_of_any_length_are_normalised(tmp_path):
    kernel = metasched.load(built(tmp_path, "softmax:m=20..64,n=8..512"))
    for x in (whole(m, n) for m, n in zip(SIZES, SIZES[3:] + SIZES[:3], strict=True)):
        expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        np.testing.assert_allclose(kernel(x), expected, rtol=1e-5)


def test_each_sub_range_is_tuned_stored_and_resumed(cli, monkeypatch):
    simulated.Device(monkeypatch)
    arguments = "matmul:m=1..64,n=16,k=8", "--const", "b", "--json"
    assert cli("tune", *arguments, "--trials", 9).json["trials"] == 9
    assert cli("tune", *arguments, "--trials", 10).json["reused"] == 9
    assert len(cli("records", "--json").json) == 3
    assert cli("build", *arguments, "-o", "out").json["sources"] == ["records"] * 3
    assert cli("show", "out").out.count("def schedule") == 3
    assert cli("report", "-o", "report.html").status == 0
    a, b = whole(9, 8), whole(8, 16)
    np.testing.assert_array_equal(metasched.load("out", {"b": b})(a), a @ b)


def test_a_candidate_that_is_wrong_at_one_size_alone_is_caught():
    def wrong_for_one_row(sch):
        m = sch.func.params[0]

        def spoilt(store):
            return tirx.BufferStore(
                store.buffer, store.value + m.equal(1).astype("float32"), store.indices
            )

        sch.rewrite(
            sch.func.with_body(tvm_ffi.structural_map(sch.func.body, (tirx.BufferStore, spoilt)))
        )

    result = metasched.tune("einsum:ij->ji:i=200..400,j=4", space=wrong_for_one_row, trials=1)
    assert result.failures == {"wrong": 1} and "with i=1, " in result.error


def test_a_rule_that_knows_only_numbers_is_skipped_with_a_reason():
    seen = []

    class Open(Rule):
        name = "open"

        def finish(self, sch, block):
            seen.append([axis.extent for axis in sch.info(block).axes])

    class Fixed(Open):
        takes_open_sizes = False

    drawn = testing.draw("matmul:m=200..400,n=4,k=8", Space("s", "cpu", (Fixed(),)))
    assert "only fixed sizes" in drawn.journal().reasons[0] and not seen
    testing.draw("matmul:m=200..400,n=4,k=8", Space("s", "cpu", (Open(),)))
    ((m, n, k),) = seen
    assert isinstance(m, OpenExtent) and 200 <= m <= 400 and (n, k) == (4, 8)


def test_sub_ranges_cover_the_range_and_one_row_has_its_own():
    rows = Size.named("batch") * Size.named("length")
    parts = sub_ranges(rows, {"batch": (1, 32), "length": (1, 512)})
    assert [part.serves for part in parts] == [1 - rows, 16 - rows, 128 - rows, None]
    assert (parts[0].at(0.5), parts[-1].path[-1]) == (
        {"batch": 1, "length": 1},
        {"batch": 32, "length": 512},
    )
    assert all(value_of(part.serves, part.at(1)) >= 0 for part in parts[:-1])
    assert len(sub_ranges(rows, {"batch": (4, 4), "length": (64, 512)})) == 1


def looked_up(n):
    table, at = te.placeholder((n,), name="table"), te.placeholder((4,), "int32", name="at")
    return [table, at, te.compute((4,), lambda i: table[at[i]])]


def repeated(n):
    x = te.placeholder((1,), name="x")
    return [x, te.compute((n,), lambda i: x[0])]


@pytest.mark.parametrize(
    ("define", "message"),
    [(looked_up, "indices into an open dimension"), (repeated, "cannot tell the size 'n'")],
)
def test_sizes_that_no_call_could_check_are_refused(define, message):
    with pytest.raises(UsageError, match=message):
        Program.of(Workload.of(define(te.var("n"))))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["matmul:m=9..1,n=4,k=4"], "the least size first"),
        (["conv2d:h=8,w=8,ci=4,co=4,k=1..3"], "k cannot be open"),
        (["matmul:m=4,n=1..8,k=4", "--const", "b"], "b: float32[4, n] has an open size"),
        (["matmul:m=1..8,n=4,k=4", "--dim", "mm=1..4"], "Did you mean 'm'"),
        (["matmul:m=8,n=4,k=4", "--dim", "m=1..4"], "has no open dimension"),
        (["matmul:m=1..8,n=4,k=4", "--dim", "m=4..1"], "a least and a greatest size"),
        (["matmul:m=1..8,n=4,k=4", "--dim", "m=1-4"], "like sequence_length=8..512"),
    ],
)
def test_bad_ranges_are_refused(cli, args, message):
    outcome = cli("tune", *args)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "constants"),
    [
        ("dense:m=130..300,n=80,k=40,act=gelu", ["w", "bias"]),
        ("batch_matmul:b=1..4,m=20..60,n=20..60,k=20..60", []),
        ("attention:h=2,s=130..200,d=16", []),
        ("layer_norm:m=20..60,n=20..200", []),
        ("conv2d:n=1..2,h=12..30,w=12..30,ci=8,co=32,k=3,stride=2,pad=1", ["w"]),
        ("einsum:bik,bjk->bij:b=1..4,i=20..60,j=20..60,k=16,dtype=bfloat16", []),
        ("norm:b=1..4,m=12..30,n=12..30", []),
    ],
)
def test_what_the_space_draws_is_right(spec, constants):
    result = metasched.sample(spec, constants=constants, n=8, check=True)
    assert set(result.failures) <= {"rejected"} and result.correct == result.valid >= 5
