"""Finding the tensors of pairs, which are too large to store and cheap to compute again.

They start where all pairs of two operands are combined, as for attention's scores or the distances
between points, and go on through elementwise work. Sums over them are small again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from metasched.sizes import Extent, bounds

from .growth import GROWTH, is_cheap, is_worth_repeating
from .nodes import (
    Dequantise,
    Map,
    MatMul,
    Node,
    Reduce,
    Reshape,
    Transpose,
    View,
    in_order,
    node,
    nominal,
)

_FEW_ROWS = 4
_COMPARISONS = ("equal", "less", "less_equal")
_EXACT = ("bool", "int32", "int64")
_WIDE, _NARROW = ("float32",), ("float16", "bfloat16")


class Pairs:
    """Those of one graph. None of them is in `stored`."""

    def __init__(
        self, outputs: Sequence[Node], stored: Iterable[Node] = (), *, has_halves: bool = False
    ) -> None:
        """With `has_halves`, they may be floats of 16 bits, and products may take those."""
        self._floats = _WIDE + _NARROW * has_halves
        self._nodes, self._stored = list(in_order(outputs)), {*outputs, *stored}
        self._users: defaultdict[Node, set[Node]] = defaultdict(set)
        for x in self._nodes:
            for operand in x.inputs:
                self._users[operand].add(x)
        self._sources: dict[Node, int] = {}
        """For each, the size of the largest other tensor that it is made of."""
        while needed := self._marked():
            self._store(needed)
        self._add_masks()
        self._axes = DisjointSet((x, dim) for x in self._sources for dim in range(x.rank))
        for x in self._sources:
            for operand in filter(self.__contains__, x.inputs):
                for own, theirs in _matching_dims(x, operand):
                    self._axes.merge((x, own), (operand, theirs))

    def __contains__(self, x: Node) -> bool:
        return x in self._sources

    @property
    def sums(self) -> list[Node]:
        """The reductions and products that read pairs, and are none themselves."""
        return [x for x in self._nodes if x not in self and any(map(self.__contains__, x.inputs))]

    @property
    def statistics(self) -> list[Node]:
        """The sums that may come back to pairs, as a softmax's do."""
        feeding = set(self._sources)
        for x in reversed(self._nodes):
            if x in feeding and (x in self or isinstance(x.op, Map | View | Reshape)):
                feeding.update(x.inputs)
        return [x for x in self.sums if x in feeding]

    def is_worth_repeating(self, x: Node) -> bool:
        return is_worth_repeating(x.nominal_size, self._sources[x])

    def summed_axes(self, total: Node) -> dict[object, Extent]:
        """The axes that one of `sums` runs over, with their extents. Equal keys mean one axis."""
        if isinstance(total.op, Reduce):
            dims = [(total.inputs[0], dim) for dim in total.op.axes]
        else:
            dims = [(x, x.rank - n) for n, x in enumerate(total.inputs, 1) if x in self][:1]
        return {self._axes[x, dim]: x.shape[dim] for x, dim in dims}

    def _marked(self) -> list[Node]:
        """Gives those that turn out to be needed whole."""
        self._sources, firsts = {}, dict[Node, Node]()
        for x in (x for x in self._nodes if x.inputs and x not in self._stored):
            inner = [firsts[operand] for operand in x.inputs if operand in self]
            if not inner:
                first = x if _makes_pairs(x, self._floats) else None
            else:
                first = inner[0] if self._keeps_pairs(x, inner[0]) else None
            if first is not None:
                firsts[x], self._sources[x] = first, max(map(self._source, _without_masks(x)))
        users = self._users
        whole = [x for x in firsts if not all(y in self or self._is_sum(y) for y in users[x])]
        return whole + [y for x in firsts if self._is_matching(x) for y in x.inputs if y in self]

    def _is_matching(self, x: Node) -> bool:
        """Whether it finds floats that equal their row's extreme. Computed again, none might."""
        if not (isinstance(x.op, Map) and x.op.function in _COMPARISONS and x.inputs[0].is_float):
            return False
        others = (_under_views(y) for y in x.inputs if y not in self)
        return any(isinstance(y.op, Reduce) and y.inputs[0] in self for y in others)

    def _keeps_pairs(self, x: Node, first: Node) -> bool:
        if isinstance(x.op, Reduce):  # As over the coordinates of two points.
            return self._is_sum(x) and x.nominal_size >= GROWTH * self._sources[first]
        return _is_light(x) and x.dtype in self._floats + _EXACT

    def _is_sum(self, x: Node) -> bool:
        is_plain = isinstance(x.op, Reduce) and x.op.reducer != "prod"
        return (is_plain and x.dtype in self._floats + _EXACT) or is_product(x, self._floats)

    def _store(self, needed: list[Node]) -> None:
        """With the pairs that they come from by elementwise work, which would gain nothing."""
        while needed:
            self._stored.add(x := needed.pop())
            if not isinstance(x.op, Reduce):
                needed += (y for y in x.inputs if y in self and y not in self._stored)

    def _add_masks(self) -> None:
        """Pairs that compare indices count only if they serve other pairs alone."""
        for x in reversed(self._nodes):
            users = self._users[x]
            is_private = users and all(map(self.__contains__, users)) and x not in self._stored
            is_light = x.inputs and _is_light(x) and x not in self
            if is_private and is_light and x.nominal_size >= GROWTH * _least(x):
                self._sources[x] = _least(x)

    def _source(self, x: Node) -> int:
        return self._sources.get(x) or _least(x)


