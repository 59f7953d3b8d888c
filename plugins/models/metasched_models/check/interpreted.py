"""Our own graph in the framework's place, for sizes at which a tensor is empty.

There ONNX Runtime may end the process, as its InstanceNormalization does, or give uninitialised
memory, as its MatMulInteger does.
"""

from collections.abc import Mapping, Sequence

from metasched import Array, UsageError

from ..graph import interpreter
from ..graph.nodes import Node, Take
from ..source import Source


class Interpreted(Source):
    framework = "NumPy"

    def __init__(self, source: Source, outputs: Sequence[Node]) -> None:
        vars(self).update(vars(source))
        self._outputs = outputs

    def run(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        return [x.copy() for x in interpreter.run(self._outputs, inputs, _checked)]


def _checked(node: Node, operands: Sequence[Array]) -> Array:
    if isinstance(node.op, Take):
        extent, indices = operands[0].shape[node.op.axis], operands[1].astype("int64")
        if not ((-extent <= indices) & (indices < extent)).all():
            raise UsageError(f"{node.op.user} gets an index that is out of range.")
    return interpreter.evaluate(node, operands)
