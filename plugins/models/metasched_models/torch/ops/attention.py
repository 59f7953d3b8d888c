"""Attention, forward and backward. A row that is wholly masked gives zeros."""

import math
from typing import Any

from ...graph.nodes import Node, Unsupported
from ...graph.pairs import has_few_rows
from ...graph.symbolic import grid
from ...graph.tensors import apply, cast, matmul, move_axis, reduce, reshape, widened
from .normalising import exponentials
from .table import Operand, converts, operand, typed, unrounded, without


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
        _of_shared(of_scores, q, k),
        _of_shared(cast(weights, v.dtype), gradient, v),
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


def _by_groups(a: Node, b: Node) -> Node:
    """The heads of `a` that share one of `b` get a dimension of their own, so `b` is not copied."""
    return reshape(a, (*a.shape[:-3], b.shape[-3], a.shape[-3] // b.shape[-3], *a.shape[-2:]))


def _product(a: Node, b: Node, is_grouped: bool) -> Node:
    if not is_grouped or a.shape[-3] == b.shape[-3]:
        return unrounded(matmul(a, b))
    left, right = _by_groups(a, b), _by_groups(b, b)
    if has_few_rows(a):  # As rows of one matrix, the heads share their loads of `b`.
        left, right = reshape(a, (*left.shape[:-3], -1, a.shape[-1])), b
    whole = unrounded(matmul(left, right))
    return reshape(whole, (*whole.shape[: b.rank - right.rank - 3], *a.shape[-3:-1], b.shape[-1]))


def _of_shared(weights: Node, x: Node, shared: Node) -> Node:
    """The gradient of keys or values, summed over the heads that share them."""
    if x.shape[-3] == shared.shape[-3]:
        return matmul(_swapped(weights), x)
    each = matmul(_swapped(_by_groups(weights, shared)), _by_groups(x, shared))
    return without(reduce("sum", unrounded(each), [-3]), [each.rank - 3])
