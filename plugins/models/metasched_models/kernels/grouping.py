"""Joining kernels that a large, cheap tensor lies between, so that the search can fuse them.

A group starts where all pairs of two operands are combined, as for attention's scores or the
distances between points. It takes in every kernel that reads those, and ends with the first tensor
that is all that is left of them. Products of the same input are joined too, as in a gated MLP.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ..graph.nodes import Dequantise, Map, MatMul, Node, Reduce, Reshape, Scan, Take, nominal
from ..passes.rounding import holds_rounding
from .fusion import Fusion, stored

_FEW_ROWS = 4
_GROWTH = 8
"""A tensor of pairs is this many times as large as what it is made of."""
_CHEAP_DEPTH = 256
"""A product with longer sums runs at the peak by itself."""
_MOST_KERNELS = 12


def group(kernels: Sequence[Fusion], outputs: Collection[Node]) -> list[Fusion]:
    flow, joined = _Flow(kernels, outputs), dict[Fusion, Fusion | None]()
    for kernel in kernels:
        parts = flow.from_pairs(kernel) or flow.with_sibling(kernel)
        if parts and joined.keys().isdisjoint(parts):
            joined |= dict.fromkeys(parts) | {parts[-1]: _joined(parts)}
    return list(filter(None, (joined.get(kernel, kernel) for kernel in kernels)))


class _Flow:
    """Which kernels read the result of each."""

    def __init__(self, kernels: Sequence[Fusion], outputs: Collection[Node]) -> None:
        self._outputs = set(outputs)
        self._positions = {kernel: n for n, kernel in enumerate(kernels)}
        self._readers: defaultdict[Node, set[Fusion]] = defaultdict(set)
        for kernel in kernels:
            for operand in _operands(kernel):
                self._readers[stored(operand)].add(kernel)

    def from_pairs(self, first: Fusion) -> list[Fusion]:
        """The group that starts there, if any does."""
        if not _makes_pairs(first):
            return []
        parts, pairs, waiting = [first], {first.root}, set[Fusion]()
        while len(parts) < _MOST_KERNELS and self._may_stay_inside(parts[-1].root):
            waiting |= self._readers[parts[-1].root]
            waiting.remove(kernel := min(waiting, key=self._positions.__getitem__))
            reads_pairs = not pairs.isdisjoint(map(stored, _operands(kernel)))
            if not _may_follow(kernel, parts) or (_is_product(kernel) and not reads_pairs):
                break
            parts.append(kernel)
            if reads_pairs and _keeps_pairs(kernel, first):
                pairs.add(kernel.root)
            elif not waiting:
                return parts
        return []

    def with_sibling(self, first: Fusion) -> list[Fusion]:
        """It and another product of the same input, whose epilogue alone reads it."""
        if not _is_product(first) or not self._may_stay_inside(first.root):
            return []
        other, *more = self._readers[first.root]
        if more or not _is_product(other) or not _may_follow(other, [first]):
            return []
        assert first.anchor and other.anchor
        is_sibling = first.anchor.inputs[0] is other.anchor.inputs[0]
        is_alike = first.root.shape == other.root.shape and not _has_few_rows(first.root)
        return [first, other] if is_sibling and is_alike else []

    def _may_stay_inside(self, root: Node) -> bool:
        is_wanted = root in self._outputs or not self._readers[root] or holds_rounding(root)
        return root.dtype == "float32" and not is_wanted


def _makes_pairs(kernel: Fusion) -> bool:
    if kernel.anchor and _is_product(kernel):
        left, right = kernel.anchor.inputs
        is_cheap = nominal(left.shape[-1]) <= _CHEAP_DEPTH and not _has_few_rows(kernel.anchor)
        has_weights = left.is_parameter or right.is_parameter
        return is_cheap and (not has_weights or _has_grown(kernel.root, kernel))
    maps = (x for x in kernel.members if isinstance(x.op, Map))
    is_outer = any(all(y.nominal_size < x.nominal_size for y in x.inputs) for x in maps)
    return is_outer and _is_plain(kernel) and _has_grown(kernel.root, kernel)


def _keeps_pairs(kernel: Fusion, first: Fusion) -> bool:
    """Whether its result still has an element for each of the pairs that it reads."""
    if _is_product(kernel):
        return False
    return kernel.root.nominal_size >= first.root.nominal_size or _has_grown(kernel.root, first)


def _has_grown(result: Node, first: Fusion) -> bool:
    return all(result.nominal_size >= _GROWTH * x.nominal_size for x in _operands(first))


def _may_follow(kernel: Fusion, earlier: Sequence[Fusion]) -> bool:
    """Whether it reads their results by plain indices."""
    roots = {each.root for each in earlier}
    inner = (x for x in _operands(kernel) if stored(x) in roots)
    is_in_shape = all(_long_extents(x) == _long_extents(stored(x)) for x in inner)
    return is_in_shape and (_is_plain(kernel) or _is_product(kernel))


def _long_extents(x: Node) -> list[object]:
    return [extent for extent in x.shape if extent != 1]


def _is_plain(kernel: Fusion) -> bool:
    """Whether it holds nothing heavier than a reduction, and looks nothing up."""
    is_light = kernel.anchor is None or isinstance(kernel.anchor.op, Reduce)
    is_direct = not any(isinstance(x.op, Take | Scan) for x in kernel.members)
    return is_light and is_direct and kernel.root.dtype == "float32"


def _is_product(kernel: Fusion) -> bool:
    """Of float32 matrices."""
    anchor = kernel.anchor
    if anchor is None or not isinstance(anchor.op, MatMul):
        return False
    values = kernel.root, *anchor.inputs
    return all(x.dtype == "float32" and not isinstance(x.op, Dequantise) for x in values)


def _has_few_rows(matrix: Node) -> bool:
    """As in a step of a decoder. Then nothing is used twice, and tiles have nothing to gain."""
    rows = matrix.shape[-2] if matrix.rank > 1 else 1
    return isinstance(rows, int) and rows < _FEW_ROWS


def _joined(parts: Sequence[Fusion]) -> Fusion:
    roots, members = {part.root for part in parts}, list[Node]()
    for part in parts:
        members += (x for x in _operands(part) if isinstance(x.op, Reshape) and stored(x) in roots)
        members += reversed(part.members)
    last = parts[-1]
    return Fusion(last.root, list(dict.fromkeys(members))[::-1], last.anchor, parts=parts)


def _operands(kernel: Fusion) -> list[Node]:
    members = set(kernel.members)
    return list(dict.fromkeys(x for m in kernel.members for x in m.inputs if x not in members))
