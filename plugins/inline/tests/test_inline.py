import pytest
from tvm import te

from metasched import testing
from metasched.rules import Role

CONVOLUTION = "conv2d:h=32,w=32,ci=32,co=32,k=3,pad=1"


def blocks(sch):
    return {str(block.node.name_hint): block for block in sch.blocks()}


def test_a_chain_of_elementwise_blocks_becomes_one():
    x = te.placeholder((8, 64))
    y = te.compute(x.shape, lambda i, j: te.exp(x[i, j]), "y")
    z = te.compute((64, 8), lambda j, i: y[i, j] * y[i, j], "z")
    assert list(blocks(testing.draw([x, z]))) == ["z"]


def test_a_costly_value_that_is_used_often_is_computed_once():
    x = te.placeholder((64,))
    y = te.compute(x.shape, lambda i: te.log(x[i]), "y")
    z = te.compute((64, 64), lambda i, j: y[i] + y[j], "z")
    assert list(blocks(testing.draw([x, z]))) == ["y", "z"]


def test_an_epilogue_runs_on_each_tile():
    sch = testing.draw("dense:m=64,n=128,k=64,act=relu")
    found = blocks(sch)
    product = found["product_update"]
    assert sch.plan_of(product).innermost(Role.OUTPUT) in sch.loops(found["relu"])
    assert product.node.writes[0].source.scope() == "local"


def test_padding_goes_to_the_root_under_a_loop_or_into_its_consumer():
    def shared_loops(depth):
        sch = testing.draw(CONVOLUTION, pinned={"depth": depth})
        found = blocks(sch)
        if "padded" in found:
            return len(set(sch.loops(found["padded"])) & set(sch.loops(found["y_update"])))
        return None

    assert [shared_loops(-1), shared_loops(0), shared_loops(-2)] == [0, 1, None]


@pytest.mark.parametrize("spec", ["softmax:m=64,n=256", "layer_norm:m=64,n=256"])
def test_row_operations_share_one_loop_over_the_rows(spec):
    sch = testing.draw(spec)
    assert len({sch.loops(block)[0] for block in sch.blocks()}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec", ["conv2d_bn_relu:h=9,w=9,ci=4,co=20,k=3,pad=1", "softmax:m=6,n=50"]
)
def test_it_conforms(spec):
    testing.assert_conforms(spec)
