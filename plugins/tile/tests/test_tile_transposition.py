import numpy as np
import pytest
from tvm import te

import metasched
from metasched import testing

RULE = "tile-transposition"


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        "ij->ji:i=64,j=160",
        "ij->ji:i=101,j=75",
        "ij->ji:i=70,j=90,dtype=float16",
        "nchw->nhwc:n=2,c=24,h=5,w=33",
    ],
)
def test_it_conforms(spec):
    testing.assert_conforms(f"einsum:{spec}", applies=RULE)


@pytest.mark.parametrize(
    "spec", ["ij->ij:i=64,j=64", "ijk->jik:i=32,j=32,k=32", "ij->ji:i=64,j=3", "ij->j:i=64,j=64"]
)
def test_other_blocks_are_left(spec):
    testing.assert_declines(RULE, f"einsum:{spec}")


def test_open_sizes_are_right_on_either_side_of_a_square(tmp_path):
    rows, columns = te.var("rows"), te.var("columns")
    x = te.placeholder((rows, columns), name="x")
    tensors = [x, te.compute((columns, rows), lambda i, j: x[j, i])]
    dims = {"rows": (1, 256), "columns": (1, 256)}
    result = metasched.build(tensors, dims=dims, output=tmp_path / "out")
    assert set(result.sources) == {"defaults"}
    kernel = metasched.load(tmp_path / "out")
    for shape in (1, 1), (15, 200), (16, 16), (17, 33), (256, 255):
        values = np.random.default_rng(0).random(shape, "float32")
        np.testing.assert_array_equal(kernel(values), values.T)
