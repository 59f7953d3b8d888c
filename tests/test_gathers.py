"""An index that comes from data is checked or clamped, so no kernel reads outside a tensor."""

import numpy as np
import pytest
from tvm import te, tirx

import metasched
from metasched import UsageError, Workload, testing

OUTSIDE = 777


def lookup(element, dtype="int32"):
    table, ids = te.placeholder((16,), name="table"), te.placeholder((4,), dtype, name="ids")
    return [table, ids, te.compute((4,), lambda i: element(table, ids, i), name="out")]


def call(definition, folder):
    assert metasched.build(definition, output=folder / "out").sources == ["defaults"]
    kernel, memory = metasched.load(folder / "out"), np.full(1024, OUTSIDE, "f")
    memory[512:528] = np.arange(1, 17)
    return lambda *ids: list(kernel(memory[512:528], np.array(ids, kernel.inputs[1].dtype)))


def padded(table, ids, i):
    return te.if_then_else(ids[i] >= 0, table[ids[i]], 0.0)


def test_a_condition_excuses_only_the_indices_that_it_keeps_away(tmp_path):
    run = call(lookup(padded), tmp_path)
    assert run(-1, -100, 0, 15) == [0, 0, 1, 16]
    with pytest.raises(UsageError, match=r"holds the index 20\. Its values must be below 16"):
        run(0, 0, 0, 20)


def in_two_stages(table, ids, i):
    return table[te.compute((4,), lambda j: ids[j] * 2)[i]]


@pytest.mark.parametrize(
    ("element", "dtype", "expected"),
    [
        (lambda t, x, i: te.if_then_else(x[i] != -100, t[x[i]], 0.0), "int64", [0, 1, 4, 16]),
        (lambda t, x, i: te.if_then_else(x[3 - i] != 3, t[x[i]], 0.0), "int32", [1, 0, 4, 16]),
        (lambda t, x, i: t[te.max(x[i], 0)], "int8", [1, 1, 4, 16]),
        (lambda t, x, i: t[x[i].astype("int32")], "float32", [1, 1, 4, 16]),
        (in_two_stages, "int32", [1, 1, 7, 16]),
    ],
)
def test_an_index_that_no_call_can_check_is_clamped(tmp_path, element, dtype, expected):
    definition = lookup(element, dtype)
    assert call(definition, tmp_path)(-100, -5, 3, 99) == expected
    workload = testing.workload(definition)
    assert Workload.from_json(workload.to_json()).key == workload.key


@pytest.mark.parametrize("element", [padded, lambda t, x, i: t[x[i]], lambda t, x, i: t[x[i] % 16]])
def test_an_index_that_is_checked_or_in_range_gets_no_clamp(element):
    definition = lookup(element)
    assert Workload.of(definition).key == Workload.of(definition, trusts_indices=True).key


def test_a_tensor_beyond_32_bit_indices_is_refused_by_name():
    x = te.placeholder((1 << 16, 1 << 15), "int8", name="huge")
    with pytest.raises(UsageError, match=r"huge.* 2,147,483,648 elements.*2\^31"):
        testing.workload([x, te.compute((4,), lambda i: x[i, i])])


def test_a_loop_that_data_bounds_and_a_scatter_stay_within_their_tensors(tmp_path):
    def body(inputs, outputs):
        (table, ids), (out,) = inputs, outputs
        i, j, k = (te.var(name) for name in "ijk")
        added = tirx.BufferStore(out, out[ids[i] - i] + table[j], [ids[i] - i])
        row = tirx.For(j, 0, ids[i], tirx.ForKind.SERIAL, added)
        zero = tirx.BufferStore(out, tirx.const(0, "float32"), [k])
        loops = ((k, zero), (i, row))
        return tirx.stmt_seq(*(tirx.For(v, 0, 4, tirx.ForKind.SERIAL, x) for v, x in loops))

    table, ids, _ = lookup(padded)
    run = call([table, ids, te.extern((4,), [table, ids], body, dtype="float32")], tmp_path)
    assert run(2, 0, 0, 18) == [0, 0, 1 + 2, sum(range(17)) + 2 * 16]
