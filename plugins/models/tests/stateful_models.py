"""Models with state, as a source presents them. They are ONNX, so that they need no PyTorch."""

import numpy as np
import onnx

from metasched.backends import ModelOptions
from metasched_models.onnx.file import OnnxFile
from metasched_models.pipeline import to_program

HEADER = '<ir_version: 8, opset_import: ["" : 17]>'
TABLE = np.array([[1, 2], [3, 4], [5, 6]], "float32")

# total += table[ids + shift].sum(0); calls += 1; seen += 1; return total * calls
TALLY = """
tally (int64[n] ids, int64 shift, float[2, 3] seen, float[2] total, int64 calls)
    => (float[2] y, float[2, 3] new_seen, float[2] new_total, int64 new_calls)
    <float[3, 2] table = {1, 2, 3, 4, 5, 6}, int64[1] rows = {0}, int64 step = {1}, float one = {1}>
{
    new_calls = Add(calls, step)
    new_seen = Add(seen, one)
    shifted = Add(ids, shift)
    found = Gather(table, shifted)
    sum = ReduceSum<keepdims = 0>(found, rows)
    new_total = Add(total, sum)
    factor = Cast<to = 1>(new_calls)
    y = Mul(new_total, factor)
}
"""


def program(path, text, state, options):
    """Each output `new_x` updates the input `x`."""
    onnx.save(onnx.parser.parse_model(HEADER + text), path)
    source = OnnxFile.read(path)
    names = [output.name for output in source.proto.graph.output]
    source.state = state
    source.updates = {name: name[len("new_") :] for name in names if name.startswith("new_")}
    return to_program(source, options)


def tally(folder):
    state = {"total": np.array([10, 20], "float32"), "calls": np.array(0)}
    options = ModelOptions({"ids": ((1,), (2,))})
    return program(folder / "tally.onnx", TALLY, state, options)
