"""ONNX Runtime's attention operators. Within them, tensors are (batch, heads, length, width)."""

import math
from collections.abc import Sequence

import numpy as np

from metasched.sizes import Extent

from ...graph import hints
from ...graph.nodes import Node, Unsupported
from ...graph.symbolic import iota
from ...graph.tensors import along, apply, concat, matmul, reshape, transpose
from .table import CONVERTERS, converts

_MASKED = -10000.0


@converts("com.microsoft.Attention")
def attention(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    scores_bias: Node | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _MASKED,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Node, Node]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("rotary embeddings and a shared cache are not supported")
    widths = qkv_hidden_sizes or [int(weights.shape[1]) // 3] * 3
    q, k, v = (
        _by_head(_biased(matmul(x, along(weights, 1, cut)), bias, cut), num_heads)
        for cut in _cuts(widths)
    )
    earlier = past.shape[3] if past else 0
    if past:
        before = (reshape(along(past, 0, slice(n, n + 1)), past.shape[1:]) for n in (0, 1))
        k, v = (concat(pair, 2) for pair in zip(before, (k, v), strict=True))
    causal = earlier if unidirectional else None
    result = _attended(q, k, v, mask, scores_bias, scale, mask_filter_value, causal)
    present = [reshape(each, (1, *each.shape)) for each in (k, v)]
    return result, concat(present, 0) if k.shape == v.shape else present[0]


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Node,
    k: Node | None = None,
    v: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    scores_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _MASKED,
) -> tuple[Node, Node, Node]:
    if k is None or v is None or q.rank != 3:
        raise Unsupported("packed queries, keys and values are not supported")
    widths = [int(x.shape[2]) if x.rank == 3 else num_heads * int(x.shape[3]) for x in (q, k, v)]
    q, k, v = (
        _by_head(_biased(x, bias, cut), num_heads) if x.rank == 3 else x
        for x, cut in zip((q, k, v), _cuts(widths), strict=True)
    )
    earlier = past_key.shape[2] if past_key and past_value else 0
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    causal = earlier if unidirectional else None
    return _attended(q, k, v, mask, scores_bias, scale, mask_filter_value, causal), k, v


def _cuts(widths: Sequence[int]) -> list[slice]:
    return [slice(sum(widths[:n]), sum(widths[: n + 1])) for n in range(len(widths))]


def _biased(x: Node, bias: Node | None, cut: slice) -> Node:
    return apply("add", x, along(bias, 0, cut)) if bias else x


def _by_head(x: Node, heads: int) -> Node:
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _attended(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    bias: Node | None,
    scale: float,
    masked: float,
    causal_after: "Extent | None",
) -> Node:
    """If it is causal, the first query sees `causal_after` keys and its own."""
    batch, heads, length, width = q.shape
    total = k.shape[2]
    scores = matmul(q, transpose(k, (0, 1, 3, 2)))
    scores = apply("mul", scores, scale or 1 / math.sqrt(int(width)))
    scores = apply("add", scores, bias) if bias else scores
    if mask:
        scores = apply("where", _is_seen(mask, k), scores, apply("add", scores, masked))
    if causal_after is not None:
        is_past = apply("less_equal", iota((total,)), iota((length, 1), causal_after))
        if total != causal_after + length:  # ONNX Runtime lets the last query see every key.
            is_past = apply("or", is_past, apply("equal", iota((length, 1), 1 - length), 0))
        scores = apply("where", is_past, scores, float(np.finfo(scores.dtype).min))
    result = transpose(matmul(CONVERTERS["Softmax"](scores, opset=13), v), (0, 2, 1, 3))
    return reshape(result, (batch, length, heads * v.shape[3]))


def _is_seen(mask: Node, k: Node) -> Node:
    """A mask has a flag for each key, or each sequence's end, or all ends and then all starts."""
    batch, _, total, _ = k.shape
    if mask.rank in (2, 3):
        rows = mask.shape[1] if mask.rank == 3 else 1
        return apply("less", 0, reshape(mask, (mask.shape[0], 1, rows, mask.shape[-1])))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Unsupported(f"a mask of the shape {list(mask.shape)} is not supported")
    hints.is_length(mask, 1, total)
    places, limits = iota((total,), dtype=mask.dtype), reshape(mask, (mask.shape[0], 1, 1, 1))
    if mask.shape == (batch,):
        return apply("less", places, limits)
    ends, starts = along(limits, 0, slice(batch)), along(limits, 0, slice(batch, None))
    return apply("and", apply("less", places, ends), apply("less_equal", starts, places))
