"""Joining kernels that share an input, or that follow each other closely, into one task."""

from collections import defaultdict
from collections.abc import Sequence

from ..graph.nodes import Node, nominal
from ..graph.pairs import has_few_rows, is_product
from ..passes.rounding import holds_rounding
from .fusion import Fusion, is_elementwise, joined, stored

_MOST_SIBLINGS = 4
_LONG_SUM, _FEW_RESULTS = 2048, 1 << 18


def with_gates_joined(kernels: Sequence[Fusion], outputs: Sequence[Node]) -> list[Fusion]:
    """A product joins another of the same input, whose epilogue alone reads it."""
    readers, changed = _readers(kernels), dict[Fusion, Fusion | None]()
    for first in (x for x in kernels if x.root not in outputs and len(readers[x.root]) == 1):
        (other,) = readers[first.root]
        if changed.keys().isdisjoint((first, other)) and _is_gate(first, other):
            changed |= {first: None, other: joined([first, other], [other.root])}
    return list(filter(None, (changed.get(kernel, kernel) for kernel in kernels)))


def with_launches_saved(kernels: Sequence[Fusion], outputs: Sequence[Node]) -> list[Fusion]:
    """Sibling products, such as attention's queries, keys and values, and a sum with its norm."""
    readers, changed = _readers(kernels), dict[Fusion, Fusion | None]()
    positions = {x: n for n, kernel in enumerate(kernels) for x in kernel.results}

    def can_follow(first: Fusion, other: Fusion) -> bool:
        """Whether it reads nothing that is made between the two."""
        needs = (positions.get(stored(x), -1) for x in other.operands)
        is_free = other not in changed and not other.parts and not holds_rounding(other.root)
        return is_free and max(needs) <= positions[first.root] < positions[other.root]

    for first in (x for x in kernels if x not in changed and not x.parts):
        near = (y for x in (first.root, *first.operands) for y in readers[stored(x)])
        others = [x for x in dict.fromkeys(near) if can_follow(first, x)]
        users, is_output = set(readers[first.root]), first.root in outputs
        if siblings := [x for x in others if _are_siblings(first, x)]:
            parts = [first, *siblings][:_MOST_SIBLINGS]
        elif norms := [x for x in others if x in users and _is_norm_of(first, x)]:
            parts = [first, norms[0]]
        else:
            continue
        results = [x.root for x in parts if x is not first or is_output or not users <= {*parts}]
        changed |= dict.fromkeys(parts) | {first: joined(parts, results)}
    return list(filter(None, (changed.get(kernel, kernel) for kernel in kernels)))


def _readers(kernels: Sequence[Fusion]) -> defaultdict[Node, list[Fusion]]:
    readers: defaultdict[Node, list[Fusion]] = defaultdict(list)
    for kernel in kernels:
        for operand in kernel.operands:
            readers[stored(operand)].append(kernel)
    return readers


def _are_siblings(first: Fusion, other: Fusion) -> bool:
    """Whether they are products of one input, with results of one shape."""
    a, b = first.anchor, other.anchor
    if a is None or b is None or first.parts or other.parts or holds_rounding(first.root):
        return False
    is_alike = first.root.shape == other.root.shape and a.inputs[0] is b.inputs[0]
    return is_product(a) and is_product(b) and is_alike


def _is_gate(first: Fusion, other: Fusion) -> bool:
    if not _are_siblings(first, other) or has_few_rows(first.root):
        return False
    assert first.anchor and other.anchor
    values = first.root, other.root, *first.anchor.inputs, *other.anchor.inputs
    return first.root in other.operands and all(x.dtype == "float32" for x in values)


def _is_norm_of(first: Fusion, norm: Fusion) -> bool:
    """Of an elementwise result, or of a product that may be summed in parts for it to add."""
    if not norm.reduces_rows or norm.root.size != first.root.size or holds_rounding(first.root):
        return False
    if first.anchor is None or not is_product(first.anchor):
        return is_elementwise(first) and norm.root.shape == first.root.shape
    depth = nominal(first.anchor.inputs[0].shape[-1])
    return depth >= _LONG_SUM and first.root.nominal_size <= _FEW_RESULTS
