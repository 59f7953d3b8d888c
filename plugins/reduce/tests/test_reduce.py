import pytest
from tvm import te, tirx

from metasched import testing
from metasched.rules import find


def along_rows(m, n, reducer=te.sum, dtype="float32"):
    x, r = te.placeholder((m, n), dtype), te.reduce_axis((0, n))
    return [x, te.compute((m,), lambda i: reducer(x[i, r], r))]


def kinds(sch):
    return {tirx.ForKind(loop.kind) for loop in find(sch.func.body, tirx.For)}


def test_a_row_is_summed_in_lanes_that_are_then_folded():
    sch = testing.draw(along_rows(64, 1024), pinned={"width": 64})
    assert [int(buffer.shape[-1]) for buffer in sch.func.body.block.alloc_buffers] == [64, 16, 4]
    assert tirx.ForKind.VECTORIZED in kinds(sch)


def test_a_single_long_sum_is_shared_among_threads():
    assert {tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED} <= kinds(
        testing.draw("norm:m=999,n=1001")
    )


def test_a_short_sum_is_declined():
    assert "rfactor" not in [step.op for step in testing.draw(along_rows(64, 5)).trace().steps]


@pytest.mark.slow
@pytest.mark.parametrize(
    "definition",
    [
        along_rows(3, 13),
        along_rows(5, 257, te.max),
        along_rows(1, 40_009),
        along_rows(4, 100, te.min, "int32"),
        along_rows(2, 64, dtype="float64"),
        "einsum:ik,k->i:i=33,k=130",
        "norm:m=64,n=48",
    ],
    ids=range(7),
)
def test_it_conforms(definition):
    testing.assert_conforms(definition, samples=3)


@pytest.mark.parametrize("length", ["150", "100..200"])
def test_both_reductions_of_a_padded_softmax_are_vectorised(length):
    """Padding the second rewrites the program, which the partial sums of the first must survive."""
    sch = testing.draw(f"softmax:m=200,n={length}", "cpu")
    updates = [block for block in sch.blocks() if "_rf_update" in block.node.name_hint]
    assert len(updates) >= 4
    assert all(sch.loops(block)[-1].node.kind == tirx.ForKind.VECTORIZED for block in updates)
