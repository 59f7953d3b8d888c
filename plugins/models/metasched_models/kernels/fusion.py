"""Cutting a graph into kernels.

A kernel stores one node, its root, and grows from there towards the inputs. It takes in views, and
elementwise operations that no other kernel needs. Beyond those it holds one of:

- a matmul, convolution, pooling or reduction whose elements each lead to one element of the root;
- any number of reductions along the root's rows. That is what a softmax or a layer norm is,
  however it was spelt.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field

from ..graph.dimensions import inverse, permuted
from ..graph.nodes import (
    Axes,
    Broadcast,
    Concat,
    Constant,
    Dequantise,
    Generated,
    Heavy,
    Input,
    Map,
    MatMul,
    Node,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Segments,
    Take,
    Transpose,
    View,
    in_order,
    siblings_key,
)
from ..passes.halves import is_widening
from ..passes.rounding import holds_rounding, is_relabelling, is_rounding

# Fast math leaves these to the C library in a kernel that rounds them to integers.
_APPROXIMATED = tuple(map(Map, ("erf", "exp", "sigmoid", "tanh")))


@dataclass(eq=False)
class Fusion:
    root: Node
    members: list[Node] = field(default_factory=list)
    """What it computes, from the root backwards. It loads all else that these need."""
    anchor: Node | None = None
    reduces_rows: bool = False
    parts: Sequence["Fusion"] = ()
    """The kernels that it joins, if it is a group of them."""
    others: Sequence[Node] = ()
    """Further members that it stores."""

    @property
    def results(self) -> tuple[Node, ...]:
        return self.root, *self.others

    @property
    def operands(self) -> list[Node]:
        members = set(self.members)
        return list(dict.fromkeys(x for m in self.members for x in m.inputs if x not in members))


class _Use(enum.IntEnum):
    """How a kernel reads a node, where that is not one element for each element of the root."""

    SCATTERED = enum.auto()
    """Each element about once, but elsewhere."""
    REPEATED = enum.auto()
    FROM_MEMORY = enum.auto()


Use = _Use | Axes
"""A tuple gives the dimension of the root that each of the node's dimensions runs along."""


def fuse(outputs: Sequence[Node], also_stored: Iterable[Node] = ()) -> list[Fusion]:
    """The kernels, in an order in which they can run."""
    nodes = list(in_order(outputs))
    stored = {*outputs, *also_stored, *(x.inputs[0] for x in nodes if isinstance(x.op, Reshape))}
    stored.update(x.inputs[1] for x in nodes if isinstance(x.op, Take))  # To check their range.
    stored.update(x for x in nodes if isinstance(x.op, Scatter | Segments | Scan))
    stored.update(_approximated_operands(nodes))
    siblings: defaultdict[object, list[Node]] = defaultdict(list)
    for scan in (x for x in nodes if isinstance(x.op, Scan)):
        siblings[siblings_key(scan)].append(scan)
        stored.update(x for x in scan.inputs if isinstance(x.op, Dequantise))
    others = {first: rest for first, *rest in siblings.values()}
    readers: defaultdict[Node, dict[Fusion, set[Use]]] = defaultdict(lambda: defaultdict(set))
    kernels: list[Fusion] = []
    for current in reversed(nodes):
        is_sibling = isinstance(current.op, Scan) and current not in others
        if isinstance(current.op, Input | Constant | Reshape) or is_sibling:
            continue
        homes = {kernel: _combined(uses) for kernel, uses in readers.pop(current, {}).items()}
        if current in stored or not _may_join(current, homes, readers):
            rest = others.get(current, [])
            kernels.append(Fusion(current, list(rest), others=rest))
            homes = {kernels[-1]: tuple(range(current.rank))}
        for kernel, use in homes.items():
            _join(kernel, current, use)
            for position, operand in enumerate(current.inputs):
                readers[operand][kernel].add(_use_of_operand(current, position, use))
    return kernels[::-1]


def joined(parts: Sequence[Fusion], results: Sequence[Node]) -> Fusion:
    """One kernel, in which the roots of all these are stages."""
    roots, members = {part.root for part in parts}, list[Node]()
    for part in parts:
        members += (x for x in part.operands if isinstance(x.op, Reshape) and stored(x) in roots)
        members += reversed(part.members)
    anchor = next((part.anchor for part in reversed(parts) if part.anchor), None)
    *others, root = results
    return Fusion(root, list(dict.fromkeys(members))[::-1], anchor, parts=parts, others=others)


def stored(value: Node) -> Node:
    """The node that holds the bytes of `value`."""
    while isinstance(value.op, Reshape):
        (value,) = value.inputs
    return value


def is_free(node: Node) -> bool:
    """Whether each reader computes it: from sizes and indices alone, or by widening a float."""
    source = node.inputs[0] if node.op == Map("cast") else node
    return isinstance(source.op, Generated) or is_widening(node)


