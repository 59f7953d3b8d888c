"""Updates in place that torch.export does not follow: of attributes, and through aliases."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind


@dataclass(frozen=True)
class _Stored:
    """A buffer or a parameter."""

    name: str
    node: Any
    home: dict[str, Any]

    @property
    def tensor(self) -> Any:
        return self.home[self.name]


def constants_to_buffers(exported: Any) -> None:
    """PyTorch follows updates of a buffer, but not of a tensor that is a plain attribute."""
    for spec in exported.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False


def aliases_to_views(exported: Any) -> None:
    """Nor does it follow those of buffers that share memory. Each becomes a view of the whole."""
    graph = exported.graph
    for group in _by_memory(_stored(exported, InputKind.BUFFER)):
        whole = next((each for each in group if _fills_its_memory(each.tensor)), None)
        for part in group:
            if whole is None or part is whole or part.tensor.dtype != whole.tensor.dtype:
                continue
            layout = part.tensor.shape, part.tensor.stride(), part.tensor.storage_offset()
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                view = graph.call_function(torch.ops.aten.as_strided.default, (whole.node, *layout))
            view.meta["val"] = part.node.meta["val"]
            part.node.replace_all_uses_with(view)
            part.home[part.name] = part.tensor.clone()
    exported.graph_module.recompile()


def _fills_its_memory(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes())


def separate_overlaps(exported: Any) -> list[tuple[str, str]]:
    """Those that `aliases_to_views` leaves. A copy serves as well, unless either is updated."""
    used = (x for x in _stored(exported, InputKind.BUFFER, InputKind.PARAMETER) if x.node.users)
    pairs = [
        (a, b)
        for group in _by_memory(used)
        for a, b in itertools.permutations(group, 2)
        if np.shares_memory(_bits(a.tensor), _bits(b.tensor))
    ]
    for each, _ in pairs:
        each.home[each.name] = copy.deepcopy(each.tensor)
    return [(a.name, b.name) for a, b in pairs]


def _by_memory(tensors: Iterable[_Stored]) -> Iterable[list[_Stored]]:
    groups = defaultdict(list)
    for each in tensors:
        groups[each.tensor.untyped_storage().data_ptr()].append(each)
    return groups.values()


def _bits(tensor: Any) -> Any:
    """As integers, since NumPy lacks some of PyTorch's floats."""
    return tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()


def _stored(exported: Any, *kinds: Any) -> Iterator[_Stored]:
    nodes = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(exported.graph_signature.input_specs, nodes, strict=True):
        if spec.kind in kinds:
            home = exported.constants if spec.persistent is False else exported.state_dict
            yield _Stored(spec.target, node, home)
