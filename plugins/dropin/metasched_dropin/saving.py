"""Which tensors a forward graph saves for its backward graph, and in which layout."""

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from .boundary import is_view
from .recomputing import recompute_pairs

aten = torch.ops.aten


def partition(
    joint: Any, inputs: Any, *, num_fwd_outputs: int, budget: float, **options: Any
) -> tuple[Any, Any]:
    """Only these two graphs see a saved tensor, so images stay channels-last, as in kernels."""
    recompute_pairs(joint, num_fwd_outputs)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
        )
    outputs = forward.graph.output_node().args[0]
    saved = _images(forward.graph).intersection(outputs[num_fwd_outputs:])
    saved -= {_base(x) for x in outputs if isinstance(x, Node) and is_view(x)}
    saved -= set(outputs[:num_fwd_outputs])
    taken = {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    for node in (x for x in forward.graph.nodes if x in saved and x.name in taken):
        _restore_layout(taken[node.name], last=list(taken.values())[-1])
        node.meta["val"] = taken[node.name].meta["val"] = _channels_last(node.meta["val"])
    backward.recompile()
    return forward, backward


def _restore_layout(given: Node, last: Node) -> None:
    """PyTorch's operators count on the strides that they were traced with. Ours need no copy."""
    with given.graph.inserting_after(last):
        layout = {"memory_format": torch.contiguous_format}
        copy = given.graph.call_function(aten.clone.default, (given,), layout)
    copy.meta["val"] = given.meta["val"]
    given.replace_all_uses_with(copy, lambda user: user is not copy)


def _images(graph: Any) -> set[Node]:
    """The results of convolutions, and what is made of them without a view."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_made_of = not found.isdisjoint(node.all_input_nodes) and not is_view(node)
        if is_made_of or node.target is aten.convolution.default:
            found.add(node)
    return {x for x in found if _is_plain_image(x.meta.get("val"))}


def _is_plain_image(value: Any) -> bool:
    is_image = torch.is_tensor(value) and value.layout == torch.strided and value.dim() == 4
    return bool(is_image and is_contiguous_or_false(value))


def _base(node: Node) -> Node:
    return _base(node.args[0]) if is_view(node) else node


def _channels_last(value: Any) -> Any:
    with value.fake_mode, value.fake_mode.shape_env.suppress_guards():
        return value.new_empty([value.shape[dim] for dim in (0, 2, 3, 1)]).permute(0, 3, 1, 2)
