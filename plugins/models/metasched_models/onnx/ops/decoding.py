"""ONNX Runtime's operators for decoders. Heads are (batch, length, heads, width) here."""

import math

import numpy as np

from metasched.sizes import Extent, maximum, minimum

from ...graph import hints
from ...graph.constraints import require_at_most
from ...graph.nodes import Node, Unsupported, constant, is_fixed
from ...graph.symbolic import entries, iota, sizes
from ...graph.tensors import (
    along,
    apply,
    cast,
    concat,
    matmul,
    pad,
    reshape,
    take,
    transpose,
    widened,
)
from . import peer
from .table import CONVERTERS, converts

_BY_HEAD = (0, 2, 1, 3)
_LONGEST_CHECKED_PROMPT = 1024


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
    label: str,
) -> Node:
    """One position stands for a run that starts there. ONNX Runtime makes no use of `scale`."""
    if is_packed_batching:
        raise Unsupported("packed batches are not supported")
    if x.rank == 4:
        heads = transpose(x, _BY_HEAD)
    else:
        width = x.shape[2] // num_heads if rotary_embedding_dim else 2 * cos.shape[1]
        heads = reshape(x, (*x.shape[:2], x.shape[2] // width, width))
    if positions.rank < 2:
        positions = apply("add", reshape(positions, (1, 1)), iota((1, heads.shape[1])))
    turned = int(rotary_embedding_dim or heads.shape[3])
    cos, sin = (take(along(x, 1, slice(turned // 2)), positions, 0, label) for x in (cos, sin))
    rotated = _rotated(heads, cos, sin, interleaved)
    return transpose(rotated, _BY_HEAD) if x.rank == 4 else reshape(rotated, x.shape)


def _rotated(heads: Node, cos: Node, sin: Node, interleaved: int) -> Node:
    """`cos` and `sin` are (batch, length, pairs). What lies beyond those pairs is kept."""
    turned = 2 * int(cos.shape[2])
    cos, sin = (widened(reshape(x, (*x.shape[:2], 1, x.shape[2]))) for x in (cos, sin))
    cuts = [slice(turned // 2), slice(turned // 2, turned)]
    cuts = [slice(0, turned, 2), slice(1, turned, 2)] if interleaved else cuts
    real, imaginary = (widened(along(heads, 3, cut)) for cut in cuts)
    parts = [
        apply("sub", apply("mul", real, cos), apply("mul", imaginary, sin)),
        apply("add", apply("mul", imaginary, cos), apply("mul", real, sin)),
    ]
    if interleaved:
        pairs = concat([reshape(part, (*part.shape, 1)) for part in parts], 4)
        parts = [reshape(pairs, (*heads.shape[:3], turned))]
    return concat([*(cast(x, heads.dtype) for x in parts), along(heads, 3, slice(turned, None))], 3)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    q: Node,
    k: Node | None,
    v: Node | None,
    past_k: Node | None,
    past_v: Node | None,
    last: Node,
    total: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    outputs: int,
    label: str,
) -> tuple[Node, Node, Node]:
    """`last` has the place of each sequence's last token, and the new tokens end there."""
    if smooth_softmax > 0:
        raise Unsupported("a smooth softmax is not supported")
    batch, length, _ = q.shape
    q, k, v = _by_head(q, k, v, num_heads, kv_num_heads)
    before = past_k.shape[2] if past_k else 0
    longest, nothing = _total_length(total, before + length, label)
    # Only a first prompt, or a single token, may end before the query does.
    style = peer.windows(q.dtype, has_softcap=bool(softcap), outputs=outputs)
    least = minimum(length - 1, (longest - length) * length)
    hints.is_length(last, least if style.defines_padding else length - 1, longest - 1)
    room, last = maximum(longest, before), reshape(cast(last, "int64"), (batch, 1))
    # A first prompt starts at 0 even where it is padded.
    is_first = apply("equal", apply("add", nothing, longest), length)
    start = apply("where", is_first, 0, apply("sub", last, length - 1))
    places = apply("add", start, iota((1, length)))
    if do_rotary and cos and sin:
        if positions:
            first = along(along(positions, 0, slice(1)), 1, slice(1))
            positions = apply("where", is_first, apply("add", first, places), positions)
        cos, sin = (take(table, positions or places, 0, label) for table in (cos, sin))
        q, k = (_rotated(x, cos, sin, rotary_interleaved) for x in (q, k))
    keys, values = (_written(old, new, start, room) for old, new in ((past_k, k), (past_v, v)))

    def grouped(x: Node, heads: Extent) -> Node:
        return widened(reshape(x, (x.shape[0], heads, x.shape[1] // heads, *x.shape[2:])))

    queries = grouped(transpose(q, _BY_HEAD), kv_num_heads)
    scores = matmul(queries, transpose(grouped(keys, kv_num_heads), (0, 1, 2, 4, 3)))
    scores = apply("mul", scores, scale or 1 / math.sqrt(int(q.shape[3])))
    if softcap:
        scores = apply("mul", apply("tanh", apply("div", scores, softcap)), softcap)
    if bias:
        bias = pad(bias, (0,) * 4, (0, 0, 0, room - bias.shape[3]))
        scores = apply("add", scores, grouped(bias, 1 if bias.shape[1] == 1 else kv_num_heads))
    ages = apply("sub", reshape(places, (batch, 1, 1, length, 1)), iota((room,)))
    is_real = apply("less_equal", iota((room,)), reshape(last, (batch, 1, 1, 1, 1)))
    is_seen = apply("and", apply("less_equal", 0, ages), is_real)
    sees_any = None
    if local_window_size >= 0:
        window = local_window_size + style.extra_keys
        if not is_fixed([before]) or window <= _LONGEST_CHECKED_PROMPT:
            hints.worth_checking((longest if is_fixed([before]) else before) - window - 1)
        ends = apply("min", places, last) if style.stop_at_padding else places
        firsts = reshape(apply("sub", ends, window - 1), (batch, 1, 1, length, 1))
        is_seen = apply("and", is_seen, apply("less_equal", firsts, iota((room,))))
        newest = reshape(apply("min", places, last), firsts.shape)
        sees_any = apply("less_equal", firsts, newest)
    scores = apply("where", is_seen, scores, float(np.finfo(scores.dtype).min))
    mixed = matmul(CONVERTERS["Softmax"](scores, opset=13), grouped(values, kv_num_heads))
    mixed = apply("where", sees_any, mixed, 0) if sees_any else mixed
    result = transpose(cast(mixed, q.dtype), (0, 3, 1, 2, 4))
    return reshape(result, (batch, length, num_heads * v.shape[3])), keys, values


def _by_head(q: Node, k: Node | None, v: Node | None, heads: int, shared: int) -> list[Node]:
    def split(x: Node, count: int) -> Node:
        return reshape(x, (*x.shape[:2], count, x.shape[2] // count))

    if k and v:
        return [split(q, heads), split(k, shared), split(v, shared)]
    cuts = slice(heads), slice(heads, heads + shared), slice(heads + shared, None)
    return [along(split(q, heads + 2 * shared), 2, cut) for cut in cuts]


def _total_length(total: Node, usual: Extent, label: str) -> tuple[Extent, Node]:
    """As a size, and a zero. If an input decides it, that zero exists only where it is `usual`."""
    zero = constant([[0]], "int64")
    if (known := entries(total)) is not None:
        return known.reshape(-1)[0], zero
    hints.is_length(total, usual, usual)
    gap = apply("abs", apply("sub", reshape(cast(total, "int64"), (1,)), sizes(usual)))
    user = f"{label}, whose total length has to be that of the past and the query,"
    return usual, take(zero, gap, 0, user)


def _written(old: Node | None, new: Node, start: Node, room: Extent) -> Node:
    """The cache (batch, heads, room, width): `old` up to `start`, then `new`, and then zeros."""
    batch, length, heads, width = new.shape
    require_at_most(length, room)
    offsets = apply("sub", iota((1, room)), start)
    within = apply("max", apply("min", offsets, length - 1), 0)
    rows = apply("add", iota((batch, 1), step=length), within)
    added = transpose(take(reshape(new, (batch * length, heads, width)), rows, 0), _BY_HEAD)
    offsets = reshape(offsets, (batch, 1, room, 1))
    added = apply("where", apply("less", offsets, length), added, 0)
    if old is None:
        return added
    kept = pad(old, (0,) * 4, (0, 0, room - old.shape[2], 0))
    return apply("where", apply("less", offsets, 0), kept, added)
