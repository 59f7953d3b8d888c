"""A quantised ONNX model, made fit for ONNX Runtime to judge by."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# The positions of each operator's inputs that are bytes, and whether its output is.
_BYTES = {
    "MatMulInteger": ((0, 1, 2, 3), False),
    "ConvInteger": ((0, 1, 2, 3), False),
    "QLinearMatMul": ((0, 2, 3, 5, 7), True),
    "QLinearConv": ((0, 2, 3, 5, 7), True),
}
_OWN = "metasched/"


def multiplies_bytes(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _BYTES for node in model.graph.node)


def has_packed_weights(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "MatMulNBits" for node in model.graph.node)


def in_full_accuracy(model: onnx.ModelProto) -> None:
    """What ONNX Runtime rounds within an operator cannot be inspected, so it must round nothing."""
    for attribute in (x for node in model.graph.node for x in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0


def as_judge(original: onnx.ModelProto, rounded: list[str]) -> onnx.ModelProto:
    """With the values `rounded` as further outputs, and with unsigned bytes in all products.

    Without VNNI, ONNX Runtime sums pairs of uint8 by int8 products in 16 bits, which saturate. Its
    option against that, session.x64quantprecision, is an optimisation and so is off with the rest.
    """
    model = onnx.shape_inference.infer_shapes(original)
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    signed = {x.name for x in values if x.type.tensor_type.elem_type == TensorProto.INT8}
    signed |= {x.name for x in graph.initializer if x.data_type == TensorProto.INT8}
    nodes = [
        new for n, old in enumerate(graph.node) for new in _unsigned(old, signed, f"{_OWN}{n}")
    ]
    outputs = {output.name for output in graph.output}
    judge = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    judge.output.extend(helper.make_empty_tensor_value_info(x) for x in rounded if x not in outputs)
    graph.CopyFrom(judge)
    return model


def _unsigned(node: onnx.NodeProto, signed: set[str], prefix: str) -> list[onnx.NodeProto]:
    positions, gives_bytes = _BYTES.get(node.op_type, ((), False))
    before, after = [], []
    if positions and not gives_bytes:
        node.input.extend([""] * (len(positions) - len(node.input)))
        for operand, zero in ((0, 2), (1, 3)):
            if node.input[operand] in signed and not node.input[zero]:
                node.input[zero] = f"{prefix}/{zero}"
                before.append(_constant(node.input[zero], np.uint8(128)))
    if gives_bytes and node.input[positions[-1]] in signed:
        after = _shifted(f"{prefix}/y", node.output[0], -128, TensorProto.INT8, f"{prefix}/y")
        node.output[0] = f"{prefix}/y"
    for position in positions:
        if node.input[position] in signed:
            name = f"{prefix}/{position}"
            before += _shifted(node.input[position], name, 128, TensorProto.UINT8, name)
            node.input[position] = name
    return [*before, node, *after]


def _shifted(old: str, new: str, amount: int, to: int, prefix: str) -> list[onnx.NodeProto]:
    wide, step, moved = (f"{prefix}/{part}" for part in ("wide", "step", "moved"))
    return [
        helper.make_node("Cast", [old], [wide], to=TensorProto.INT32),
        _constant(step, np.int32(amount)),
        helper.make_node("Add", [wide, step], [moved]),
        helper.make_node("Cast", [moved], [new], to=to),
    ]


def _constant(name: str, value: np.generic) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))
