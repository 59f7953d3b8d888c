"""The nodes that round floats to integers or to bfloat16.

There a difference in the last bit can become a whole step, and the steps add up along the model. So
each such result is stored, where the check can look at it and put the reference's in its place.
"""

from ..graph.nodes import Map, Node, Transpose


def is_rounding(node: Node) -> bool:
    return node.op in (Map("quantise"), Map("narrow"))


def is_relabelling(node: Node) -> bool:
    """Whether it has just the elements of its input, and keeps which is the greater."""
    return isinstance(node.op, Transpose) or node.op == Map("flip")


def holds_rounding(node: Node) -> bool:
    while is_relabelling(node):
        (node,) = node.inputs
    return is_rounding(node)
