"""Softmax and normalisations. They are spelt out here, and fusion makes each one kernel again."""

from collections.abc import Sequence
from typing import Any

from ...graph.nodes import Node
from ...graph.tensors import apply, by_channel, cast, reduce, widened
from .reductions import average
from .table import Operand, axes_of, converts, filled, operand


def exponentials(x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """Of each row less its peak. Also gives that peak, and their sum."""
    peak = reduce("peak", x, axes)
    raised = apply("exp", apply("sub", x, peak))
    return raised, peak, reduce("sum", raised, axes)


@converts("_softmax softmax.int")
def softmax(x: Node, dim: int, widening: Any, *, dtype: str) -> Node:
    raised, _, total = exponentials(operand(x, dtype), axes_of(x, dim))
    return apply("div", raised, total)


@converts("_safe_softmax")
def safe_softmax(x: Node, dim: int, widening: Any = None, *, dtype: str) -> Node:
    """A row of nothing but -inf gives zeros. Any other has a term of exactly 1."""
    raised, _, total = exponentials(operand(x, dtype), axes_of(x, dim))
    return apply("div", raised, apply("max", total, 1))


@converts("_log_softmax log_softmax.int")
def log_softmax(x: Node, dim: int, widening: Any, *, dtype: str) -> Node:
    rows = operand(x, dtype)
    _, peak, total = exponentials(rows, axes_of(x, dim))
    return apply("sub", apply("sub", rows, peak), apply("log", total))


@converts("native_layer_norm")
def layer_norm_and_statistics(
    x: Node, shape: Sequence[Any], scale: Node | None, bias: Node | None, epsilon: Operand
) -> Any:
    if x.size == 0:
        return NotImplemented
    axes = range(x.rank - len(shape), x.rank)
    middle = average(widened(x), axes)
    centred = apply("sub", widened(x), middle)
    variance = average(apply("mul", centred, centred), axes)
    gain = apply("div", 1, apply("sqrt", apply("add", variance, operand(epsilon, x.dtype))))
    result = apply("mul", centred, gain)
    result = apply("mul", result, cast(scale, result.dtype)) if scale else result
    return apply("add", result, cast(bias, result.dtype)) if bias else result, middle, gain


@converts("layer_norm")
def layer_norm(x: Node, *settings: Any) -> Any:
    results = layer_norm_and_statistics(x, *settings[:4])
    return results if results is NotImplemented else results[0]


@converts("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Node,
    scale: Node | None,
    bias: Node | None,
    middle: Node,
    variance: Node,
    momentum: float,
    epsilon: Operand,
) -> tuple[Node, Node, Node]:
    """As one product and one sum, which fold into the layer before it where they are constant."""
    wide = widened(x)
    exact = "float64" if variance.value is not None else wide.dtype
    spread = apply("sqrt", apply("add", cast(variance, exact), operand(epsilon, exact)))
    gain = apply("div", cast(scale, exact) if scale else 1, spread)
    shift = apply("sub", cast(bias, exact) if bias else 0, apply("mul", cast(middle, exact), gain))
    gain, shift = (by_channel(cast(each, wide.dtype), x) for each in (gain, shift))
    nothing = filled([0], 0, x.dtype)
    return apply("add", apply("mul", wide, gain), shift), nothing, nothing
