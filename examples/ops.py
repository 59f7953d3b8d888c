"""An operator of your own: metasched tune examples/ops.py:bilinear --const w -o out"""

from tvm import te


def bilinear() -> list[te.Tensor]:
    """tanh(x[b] @ w[o] @ y[b]) for each example b and output o."""
    batch, outputs, width = 32, 96, 200
    x = te.placeholder((batch, width), name="x")
    y = te.placeholder((batch, width), name="y")
    w = te.placeholder((outputs, width, width), name="w")
    i, j = te.reduce_axis((0, width), "i"), te.reduce_axis((0, width), "j")
    left = te.compute(
        (batch, outputs, width), lambda b, o, j: te.sum(x[b, i] * w[o, i, j], i), "left"
    )
    both = te.compute((batch, outputs), lambda b, o: te.sum(left[b, o, j] * y[b, j], j), "both")
    return [x, y, w, te.compute(both.shape, lambda b, o: te.tanh(both[b, o] / width), "scores")]
