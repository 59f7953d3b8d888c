"""The smallest model whose results show which weights it has."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import metasched

X = np.arange(8, dtype="float32").reshape(2, 4)
FEED = {"x": X}


def weight(factor):
    return factor * np.eye(4, dtype="float32")


def model(factor=2):
    """`y = x @ w`, which is `factor * x`, and `z = x + b`. The caller may feed `w`."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node("Add", ["x", "b"], ["z"]),
    ]
    shapes = {"x": ["n", 4], "w": [4, 4], "y": ["n", 4], "z": ["n", 4]}
    values = [helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes.items()]
    stored = map(numpy_helper.from_array, (weight(factor), np.ones(4, "float32")), "wb")
    graph = helper.make_graph(nodes, "scaling", values[:2], values[2:], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def save(path, factor=2, is_external=False):
    """Files that are there already are written over in place."""
    if is_external and path.with_name("w.bin").exists():
        path.with_name("w.bin").write_bytes(weight(factor).tobytes() + bytes(np.ones(4, "float32")))
    else:
        external = {"save_as_external_data": is_external, "location": "w.bin", "size_threshold": 0}
        onnx.save(model(factor), path, **external)
    return path


def factor_of(session, *run_options):
    (y,) = session.run(["y"], FEED, *run_options)
    np.testing.assert_array_equal(y, y[0, 1] * X)
    return y[0, 1]


def calls(session):
    report = metasched.explain(session)
    return report.compiled_calls, report.framework_calls
