"""A graph for a GPU is read and judged on the processor.

The check tries inputs that may be invalid, and on a GPU one bad index would end the caller's
context. Only an operator that the processor lacks visits the GPU.
"""

import contextlib
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .ops import DEFINITIONS, name_of

CPU = torch.device("cpu")


def gpu_of(node: Any) -> Any:
    """That of its value, or else None."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val")))
    return next((x.device for x in tensors if x.is_cuda), None)


def moved(values: Any, device: Any) -> Any:
    """With all tensors there, and with it in place of any other device."""
    tensors = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), values)
    return pytree.tree_map_only(torch.device, lambda _: device, tensors)


def run_on_host(call: Any, args: Any, kwargs: Any) -> Any:
    if (gpu := gpu_of(call)) is None:
        return call.target(*args, **kwargs)
    args, kwargs = moved((args, kwargs), CPU)
    if getattr(call.target, "namespace", "aten") in ("aten", "prims", "higher_order"):
        with contextlib.suppress(NotImplementedError):
            return call.target(*args, **kwargs)
    definition = DEFINITIONS.get(name_of(call.target))
    if definition and (result := definition(*args, **kwargs)) is not NotImplemented:
        return result
    args, kwargs = moved((args, kwargs), gpu)
    with torch.random.fork_rng([gpu]), torch.autocast("cuda", enabled=False):
        return moved(call.target(*args, **kwargs), CPU)