def is_elementwise(kernel: Fusion) -> bool:
    is_light = all(isinstance(x.op, Map | View) or is_free(x) for x in kernel.members)
    return is_light and not holds_rounding(kernel.root)


def _approximated_operands(nodes: Sequence[Node]) -> list[Node]:
    """The operands of quantisations that could share a kernel with an approximated function."""
    inexact: set[Node] = set()
    for x in nodes:
        is_carried = isinstance(x.op, Map | View | Reduce) and not is_rounding(x)
        if x.op in _APPROXIMATED or (is_carried and not inexact.isdisjoint(x.inputs)):
            inexact.add(x)
    return [x.inputs[0] for x in nodes if x.op == Map("quantise") and x.inputs[0] in inexact]


def _combined(uses: set[Use]) -> Use:
    if len(uses) == 1:
        return next(iter(uses))
    return max(use if isinstance(use, _Use) else _Use.SCATTERED for use in uses)


def _may_join(node: Node, homes: dict[Fusion, Use], readers: Mapping[Node, Sized]) -> bool:
    if isinstance(node.op, View | Dequantise):
        return True
    if is_free(node):
        return _Use.FROM_MEMORY not in homes.values()
    if isinstance(node.op, Take):
        if any(isinstance(kernel.root.op, Scan) for kernel in homes):
            return False  # Its steps could not be cut into tiles.
        is_shared = node.nominal_size > 2 * node.inputs[0].nominal_size
        # To look a row up again costs less than to store it.
        is_cheaper = is_shared and all(use is _Use.SCATTERED for use in homes.values())
        if is_cheaper or all(_picks_matrices(node, kernel.anchor) for kernel in homes):
            return True
    (kernel, use), *others = homes.items()
    if others or use is _Use.FROM_MEMORY:
        return False
    if is_rounding(node):
        return all(map(is_relabelling, kernel.members))
    if use is _Use.REPEATED:
        return kernel.anchor is None and _is_row_statistic(node, kernel.root)
    if isinstance(node.op, Heavy | Reduce):
        return isinstance(use, tuple) and kernel.anchor is None and not kernel.reduces_rows
    # Rows are read more than once, so what can be an epilogue of the kernel before is left to it.
    is_of_stored = all(readers.get(operand) for operand in node.inputs)
    return not (kernel.reduces_rows and _is_epilogue(node)) or is_of_stored


def _picks_matrices(lookup: Node, product: Node | None) -> bool:
    """Whether it gives each of a batched product's right operands, such as an expert's weights."""
    assert isinstance(lookup.op, Take)
    if product is None or not isinstance(product.op, MatMul):
        return False
    right = product.inputs[1]
    source = right.inputs[0] if isinstance(right.op, Transpose) else right
    return source is lookup and lookup.op.axis + lookup.inputs[1].rank <= lookup.rank - 2


def _join(kernel: Fusion, node: Node, use: Use) -> None:
    kernel.members.append(node)
    if use is _Use.REPEATED and not isinstance(node.op, View | Dequantise) and not is_free(node):
        kernel.reduces_rows = True
    elif isinstance(node.op, Heavy | Reduce):
        kernel.anchor = node


def _is_row_statistic(node: Node, root: Node) -> bool:
    """Whether it is elementwise on a reduction of rows that are, together, as large as `root`."""
    node = _origin(node)
    if not isinstance(node.op, Reduce):
        return False
    is_trailing = set(node.shape[node.op.axes[0] :]) == {1}
    return is_trailing and node.inputs[0].size == root.size


def _is_epilogue(node: Node) -> bool:
    """Whether it is elementwise on a heavy operation, and needs no statistic of that."""
    smaller: list[Node] = []
    while isinstance(node.op, Map):
        smaller += [operand for operand in node.inputs if operand.shape != node.shape]
        node = max(node.inputs, key=lambda operand: (operand.nominal_size, operand.depth))
    return isinstance(node.op, Heavy) and node not in in_order(smaller)


def _origin(node: Node) -> Node:
    """The last operation before it that is not elementwise."""
    while isinstance(node.op, Map):
        node = max(node.inputs, key=lambda operand: operand.depth)
    return node


def _use_of_operand(node: Node, position: int, use: Use) -> Use:
    operand = node.inputs[position]
    if isinstance(node.op, Scan) and position < len(node.op.body.following) + node.op.body.stacks:
        return _Use.SCATTERED
    if isinstance(node.op, Heavy | Take | Scan | Dequantise):
        return _Use.FROM_MEMORY
    if isinstance(node.op, Reduce | Scatter | Segments):
        return _Use.SCATTERED
    if isinstance(node.op, Map) and operand.size == node.size:
        return use
    if isinstance(node.op, Transpose) and isinstance(use, tuple):
        return permuted(use, inverse(node.op.order))
    least = _Use.REPEATED if isinstance(node.op, Map | Broadcast) else _Use.SCATTERED
    assert isinstance(node.op, Map | View | Concat)
    return max(use, least) if isinstance(use, _Use) else least
