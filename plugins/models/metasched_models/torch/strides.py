"""Making a graph's results depend on its tensors' values alone, and not on their layouts.

Kernels store a tensor as they like, and hand it over contiguous. `as_strided` addresses the memory
that PyTorch would have used, so it gets a copy that is laid out so.
"""

import math
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph.dimensions import inverse
from ..graph.nodes import Unsupported

aten, prims = torch.ops.aten, torch.ops.prims

_READS = (aten.as_strided.default, aten.as_strided_copy.default, prims.as_strided.default)
_WRITES = (aten.as_strided_scatter.default, prims.as_strided_scatter.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_OF_STORAGE = (aten.resize, aten.resize_as, aten.set, aten.sym_stride, aten.sym_storage_offset)


def forget_layouts(graph: Any) -> None:
    # Backwards, so that each finds the views before it as they were.
    for node in reversed(list(graph.nodes)):
        if node.target in _READS:
            _address_a_copy(node, _base(node.args[0]), 3)
        elif node.target in _WRITES:
            _restore_order(node, _address_a_copy(node, node.args[0], 4))
        elif node.target in _RESHAPES:
            node.target, node.args = aten.reshape.default, node.args[:2]
        elif getattr(node.target, "overloadpacket", None) in _OF_STORAGE and node.users:
            raise Unsupported(f"{node.target} depends on how a tensor is stored")


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def _base(node: Any) -> Any:
    while is_view(node):
        node = node.args[0]
    return node


def _address_a_copy(node: Any, base: Any, offset_at: int) -> list[int]:
    """Gives the order of the dimensions of `base` in memory."""
    given, stored = node.args[0].meta["val"], base.meta["val"]
    offset = (*node.args[offset_at:], node.kwargs.get("storage_offset"))[0]
    offset, start = given.storage_offset() if offset is None else offset, stored.storage_offset()
    if node.args[0] is base and offset is start:
        offset = 0
    elif isinstance(offset, int) and isinstance(start, int):
        offset -= start
    elif isinstance(offset, torch.SymInt) or not statically_known_true(start == 0):
        raise Unsupported(f"{node.target} starts at a place in memory that varies")
    order = _memory_order(stored)
    if order is None or given.dtype != stored.dtype or given.is_neg() or given.is_conj():
        raise Unsupported(f"{node.target} addresses memory that is not one tensor's")
    with node.graph.inserting_before(node):
        moved = _call(aten.permute.default, base, order)
        copy = _call(aten.clone.default, moved, memory_format=torch.contiguous_format)
    node.args, node.kwargs = (copy, *node.args[1:offset_at], offset), {}
    return order


def _restore_order(node: Any, order: list[int]) -> None:
    node.meta["val"] = node.args[0].meta["val"]
    with node.graph.inserting_after(node):
        restored = _call(aten.permute.default, node, list(inverse(order)))
    node.replace_all_uses_with(restored, lambda user: user is not restored)


def _memory_order(tensor: Any) -> list[int] | None:
    """None if it has gaps or overlaps."""
    left, order = list(range(tensor.dim())), list[int]()
    while left:
        step = math.prod(tensor.shape[dim] for dim in order)
        fits = (
            dim
            for dim in reversed(left)
            if statically_known_true(tensor.shape[dim] == 1)
            or statically_known_true(tensor.stride(dim) == step)
        )
        if (found := next(fits, None)) is None:
            return [*left, *order] if statically_known_true(tensor.numel() == 0) else None
        left.remove(found)
        order.insert(0, found)
    return order


def _call(target: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    node = x.graph.call_function(target, (x, *args), kwargs)
    node.meta["val"] = target(x.meta["val"], *args, **kwargs)
    return node
