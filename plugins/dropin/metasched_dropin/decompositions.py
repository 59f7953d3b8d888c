"""Operators that are spelt out before the forward and the backward graph are parted."""

from typing import Any

import torch

aten = torch.ops.aten

_MEAN, _MAX = 1, 2


def _dropout(x: Any, share: float, is_training: bool | None) -> Any:
    """The mask does not depend on `x`, so PyTorch can draw all of a graph's at its start."""
    if is_training is False or not 0 < share < 1 or x.device.type not in ("cpu", "cuda"):
        return NotImplemented
    blank = torch.empty(x.shape, dtype=torch.bool, device=x.device)
    mask = torch.ops.aten.bernoulli.p(blank, 1 - share)
    return x * mask * (1 / (1 - share)), mask


def _bags_gradient(
    gradient: Any,
    ids: Any,
    offsets: Any,
    saved_bags: Any,
    saved_counts: Any,
    saved_winners: Any,
    rows: Any,
    is_scaled: bool,
    mode: int,
    is_sparse: bool,
    weights: Any,
    padding: int = -1,
) -> Any:
    """From the offsets alone, so that the forward graph need save nothing."""
    if is_scaled or is_sparse or mode == _MAX:
        return NotImplemented
    count = len(gradient)
    steps = offsets.new_zeros(ids.numel() + 1).index_add(
        0, offsets[1:], torch.ones_like(offsets[1:])
    )
    bags = steps[:-1].cumsum(0)  # Past a last offset, that is a bag which does not exist.
    is_real = (ids != padding) & (bags < count)
    bags = bags.clamp(max=count - 1)
    if mode == _MEAN:
        sizes = gradient.new_zeros(count).index_add(0, bags, is_real.to(gradient.dtype))
        gradient = gradient / sizes.clamp(min=1)[:, None]
    terms = gradient.index_select(0, bags)
    terms = torch.where(is_real[:, None], terms if weights is None else terms * weights[:, None], 0)
    return gradient.new_zeros(rows, gradient.shape[1]).index_add(0, ids, terms)


DECOMPOSITIONS = {
    aten.native_dropout.default: _dropout,
    aten._embedding_bag_backward.default: _bags_gradient,
}
