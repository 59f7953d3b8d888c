"""What a cost model is told of a program."""

import dataclasses

import numpy as np
import pytest
from tvm import s_tir, te

import metasched
from metasched import testing
from metasched.cost.body import Body
from metasched.cost.features import cycles, extract, nest_rows, sure_flops
from metasched.cost.nests import nests
from metasched.cost.streams import Memory

TARGET = dataclasses.replace(testing.processor(), features=("avx", "avx2"), threads=1)


def product(rows, lanes, side=96):
    """With a register tile of so many rows and one vector."""
    workload = testing.workload(f"matmul:m={side},n={side},k={side}")
    sch = s_tir.Schedule(workload.func)
    i, j, k = sch.get_loops(sch.get_sblock("c"))
    (down, row), (across, lane) = sch.split(i, [None, rows]), sch.split(j, [None, lanes])
    sch.reorder(down, across, k, row, lane)
    sch.unroll(row)
    sch.vectorize(lane)
    return workload, sch.mod["main"]


def analysed(func):
    [nest] = nests(func.body, {})
    memory = Memory([nest], set(func.params))
    return nest, memory, Body(nest, memory.streams[nest], 32)


def test_a_register_tile_is_counted_in_instructions():
    *_, body = analysed(product(6, 16)[1])
    assert (body.results, body.extent(body.summing)) == (12, 96)
    assert (body.loads.whole, body.loads.broadcast, body.loads.gathered) == (2, 6, 0)


def test_a_cache_that_holds_everything_fetches_it_once():
    nest, memory, _ = analysed(product(6, 16)[1])
    assert memory.held() == 3 * 96 * 96 * 4
    assert sum(flow.nbytes for flow in memory.traffic(nest, 1 << 20)) == memory.held()
    assert sum(flow.nbytes for flow in memory.traffic(nest, 16 << 10)) > 5 * memory.held()


def test_the_taps_of_a_stencil_are_one_stream_and_are_loaded_once():
    x = te.placeholder((66, 64), name="x")
    y = te.compute((64, 64), lambda i, j: x[i, j] + x[i + 1, j] + x[i + 2, j], "y")
    sch = s_tir.Schedule(metasched.Workload.of([x, y]).func)
    i, j = sch.get_loops(sch.get_sblock("y"))
    (down, row), (across, lane) = sch.split(i, [None, 4]), sch.split(j, [None, 8])
    sch.reorder(down, across, row, lane)
    sch.unroll(row)
    sch.vectorize(lane)
    nest, memory, body = analysed(sch.mod["main"])
    assert (len(memory.streams[nest]), body.loads.whole) == (2, 6)


def test_one_chain_of_sums_waits_for_itself():
    assert cycles(extract(*product(1, 8), TARGET)) > 3 * cycles(extract(*product(8, 8), TARGET))


def test_a_tile_is_described_in_the_targets_vectors():
    wider = dataclasses.replace(TARGET, features=("avx512f",))
    narrow, wide = (extract(*product(4, n), x) for n, x in ((8, TARGET), (16, wider)))
    mismatched = extract(*product(4, 8), wider)
    assert cycles(narrow) == pytest.approx(2 * cycles(wide), rel=0.15)
    assert cycles(mismatched) == pytest.approx(cycles(narrow))


def test_only_products_that_must_run_count_towards_the_peak():
    assert sure_flops(extract(*product(6, 16), TARGET)) == pytest.approx(2 * 96**3, rel=1e-5)
    assert sure_flops(extract(*product(5, 16), TARGET)) < 1  # Its last tile is cut short.


def test_the_features_of_an_earlier_release_have_no_nests():
    features = extract(*product(6, 16), TARGET)
    assert len(nest_rows(features)) == 1
    assert len(nest_rows(np.append(1, features[1:]))) == 0
