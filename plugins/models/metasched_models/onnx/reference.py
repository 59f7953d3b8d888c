"""What ONNX's own definitions of its operators can do for us."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from metasched.sizes import Size

from ..graph import tensors
from ..graph.nodes import Node, Unsupported, constant, is_fixed
from .ops.table import known

Opsets = Mapping[str, int]

RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
MOVERS = ("Compress", "DepthToSpace", "ReverseSequence", "SpaceToDepth")
"""These only move the elements of their first input. Some have a converter for open sizes."""


def evaluate(proto: onnx.NodeProto, arrays: Sequence[Any], opsets: Opsets) -> list[Any]:
    """An output that is left out is None."""
    feeds = {name: array for name, array in zip(proto.input, arrays, strict=False) if name}
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (feeds, proto.output)
    )
    graph = helper.make_graph([proto], "one node", inputs, outputs)
    try:
        with np.errstate(all="ignore"):
            results = iter(ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds))
    except Exception as error:  # It raises whatever NumPy does, and more.
        raise Unsupported(f"it cannot be evaluated ({error.__cause__ or error})") from None
    return [next(results) if name else None for name in proto.output]


def can_fold(proto: onnx.NodeProto, inputs: Sequence[Any]) -> bool:
    is_constant = all(x is None or (isinstance(x, Node) and x.value is not None) for x in inputs)
    has_body = any(attribute.HasField("g") for attribute in proto.attribute)
    return is_constant and not has_body and not proto.op_type.startswith(RANDOM)


def fold(proto: onnx.NodeProto, inputs: Sequence[Any], opsets: Opsets) -> list[Any]:
    return [
        list(map(constant, r)) if isinstance(r, list) else None if r is None else constant(r)
        for r in evaluate(proto, [x and x.value for x in inputs], opsets)
    ]


def rearrange(proto: onnx.NodeProto, inputs: Sequence[Any], opsets: Opsets) -> list[Node]:
    """An operator that moves elements in a fixed way is a lookup: run it on their positions."""
    x, *others = inputs
    arrays = [np.arange(int(x.size)).reshape(x.shape), *map(known, others)]
    (positions,) = evaluate(proto, arrays, opsets)
    return [tensors.take(tensors.reshape(x, [-1]), constant(positions, "int32"), 0)]


def empty_outputs(
    proto: onnx.NodeProto, inputs: Sequence[Any], opsets: Opsets
) -> list[Node] | None:
    """The outputs, if an input has no elements and their shapes show that they have none."""
    given = {name: x for name, x in zip(proto.input, inputs, strict=True) if isinstance(x, Node)}
    if all(x.size != 0 for x in given.values()) or not onnx.defs.has(proto.op_type, opsets[""]):
        return None
    if not all(is_fixed(x.shape) for x in given.values()):
        return None
    types = {name: type_of(x) for name, x in given.items()}
    sizes = {
        name: numpy_helper.from_array(x.value)
        for name, x in given.items()
        if x.value is not None and x.rank <= 1
    }
    schema = onnx.defs.get_schema(proto.op_type, opsets[""])
    try:
        inferred = shape_inference.infer_node_outputs(schema, proto, types, sizes)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, KeyError):
        return None
    outputs = []
    for name in proto.output:
        tensor = inferred.get(name, onnx.TypeProto()).tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
        if min(shape, default=1) != 0:
            return None
        outputs.append(constant(np.empty(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))))
    return outputs


def definition(
    proto: onnx.NodeProto, inputs: Sequence[Any], opsets: Opsets
) -> onnx.FunctionProto | None:
    """The operator in terms of simpler ones, where the standard gives that."""
    if not onnx.defs.has(proto.op_type, opsets[""]):
        return None
    schema: Any = onnx.defs.get_schema(proto.op_type, opsets[""])
    if schema.has_function:
        function = onnx.FunctionProto.FromString(schema.function_body.SerializeToString())
    elif schema.has_context_dependent_function:
        types = [type_of(x).SerializeToString() for x in inputs]
        body = schema.get_context_dependent_function(proto.SerializeToString(), types)
        function = onnx.FunctionProto.FromString(body)
    else:
        return None
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function if function.node else None


def type_of(x: Any) -> onnx.TypeProto:
    if not isinstance(x, Node):
        return onnx.TypeProto()
    element = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
    return helper.make_tensor_type_proto(
        element, [str(n) if isinstance(n, Size) else n for n in x.shape]
    )
