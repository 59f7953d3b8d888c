"""Imported graphs with open dimensions, run with NumPy beside ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime

from metasched.backends import ModelOptions
from metasched_models.graph import interpreter
from metasched_models.graph.specialising import specialised
from metasched_models.importing import imported
from metasched_models.onnx.file import OnnxFile
from metasched_models.shapes import choose_shapes
from metasched_models.sizing import sizes_of


def opened(path):
    source = OnnxFile.read(Path(path))
    (inputs,) = choose_shapes(source, ModelOptions())
    return imported(source, inputs)


def run(graph, inputs):
    """None if a call would be refused."""
    sizes = sizes_of(graph, inputs)
    if sizes is None:
        return None
    fixed = specialised(graph.outputs.values(), sizes)
    return interpreter.run([fixed[x] for x in graph.outputs.values()], inputs)


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def assert_right(path, *calls):
    """Gives the graph."""
    graph, judge = opened(path), session(path)
    for inputs in calls:
        actual = run(graph, inputs)
        assert actual is not None, ({k: x.shape for k, x in inputs.items()}, graph.requirements)
        for mine, theirs in zip(actual, judge.run(None, inputs), strict=True):
            np.testing.assert_allclose(mine, theirs, 1e-4, 1e-4, strict=True)
    return graph
