"""What ONNX's own definitions of its operators can do for us."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from . import tensors
from .graph import Node, Unsupported, constant

Opsets = Mapping[str, int]

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# For operators that only move elements: the positions of the inputs that those come from.
_MOVERS = {
    "Compress": (0,),
    "DepthToSpace": (0,),
    "GatherElements": (0,),
    "GatherND": (0,),
    "ReverseSequence": (0,),
    "ScatterElements": (0, 2),
    "ScatterND": (0, 2),
    "SpaceToDepth": (0,),
}


def evaluate(proto: onnx.NodeProto, arrays: Sequence[Any], opsets: Opsets) -> list[Any]:
    feeds = {name: array for name, array in zip(proto.input, arrays, strict=False) if name}
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (feeds, proto.output)
    )
    graph = helper.make_graph([proto], "one node", inputs, outputs)
    try:
        with np.errstate(all="ignore"):
            return list(ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds))
    except Exception as error:  # It raises whatever NumPy does, and more.
        raise Unsupported(f"it cannot be evaluated ({error.__cause__ or error})") from None


def fold(proto: onnx.NodeProto, inputs: Sequence[Any], opsets: Opsets) -> list[Any] | None:
    """The outputs, if the inputs are all constant."""
    is_constant = all(x is None or (isinstance(x, Node) and x.value is not None) for x in inputs)
    has_body = any(attribute.HasField("g") for attribute in proto.attribute)
    if not is_constant or has_body or proto.op_type.startswith(_RANDOM):
        return None
    results = evaluate(proto, [x and x.value for x in inputs], opsets)
    return [list(map(constant, r)) if isinstance(r, list) else constant(r) for r in results]


def rearrange(proto: onnx.NodeProto, inputs: Sequence[Any], opsets: Opsets) -> list[Node] | None:
    """An operator that moves elements in a fixed way is a lookup: run it on their positions."""
    sources = _MOVERS.get(proto.op_type)
    if sources is None or any(a.name == "reduction" and a.s != b"none" for a in proto.attribute):
        return None
    arrays, count = [], 0
    for position, x in enumerate(inputs):
        if position in sources:
            arrays.append(np.arange(count, count + x.size).reshape(x.shape))
            count += x.size
        elif x is None or x.value is not None:
            arrays.append(x and x.value)
        else:
            return None
    (positions,) = evaluate(proto, arrays, opsets)
    elements = tensors.concat([tensors.reshape(inputs[n], [-1]) for n in sources], 0)
    return [tensors.take(elements, constant(positions, "int32"), 0)]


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
        types = [_type(x).SerializeToString() for x in inputs]
        body = schema.get_context_dependent_function(proto.SerializeToString(), types)
        function = onnx.FunctionProto.FromString(body)
    else:
        return None
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function if function.node else None


def _type(x: Any) -> onnx.TypeProto:
    if not isinstance(x, Node):
        return onnx.TypeProto()
    element = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
    return helper.make_tensor_type_proto(element, x.shape)
