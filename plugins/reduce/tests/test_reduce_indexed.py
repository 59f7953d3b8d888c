"""Scatters, and reductions of segments."""

import operator

import numpy as np
import pytest
from tvm import s_tir, te, tirx

import metasched
from metasched import testing
from metasched.rules import find, reduce_segments, scatter


def looked_up(count, width):
    table, ids = te.placeholder((90, width), name="table"), te.placeholder((count,), "int32", "ids")
    return table, ids, te.compute((count, width), lambda n, c: table[ids[n], c] * 2, "rows")


def row_scatter(count=700, width=37, combine=operator.add):
    table, ids, rows = looked_up(count, width)
    places = te.placeholder((count, 1), "int64", "places")
    return [table, ids, places, scatter(table, places, rows, 0, combine)]


def element_scatter(axis, combine=tirx.max):
    old, terms = te.placeholder((5, 6, 7), name="old"), te.placeholder((5, 6, 7), name="terms")
    places = te.placeholder((5, 6, 7), "int32", "places")
    return [old, places, terms, scatter(old, places, terms, axis, combine)]


def bags(count=200, width=70):
    table, ids, rows = looked_up(count, width)
    starts, ends = (te.placeholder((33,), "int64", name) for name in ("starts", "ends"))
    first = tirx.const(0, "float32")
    return [table, ids, starts, ends, reduce_segments(rows, starts, ends, operator.add, first)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("definition", "rule"),
    [
        (row_scatter, "partition-scatter"),
        (lambda: row_scatter(te.var("n"), te.var("m"), lambda _, new: new), "partition-scatter"),
        (lambda: element_scatter(1), "partition-scatter"),
        (bags, "reduce-segments"),
        (lambda: bags(te.var("n"), te.var("m")), "reduce-segments"),
    ],
)
def test_it_conforms(definition, rule):
    testing.assert_conforms(testing.workload(definition()), applies=rule, samples=3)


def test_looked_up_terms_are_never_stored():
    for definition in (row_scatter(50_000), bags(50_000)):
        sch = testing.draw(definition)
        blocks = find(sch.func.body, s_tir.SBlock)
        assert all(x.scope() == "local" for block in blocks for x in block.alloc_buffers)
        assert tirx.ForKind.PARALLEL in {loop.kind for loop in find(sch.func.body, tirx.For)}


@pytest.mark.slow
def test_threads_give_the_bits_of_adding_in_order(tmp_path):
    metasched.build(row_scatter(50_000), output=tmp_path / "out")
    rng = np.random.default_rng(0)
    table, ids = rng.standard_normal((90, 37), "f"), rng.integers(90, size=50_000, dtype="i")
    places, expected = rng.integers(90, size=(50_000, 1)), table.copy()
    np.add.at(expected, places[:, 0], table[ids] * 2)
    np.testing.assert_array_equal(metasched.load(tmp_path / "out")(table, ids, places), expected)