def could_be_pairs(x: Node) -> bool:
    """Whether it would be one of them, and a large one, if only sums read it."""
    if x.dtype != "float32" or not is_worth_repeating(x.nominal_size, 1):
        return False
    pairs = Pairs([node(Reduce("sum", tuple(range(x.rank))), [x], [1] * x.rank)])
    return x in pairs and pairs.is_worth_repeating(x)


def _least(x: Node, depth: int = 6) -> int:
    """Its size, or that of the largest tensor from which a little elementwise work makes it."""
    if depth and x.inputs and _is_light(x):
        return min(x.nominal_size, max(_least(operand, depth - 1) for operand in x.inputs))
    return x.nominal_size


def _makes_pairs(x: Node, floats: Collection[str]) -> bool:
    if not isinstance(x.op, Map | MatMul) or x.dtype not in floats:
        return False
    source = max(_least(operand) for operand in x.inputs)
    has_grown = x.nominal_size >= GROWTH * source
    if isinstance(x.op, Map):
        return has_grown
    is_shallow = is_cheap(bounds(x.size)[0], nominal(x.inputs[0].shape[-1]))
    is_wide = not has_few_rows(x) and x.shape[-1] != 1
    has_weights = any(operand.is_parameter for operand in x.inputs)
    return is_product(x, floats) and is_shallow and is_wide and (has_grown or not has_weights)


def _without_masks(x: Node) -> Sequence[Node]:
    """Its operands, but for the constants that elementwise work applies to computed ones."""
    computed = [operand for operand in x.inputs if operand.value is None]
    return computed if isinstance(x.op, Map) and computed else x.inputs


def _under_views(x: Node) -> Node:
    return _under_views(x.inputs[0]) if isinstance(x.op, View | Reshape) else x


def _is_light(x: Node) -> bool:
    if isinstance(x.op, Reshape):
        return _long_dims(x, extents=True) == _long_dims(x.inputs[0], extents=True)
    return isinstance(x.op, Map | View)


def is_product(x: Node, floats: Collection[str] = _WIDE + _NARROW) -> bool:
    """Of matrices of those types."""
    values = x, *x.inputs
    is_plain = all(y.dtype in floats and not isinstance(y.op, Dequantise) for y in values)
    return isinstance(x.op, MatMul) and is_plain


def is_shifted(x: Node) -> bool:
    """Whether it is rows less their maxima."""
    top = x.inputs[1] if x.op == Map("sub") else x
    is_top = isinstance(top.op, Reduce) and top.op.reducer in ("max", "peak")
    return is_top and top.inputs[0] is x.inputs[0]


def has_few_rows(matrix: Node) -> bool:
    """As in a step of a decoder. Then nothing is used twice, and tiles have nothing to gain."""
    rows = matrix.shape[-2] if matrix.rank > 1 else 1
    return isinstance(rows, int) and rows < _FEW_ROWS


def _long_dims(x: Node, *, extents: bool = False) -> list[Extent]:
    return [extent if extents else dim for dim, extent in enumerate(x.shape) if extent != 1]


def _matching_dims(x: Node, operand: Node) -> Collection[tuple[Extent, Extent]]:
    if isinstance(x.op, Reshape):
        return list(zip(_long_dims(x), _long_dims(operand), strict=True))
    order = x.op.order if isinstance(x.op, Transpose) else range(x.rank)
    return [(a, b) for a, b in enumerate(order) if x.shape[a] != 1 and operand.shape[b] != 1]
