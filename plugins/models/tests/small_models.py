"""Small ONNX models, spelt as exporters spell them."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from metasched.backends import ModelOptions
from metasched.rules import Contraction, Schedule
from metasched.testing import processor
from metasched_models.readers import OnnxReader

VOCABULARY = 50


class Graph:
    """`graph.Add(x, array)` adds a node and gives its output's name. Arrays become weights."""

    def __init__(self, dtype="float32", opset=17, batch_norms=True):
        self.dtype, self.opset, self.batch_norms = dtype, opset, batch_norms
        self.rng = np.random.default_rng(0)
        self.nodes, self.inputs, self.weights = [], [], []
        self._numbers = itertools.count()

    def input(self, name, shape, dtype=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def random(self, *shape, scale=1.0):
        return (scale * self.rng.standard_normal(shape)).astype(self.dtype)

    def __getattr__(self, operator):
        def add(*operands, outputs=1, domain=None, **attributes):
            names = [f"v{next(self._numbers)}" for _ in range(outputs)]
            inputs, label = [self._name(x) for x in operands], f"{operator}_{names[0]}"
            node = helper.make_node(operator, inputs, names, label, domain=domain, **attributes)
            self.nodes.append(node)
            return names[0] if outputs == 1 else names

        return add

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, self.dtype if isinstance(operand, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"w{next(self._numbers)}"))
        return self.weights[-1].name

    def save(self, path, *outputs, **options):
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, **options)
        return str(path)

    def linear(self, x, inputs, outputs):
        weights = self.random(inputs, outputs, scale=inputs**-0.5)
        return self.Add(self.random(outputs), self.MatMul(x, weights))

    def layer_norm(self, x, width):
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        variance = self.ReduceMean(self.Pow(centred, 2.0), axes=[-1])
        standard = self.Div(centred, self.Sqrt(self.Add(variance, 1e-5)))
        return self.Add(self.Mul(standard, self.random(width)), self.random(width))

    def conv_bn(self, x, inputs, outputs, size, **attributes):
        inputs //= attributes.get("group", 1)
        weights = self.random(outputs, inputs, size, size, scale=(inputs * size**2) ** -0.5)
        y = self.Conv(x, weights, pads=[size // 2] * 4, **attributes)
        if not self.batch_norms:
            return y
        statistics = (self.random(outputs) for _ in range(3))
        return self.BatchNormalization(y, *statistics, 1 + self.random(outputs) ** 2)


def transformer(path, dtype="float32", width=32, layers=2, **options):
    """BERT, with a dynamic batch and length."""
    g, heads = Graph(dtype), 2
    ids, mask = (g.input(name, ["batch", "length"], "int64") for name in ("ids", "mask"))
    length = g.Slice(g.Shape(ids), [1], [2])
    x = g.Add(g.Gather(g.random(VOCABULARY, width), ids), g.Slice(g.random(64, width), [0], length))
    x = g.layer_norm(x, width)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=element)), -1e4)
    for _ in range(layers):
        q, k, v = (
            g.Transpose(g.Reshape(g.linear(x, width, width), [0, 0, heads, -1]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = g.Add(g.Div(g.MatMul(q, k), (width / heads) ** 0.5), bias)
        mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
        x = g.layer_norm(g.Add(g.linear(g.Reshape(mixed, [0, 0, -1]), width, width), x), width)
        h = g.linear(x, width, 2 * width)
        h = g.Mul(g.Mul(h, g.Add(g.Erf(g.Div(h, 2**0.5)), 1.0)), 0.5)
        x = g.layer_norm(g.Add(g.linear(h, 2 * width, width), x), width)
    return g.save(path, x, **options)


def tokens(length, batch=1):
    ids = np.random.default_rng(length).integers(VOCABULARY, size=(batch, length))
    return {"ids": ids, "mask": np.tile(np.arange(length) < length - 2, (batch, 1)).astype("int64")}


def decoder(path, width=16, positions=40):
    """One layer of GPT-2 with its cache. Its mask has a length of its own, as exporters name it."""
    g, heads = Graph(), 2
    ids = g.input("ids", ["batch", "length"], "int64")
    mask = g.input("mask", ["batch", "past + 1"], "int64")
    key, value = (g.input(x, ["batch", heads, "past", width // heads]) for x in ("key", "value"))
    past, length = g.Gather(g.Shape(key), 2), g.Gather(g.Shape(ids), 1)
    total = g.Add(past, length)
    places = g.Gather(g.random(positions, width), g.Unsqueeze(g.Range(past, total, 1), [0]))
    x = g.Add(g.Gather(g.random(VOCABULARY, width), ids), places)
    q, k, v = (
        g.Transpose(g.Reshape(part, [0, 0, heads, width // heads]), perm=[0, 2, 1, 3])
        for part in g.Split(g.linear(x, width, 3 * width), axis=2, outputs=3)
    )
    k, v = g.Concat(key, k, axis=2), g.Concat(value, v, axis=2)
    first, end = g.Unsqueeze(past, [0]), g.Unsqueeze(total, [0])
    is_seen = g.Slice(g.Slice(np.tri(64, dtype=bool)[None, None], first, end, [2]), [0], end, [3])
    scores = g.Where(is_seen, g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), -1e4)
    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.FLOAT)), -1e4)
    mixed = g.Transpose(g.MatMul(g.Softmax(g.Add(scores, bias)), v), perm=[0, 2, 1, 3])
    return g.save(path, g.linear(g.Reshape(mixed, [0, 0, width]), width, width), k, v)


def step(batch, length, past):
    """Inputs for `decoder`."""
    rng = np.random.default_rng(length)
    key, value = rng.standard_normal((2, batch, 2, past, 8), "float32")
    ids = rng.integers(VOCABULARY, size=(batch, length))
    mask = np.tile(np.arange(past + length) != 1, (batch, 1)).astype("int64")
    return {"ids": ids, "mask": mask, "key": key, "value": value}


def convolutional(path, shape=(1, 3, 20, 20), **options):
    """A stem, a residual block, an inverted one with a gate, and a classifier."""
    g = Graph(**options)
    x = g.Relu(g.conv_bn(g.input("image", shape), 3, 16, 3))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.Relu(g.Add(g.conv_bn(g.Relu(g.conv_bn(x, 16, 16, 3)), 16, 16, 1), x))
    x = g.Clip(g.conv_bn(x, 16, 16, 3, group=16, strides=[2, 2]), 0.0, 6.0)
    x = g.Mul(x, g.Sigmoid(g.conv_bn(g.GlobalAveragePool(x), 16, 16, 1)))
    x = g.Flatten(g.GlobalAveragePool(x))
    return g.save(path, g.Gemm(x, g.random(10, 16), g.random(10), transB=1))


def contraction_types(path, precision="fp32", **shapes):
    """Those of the two operands and the sum, in each block that the rules see as a contraction."""
    program = OnnxReader().read_model(path, ModelOptions(shapes, precision=precision))
    found = set()
    for task in program.tasks:
        sch = Schedule(task.workload, processor())
        for product in filter(None, (Contraction.of(sch.info(block)) for block in sch.blocks())):
            if task.workload.name.startswith(("matmul", "conv")):
                operands = sorted((product.left.dtype, product.right.dtype), reverse=True)
                found.add((*operands, product.info.write.dtype))
    return found


def assert_agrees(model, path, inputs, tolerance=1e-4):
    """`model` is loaded, and `path` is what ONNX Runtime runs."""
    expected, actual = onnxruntime.InferenceSession(path).run(None, inputs), model(**inputs)
    for mine, theirs in zip(actual if len(expected) > 1 else [actual], expected, strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        theirs = theirs.astype("f8")
        np.testing.assert_allclose(
            mine, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(initial=0)
        )
