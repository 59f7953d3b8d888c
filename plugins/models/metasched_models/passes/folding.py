"""Folding constant scales and shifts, such as a batch norm's, into the layer before them.

    (x @ w + b) * s + t    ->    x @ (w * s) + (b * s + t)
    sum(x) / n             ->    sum(x) * (1 / n)

That changes last bits, so it is left undone where those could decide a rounding or a comparison.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from metasched import Array

from ..graph.nodes import Conv, Map, MatMul, Node, Pool, Reduce, constant, in_order, node, rewrite
from ..graph.tensors import apply
from .last_bits import feeding_steps

_Layer = tuple[Node, Array | None]
"""A product with constant weights, and its bias."""

_MOST_CANCELLED = 1024


def fold_scales(outputs: Sequence[Node]) -> list[Node]:
    uses = Counter([*outputs, *(x for each in in_order(outputs) for x in each.inputs)])
    layers: dict[Node, _Layer] = {}  # By their new nodes, those that have only one use.
    exact = feeding_steps(outputs)

    def rule(old: Node, inputs: list[Node]) -> Node:
        if old in exact:
            return node(old.op, inputs, old.shape, old.dtype)
        if reciprocal := _reciprocal_of_count(old, inputs):
            return apply("mul", inputs[0], reciprocal)
        layer: _Layer | None = None
        if isinstance(old.op, MatMul | Conv) and inputs[1].value is not None:
            layer = node(old.op, inputs, old.shape, old.dtype), None
        elif step := _channelwise(old, inputs):
            source, function, amount = step
            layer = _folded(*layers[source], function, amount) if source in layers else None
        # Narrower weights could overflow.
        if layer is None or {old.dtype, layer[0].inputs[1].dtype} != {"float32"}:
            return node(old.op, inputs, old.shape, old.dtype)
        product, bias = layer
        new = product if bias is None else apply("add", product, constant(bias))
        if uses[old] == 1:
            layers[new] = layer
        return new

    return rewrite(outputs, rule)


def _reciprocal_of_count(old: Node, inputs: list[Node]) -> Node | None:
    if old.op != Map("div") or not old.is_float or not isinstance(inputs[0].op, Reduce | Pool):
        return None
    count = inputs[1].value
    is_tame = count is not None and ((count >= 1) & (count < 2.0**64)).all()
    return constant(1 / count.astype("f8"), old.dtype) if count is not None and is_tame else None


def _channelwise(old: Node, inputs: list[Node]) -> tuple[Node, str, Array] | None:
    """As (x, function, c), arithmetic with a constant that varies along the last axis alone."""
    if not isinstance(old.op, Map) or old.op.function not in ("add", "sub", "mul", "div"):
        return None
    is_swapped = old.op.function in ("add", "mul") and inputs[0].value is not None
    x, other = inputs[::-1] if is_swapped else inputs
    if other.value is None or x.shape != old.shape or other.size != other.shape[-1]:
        return None
    is_tame = np.isfinite(other.value).all() and (old.op.function != "div" or other.value.all())
    return (x, old.op.function, other.value.reshape(-1).astype(old.dtype)) if is_tame else None


def _folded(product: Node, bias: Array | None, function: str, amount: Array) -> _Layer | None:
    if function in ("add", "sub"):
        shift = amount if function == "add" else -amount
        if bias is None:
            return product, shift
        # Adding a large number and taking it away again is a way to round.
        is_lost = np.abs(bias) / _MOST_CANCELLED > np.maximum(np.abs(bias + shift), 1)
        return None if is_lost.any() else (product, bias + shift)
    scale = np.multiply if function == "mul" else np.divide
    data, weights = product.inputs
    assert weights.value is not None
    try:
        with np.errstate(over="raise"):
            operands = data, constant(scale(weights.value, amount))
            scaled = node(product.op, operands, product.shape, product.dtype)
            return scaled, None if bias is None else scale(bias, amount)
    except FloatingPointError:
        return None
