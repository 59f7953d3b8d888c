from functools import partial

import numpy as np
import pytest
from tvm import s_tir, te, tirx

import fuse_cases as cases
import metasched
from metasched import testing
from metasched.backends import stage
from metasched.rules import find

RULE = "tile-recurrence"


def decisions(sch):
    return {d.site.rpartition(".")[2]: d.value for d in sch.trace().decisions if RULE in d.site}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("definition", "constants"),
    [
        (cases.rnn, ["w"]),
        (partial(cases.rnn, "n", "b", 128), ()),
        (partial(cases.second_order_filter, "n", "m"), ()),
        (cases.state_space, ()),
    ],
)
def test_it_conforms(definition, constants):
    testing.assert_conforms(testing.workload(definition(), constants), applies=RULE, samples=3)


@pytest.mark.slow
def test_a_scan_gives_its_rows_at_any_length(tmp_path):
    result = metasched.build(cases.second_order_filter("n"), output=tmp_path / "out")
    assert (set(result.sources), result.warnings) == ({"defaults"}, [])
    for steps in (1, 2, 3, 1000):
        x = np.random.default_rng(steps).random((steps, 100), "f")
        y = np.ones_like(x)
        for t in range(2, steps):
            y[t] = x[t] + y[t - 1] / 2 - y[t - 2] / 4
        np.testing.assert_allclose(metasched.load(tmp_path / "out")(x), y, atol=1e-5)


def test_independent_channels_are_tiles_with_the_steps_inside():
    sch = testing.draw(cases.state_space(channels=1024))
    assert decisions(sch)["turn"] and not decisions(sch)["share"]
    steps = next(loop for loop in find(sch.func.body, tirx.For) if loop.loop_var.name == "round")
    assert all(loop.kind != tirx.ForKind.PARALLEL for loop in find(steps, tirx.For))
    buffers = (x for block in find(sch.func.body, s_tir.SBlock) for x in block.alloc_buffers)
    assert all(int(x.shape[-1]) < 1024 for x in buffers if "state" in x.name)


def test_one_sequence_shares_each_step_and_packs_its_weights_ahead():
    workload = testing.workload(cases.rnn(batch=1, units=512), ["w"])
    sch = testing.draw(workload)
    assert decisions(sch) == {"share": True}
    assert stage(workload, sch.func).signature.packed


def test_a_scan_that_reads_a_row_which_it_does_not_carry_says_so():
    x, y = te.placeholder((9, 4), name="x"), te.placeholder((9, 4), name="y")
    new = te.compute(x.shape, lambda t, c: x[t, c] + y[t // 2, c], "new")
    with pytest.raises(metasched.UsageError, match="can be read only at t - 1"):
        metasched.Workload.of([x, te.scan(te.compute((1, 4), lambda t, c: 0.0), new, y)])
