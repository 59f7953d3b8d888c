"""An ONNX graph, with its weights apart from it."""

from functools import cached_property
from pathlib import Path

import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from metasched import Array, UsageError

from ..graph.nodes import Node, constant
from ..source import DeclaredInput, Source
from .external import OutOfBounds, tensors_in, with_data

_ROUNDING = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear")


class OnnxSource(Source):
    def __init__(self, path: Path, proto: onnx.ModelProto, folder: Path) -> None:
        """`folder` holds any external data."""
        self.path = path
        self.weights = {t.name: self._array(t, folder) for t in proto.graph.initializer}
        self.inputs = [self._declared(x) for x in proto.graph.input if x.name not in self.weights]
        self.outputs = [output.name for output in proto.graph.output]
        proto.graph.ClearField("initializer")
        for body in (proto.graph, *proto.functions):
            for tensor in filter(uses_external_data, tensors_in(body.node)):
                tensor.CopyFrom(numpy_helper.from_array(self._array(tensor, folder), tensor.name))
        # Only a copy gives the weights' memory back.
        self.proto = onnx.ModelProto.FromString(proto.SerializeToString())

    @property
    def rounded(self) -> list[str]:
        """The names of the values that quantisations give."""
        rounding = (node for node in self.proto.graph.node if node.op_type.startswith(_ROUNDING))
        return [name for node in rounding for name in node.output if name]

    @cached_property
    def constants(self) -> dict[str, Node]:
        """The weights. Every import gets the same nodes, so what is made of one can be kept."""
        return {name: constant(array) for name, array in self.weights.items()}

    def with_weights(self) -> onnx.ModelProto:
        """`proto`, made whole again."""
        model = onnx.ModelProto.FromString(self.proto.SerializeToString())
        model.graph.initializer.extend(
            map(numpy_helper.from_array, self.weights.values(), self.weights)
        )
        return model

    def _array(self, tensor: onnx.TensorProto, folder: Path) -> Array:
        try:
            return numpy_helper.to_array(with_data(tensor, folder, self.path))
        except OutOfBounds as error:
            raise UsageError(
                f"{self.path}: cannot read the weight '{tensor.name}': {error}."
            ) from None
        except (OSError, ValueError, TypeError) as error:
            files = [entry.value for entry in tensor.external_data if entry.key == "location"]
            where = f"{folder / files[0]}, which is missing or" if files else "it. The file is"
            raise UsageError(
                f"{self.path}: cannot read the weight '{tensor.name}' from {where} truncated "
                f"or damaged. ({error})"
            ) from None

    def _declared(self, value: onnx.ValueInfoProto) -> DeclaredInput:
        tensor = value.type.tensor_type
        if tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
            raise UsageError(f"{self.path}: the input '{value.name}' is not a tensor of numbers.")
        dims = tuple(
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param
            for d in tensor.shape.dim
        )
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        return DeclaredInput(value.name, dtype, dims if tensor.HasField("shape") else None)
