"""Comparing our reading of an ONNX model with ONNX Runtime's, one node at a time.

Each node gets ONNX Runtime's own values of its inputs. So a difference is that node's alone, and
what ONNX Runtime itself computes coarsely does not count against the nodes after it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import onnx

from metasched import Array
from metasched.backends import Argument

from ..check import noise
from ..check.verdicts import Audit, amount
from ..graph import interpreter
from ..graph.constraints import Constraints
from ..graph.nodes import Input, Node, in_order, node
from ..passes.halves import with_wide_intermediates
from ..passes.rounding import is_rounding
from .importer import Importer, describe, first_scope, import_graph, needed_nodes

if TYPE_CHECKING:
    from .file import OnnxFile

_SHARE_OF_A_NODE = 1 / 16
"""Of the whole model's tolerance, since small faults in many nodes add up."""
_SHARE_OF_TIES = 0.01

Values = Mapping[str, Array]


def audit(source: "OnnxFile", example: Values, tolerance: float) -> Audit:
    """Raises `UsageError`."""
    inputs = {declared.name: example[declared.name] for declared in source.inputs}
    arguments = [Argument(x.name, x.dtype, inputs[x.name].shape) for x in source.inputs]
    with Constraints([]).collecting():
        outputs, _ = import_graph(source, arguments)
        protos, needed = needed_nodes(source.proto.graph.node, outputs)
        importer, scope = Importer(source), first_scope(source, arguments)
        graphs: list[tuple[onnx.NodeProto, dict[str, Node]]] = []
        for proto in protos:
            names = [name for name in proto.output if name in needed]
            importer.run([proto], scope, names)
            results = {k: x for k in names if isinstance(x := scope[k], Node)}
            graphs += [(proto, _widened(results))] * (proto.op_type != "Constant")
            for name, x in results.items():
                if not x.is_weight:
                    scope[name] = node(Input(name), [], x.shape, x.dtype)
    names = [name for _, graph in graphs for name in graph]
    declared = [value for value in source.proto.graph.input if value.name in inputs]
    exposed = source.excerpt(protos, declared, names)
    values = inputs | dict(zip(names, exposed.run(inputs), strict=True))
    misread = {
        proto.output[0]: f"{describe(proto)}: {reason}"
        for proto, graph in graphs
        if (reason := _difference(proto, graph, values, tolerance * _SHARE_OF_A_NODE))
    }
    whole = _widened(outputs)
    return Audit(misread, noise.Rounding(whole, inputs, tolerance).precise)


def _widened(graph: Mapping[str, Node]) -> dict[str, Node]:
    nodes = with_wide_intermediates(list(graph.values()), multiplies_halves=False)
    return dict(zip(graph, nodes, strict=True))


def _is_a_tie_apart(result: Node, ours: Array, theirs: Array) -> bool:
    """For a node that quantises, where the last bit of a float can become a whole step."""
    rounds = not result.is_float and any(map(is_rounding, in_order([result])))
    if not rounds or ours.shape != theirs.shape:
        return False
    steps = np.abs(ours.astype("int64") - theirs)
    return bool(steps.max(initial=0) <= 1 and steps.sum() <= 1 + _SHARE_OF_TIES * steps.size)


def _difference(
    proto: onnx.NodeProto, graph: Mapping[str, Node], values: Values, tolerance: float
) -> str | None:
    attributes = {attribute.name: attribute.i for attribute in proto.attribute}
    for name, ours in zip(graph, interpreter.run(list(graph.values()), values), strict=True):
        theirs = values[name]
        if proto.op_type == "TopK" and not attributes.get("sorted", 1):  # Any order is right.
            ours, theirs = (np.sort(x, attributes.get("axis", -1)) for x in (ours, theirs))
        if _is_a_tie_apart(graph[name], ours, theirs):
            continue
        if noise.distance(ours, theirs) > noise.floor(ours, tolerance):
            rounding = noise.Rounding({name: graph[name]}, values, tolerance)
            if ours.shape != theirs.shape or not rounding.explains_framework(name, values[name]):
                return f"metasched's result differs from ONNX Runtime's {amount(ours, theirs)}"
    return None
