"""The order of equal elements in a sort, which PyTorch leaves open."""

from collections.abc import Mapping

import numpy as np

from metasched import Array

from ..graph import interpreter
from ..graph.nodes import Node, Scan, constant, in_order, node, rewrite


def decided_by_ties(graph: Mapping[str, Node], inputs: Mapping[str, Array]) -> set[str]:
    """The outputs that change if, of equal elements, the last comes first."""
    outputs = list(graph.values())
    if not any(map(_ranks, in_order(outputs))):
        return set()

    def rule(old: Node, operands: list[Node]) -> Node:
        if not _ranks(old):
            return node(old.op, operands, old.shape, old.dtype)
        assert isinstance(old.op, Scan)
        (keys,) = interpreter.run([operands[len(old.op.body.following)]], inputs)
        places = np.argsort(keys, kind="stable")[:, ::-1][:, : old.fixed_shape[0]]
        return constant(places.T[..., None], old.dtype)

    ours, others = (interpreter.run(each, inputs) for each in (outputs, rewrite(outputs, rule)))
    results = zip(graph, ours, others, strict=True)
    return {name for name, a, b in results if a.tobytes() != b.tobytes()}


def _ranks(x: Node) -> bool:
    return isinstance(x.op, Scan) and x.op.ranks
