"""Keeping tensors of pairs from being saved for the backward graph, which can fuse them anew."""

from typing import Any

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from metasched import backends

from .boundary import hint, is_view

aten = torch.ops.aten

_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1, aten._euclidean_dist: 0}
"""With the position of each one's left operand."""
_EXTREMES = {aten.amax, aten.amin, aten.aminmax, aten.max, aten.min}
_MASKS = {aten.ones, aten.zeros, aten.full, aten.tril, aten.triu, aten.bitwise_not}
"""From nothing but numbers, these make a constant."""
_LIGHT = {
    *(aten._softmax, aten._safe_softmax, aten._log_softmax, aten._unsafe_view, aten._to_copy),
    *(aten.masked_fill, aten.where, aten.sum, aten.mean, aten.linalg_vector_norm),
}


def recompute_pairs(joint: Any, results: int) -> None:
    """Marks what is cheaply made from far smaller tensors. The first outputs are the forward's."""
    outputs = set(torch.utils._pytree.tree_leaves(joint.graph.output_node().args)[:results])
    sources: dict[Node, int] = {}
    for node in joint.graph.nodes:
        value = node.meta.get("val")
        if not torch.is_tensor(value):
            continue
        size = sources[node] = hint(value.numel()) or 1
        if node.op != "call_function" or node in outputs:
            continue
        source = max((sources.get(x, 1) for x in node.all_input_nodes), default=1)
        if is_view(node) or (source == 1 and _operator(node) in _MASKS):
            sources[node] = min(size, source)
        depth = _depth(node) if value.dtype in (torch.float32, torch.bool) else None
        if _is_matched(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif depth is not None and backends.is_worth_repeating(size, source, depth):
            sources[node] = source
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _is_matched(node: Node) -> bool:
    """The gradient of an extreme finds it by its bits, which another kernel may not repeat."""
    users = {_operator(user) for user in node.users}
    return aten.eq in users and not users.isdisjoint(_EXTREMES)


def _depth(node: Node) -> int | None:
    """The terms of each element. None for an operator that is not fused with its readers."""
    if (operator := _operator(node)) in _PRODUCTS:
        return hint(node.args[_PRODUCTS[operator]].meta["val"].shape[-1]) or 1
    tags = set(getattr(node.target, "tags", ()))
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return 1 if is_pointwise or operator in _LIGHT or is_view(node) else None


def _operator(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
