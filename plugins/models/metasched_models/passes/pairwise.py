"""Rewrites after which a tensor of pairs is read only by sums along one axis, so need not exist."""

from collections.abc import Sequence

from ..graph.nodes import Map, MatMul, Node, Reduce, node, nominal, rewrite
from ..graph.pairs import Pairs, is_shifted
from ..graph.tensors import apply, matmul, reduce


def with_pairs_only_summed(outputs: Sequence[Node], *, has_halves: bool) -> list[Node]:
    pairs = Pairs(outputs, has_halves=has_halves)

    def rule(old: Node, inputs: list[Node]) -> Node:
        is_over_pairs = old not in pairs and old.inputs[0] in pairs
        if is_over_pairs and isinstance(old.op, Reduce) and len(old.op.axes) > 1:
            return _by_rows(old.op, inputs[0])
        if is_over_pairs and isinstance(old.op, MatMul) and (found := _replacing_rows(*inputs)):
            return found
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule) if pairs.sums else list(outputs)


def _by_rows(op: Reduce, x: Node) -> Node:
    """The longest axis first, which leaves the others to be cut into tiles."""
    longest = max(reversed(op.axes), key=lambda axis: nominal(x.shape[axis]))
    return reduce(op.reducer, reduce(op.reducer, x, [longest]), op.axes)


def _replacing_rows(weights: Node, values: Node) -> Node | None:
    """`where(isnan(softmax), 0, softmax) @ values`, as exporters write a safe softmax.

    A softmax's row is NaN all over or nowhere, so the result's rows can be replaced instead.
    """
    if weights.op != Map("where"):
        return None
    test, zero, softmax = weights.inputs
    is_zero = zero.value is not None and not zero.value.any()
    if not is_zero or (test.op, test.inputs) != (Map("isnan"), (softmax,)):
        return None
    raised, total = softmax.inputs if softmax.op == Map("div") else (softmax, softmax)
    last = softmax.rank - 1
    is_total = (total.op, total.inputs) == (Reduce("sum", (last,)), (raised,))
    if not is_total or raised.op != Map("exp") or not is_shifted(raised.inputs[0]):
        return None
    product = matmul(softmax, values)
    nothing = reduce("sum", apply("mul", values, 0), [-2])  # It keeps a NaN among the values.
    return apply("where", apply("less", 0, total), product, nothing)
