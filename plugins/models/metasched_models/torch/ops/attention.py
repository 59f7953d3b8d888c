"""Attention, forward and backward. A row that is wholly masked gives zeros."""

import math
from typing import Any

from ...graph.nodes import Node, Unsupported
from ...graph.symbolic import grid
from ...graph.tensors import apply, cast, matmul, move_axis, reduce, reshape, widened
from .normalising import exponentials
from .table import Operand, converts, operand, typed, unrounded


@converts("scaled_dot_product_attention")
def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Operand | None,
    enable_gqa: bool,
) -> Any:
    if dropout:
        return NotImplemented
    return _attend(v, _scores(q, k, mask, is_causal, scale, enable_gqa), enable_gqa)[0]


@converts("_scaled_dot_product_flash_attention_for_cpu")
def attention_and_totals(
    q: Node, k: Node, v: Node, dropout: float, is_causal: bool, *, attn_mask: Any, scale: Any
) -> tuple[Node, Node]:
    if dropout:
        raise Unsupported("random numbers are not supported")
    return _attend(v, _scores(q, k, attn_mask, is_causal, scale, True), True)


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(
    gradient: Node,
    q: Node,
    k: Node,
    v: Node,
    result: Node,
    totals: Node,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Node | None,
    scale: Operand | None,
) -> tuple[Node, Node, Node]:
    """The weights are computed again, from the logarithms of their rows' totals."""
    scores = _scores(q, k, attn_mask, is_causal, scale, True)
    weights = apply("exp", apply("sub", scores, reshape(totals, (*totals.shape, 1))))
    along_result = reduce("sum", apply("mul", widened(gradient), widened(result)), [-1])
    of_weights = _product(gradient, _swapped(v), True)
    of_scores = apply("mul", weights, apply("sub", of_weights, along_result))
    of_scores = cast(apply("mul", of_scores, _scale(q, scale)), q.dtype)
    return (
        _product(of_scores, k, True),
        matmul(_swapped(_stacked(of_scores, k)), _stacked(q, k)),
        matmul(_swapped(_stacked(cast(weights, v.dtype), v)), _stacked(gradient, v)),
    )


def _scale(q: Node, given: Operand | None) -> Node:
    usual = apply("div", 1, apply("sqrt", typed(q.shape[-1], "float64")))
    return operand(usual if given is None else given, q.dtype)


def _scores(
    q: Node, k: Node, mask: Node | None, is_causal: bool, scale: Operand | None, is_grouped: bool
) -> Node:
    factor = _scale(q, scale)
    if factor.dtype == q.dtype:  # There are fewer queries than scores, but they must not round.
        scores = _product(apply("mul", q, factor), _swapped(k), is_grouped)
    else:
        scores = apply("mul", _product(q, _swapped(k), is_grouped), factor)
    if mask is not None:
        if not mask.is_float:
            mask = apply("where", mask, typed(0, scores.dtype), -math.inf, dtype=scores.dtype)
        scores = apply("add", scores, typed(mask, scores.dtype))
    if is_causal:
        scores = apply("where", apply("less", *grid(scores.shape[-2:])), -math.inf, scores)
    return scores


def _attend(v: Node, scores: Node, is_grouped: bool) -> tuple[Node, Node]:
    raised, peak, total = exponentials(scores, [-1])
    # Any row that is not wholly masked has a term of exactly 1.
    weights = apply("div", raised, apply("max", total, 1))
    logarithms = apply(
        "where", apply("equal", total, 0), 0, apply("add", peak, apply("log", total))
    )
    result = _product(cast(weights, v.dtype), v, is_grouped)
    return result, reshape(logarithms, scores.shape[:-1])


def _swapped(x: Node) -> Node:
    return move_axis(x, -1, -2)


def _stacked(a: Node, b: Node) -> Node:
    """The heads of `a` that share one of `b` become rows of one matrix, so `b` is not copied."""
    *batch, heads, rows, depth = a.shape
    return reshape(a, (*batch, b.shape[-3], heads // b.shape[-3] * rows, depth))


def _product(a: Node, b: Node, is_grouped: bool) -> Node:
    if not is_grouped:
        return unrounded(matmul(a, b))
    stacked = unrounded(matmul(_stacked(a, b), b))
    return reshape(stacked, (*stacked.shape[:-3], *a.shape[-3:-1], b.shape[-1]))
