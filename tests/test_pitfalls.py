"""Cases that are easy for a tuner to get wrong, each from the command to the loaded kernel."""

import numpy as np
import pytest
from tvm import te

import metasched
from faulty_rules import space_of
from metasched import testing
from metasched.rules import Choice, Reject, Rule
from metasched.searching import Deadline, Recipe, Store, Trial, open_session

SMALL = "matmul:m=8,n=16,k=4"
A = np.arange(32, dtype="f").reshape(8, 4)
B = np.arange(64, dtype="f").reshape(4, 16)


class Naysayer(Rule):
    name = "naysayer"

    def validate(self, sch):
        sch.sample("mood", Choice(range(1000)))
        raise Reject("never")


def test_a_validator_that_refuses_everything_ends_a_run_with_no_budget(tmp_path):
    result = metasched.tune(SMALL, space=space_of(Naysayer()), output=tmp_path / "out")
    assert result.trials == 0 and 0 < result.rejected < 500
    assert "naysayer: never" in result.error
    np.testing.assert_array_equal(metasched.load(tmp_path / "out")(A, B), A @ B)


@pytest.mark.slow
def test_a_space_of_three_programs_ends_after_three_trials_and_resumes_with_none():
    def schedule(sch):
        sch.split(sch.loops(sch.blocks()[0])[1], [None, sch.sample("size", Choice([2, 4, 8]))])

    runs = [metasched.tune(SMALL, space=schedule, trials=10_000, time=600) for _ in range(2)]
    assert [(run.trials, run.reused, run.error) for run in runs] == [(3, 0, None), (0, 3, None)]


def test_a_trace_that_flattens_a_blocks_axes_survives_the_store_and_an_export(cli, tmp_path):
    def flatten(sch):
        (block,) = sch.blocks()
        sch.transform_block_layout(block, lambda i, j: [i * 1024 + j])
        (loop,) = sch.loops(block)
        sch.vectorize(sch.split(loop, [None, 16])[1])

    spec = "einsum:ij,ij->ij:i=8,j=1024"
    workload = testing.workload(spec)
    with open_session(spec, {"space": flatten}) as session:
        proposer = session.proposer(workload)
        (candidate,) = proposer.propose([Recipe()], Deadline())
    store = Store()
    store.study(workload, session.target, "flat").add(Trial(candidate, 1e-6))
    store.close()
    cli("records", "export", "-o", "all.jsonl")
    cli("records", "merge", "all.jsonl", "--db", "other.db")
    assert metasched.build(spec, output="out", db="other.db").sources == ["records"]
    assert "lambda i0, i1: [(i0 * 1024) + i1]" in cli("show", "out").out
    x = np.arange(8192, dtype="f").reshape(8, 1024)
    np.testing.assert_array_equal(metasched.load("out")(x, x), x * x)


@pytest.mark.slow
def test_one_store_holds_two_targets_apart(tmp_path):
    baseline = "cpu:x86-64" if testing.target().machine == "x86_64" else "cpu:generic"
    tuned = {
        target: metasched.tune(SMALL, trials=3, target=target) for target in ("host", baseline)
    }
    assert [result.reused for result in tuned.values()] == [0, 0]
    for target, result in tuned.items():
        built = metasched.build(SMALL, target=target, output=tmp_path / "out")
        assert built.latency_s == result.latency_s
        np.testing.assert_array_equal(metasched.load(tmp_path / "out")(A, B), A @ B)


@pytest.mark.slow
def test_a_function_with_scalar_arguments_is_tuned_stored_and_built(tmp_path):
    def affine():
        x = te.placeholder((8, 4), name="x")
        scale, shift = te.var("scale", "float32"), te.var("shift", "int32")
        return [scale, x, shift, te.compute(x.shape, lambda i, j: x[i, j] * scale + shift)]

    assert metasched.tune(affine(), trials=3).failures == {}
    assert metasched.build(affine(), output=tmp_path / "out").sources == ["records"]
    np.testing.assert_array_equal(metasched.load(tmp_path / "out")(0.5, A, 3), A / 2 + 3)


def test_a_kernel_of_nanoseconds_is_timed_within_its_deadline():
    result = metasched.tune("matmul:m=1,n=1,k=1", trials=3)
    assert result.failures == {} and result.trials > 0
    # A millisecond would be a whole batch of calls, and a tenth of a nanosecond no call at all.
    assert 1e-10 < result.latency_s <= result.untuned_latency_s < 1e-3
