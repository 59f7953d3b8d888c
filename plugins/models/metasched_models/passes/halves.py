"""Keeping float16 intermediates in float32, as ONNX Runtime does on a processor.

Models rely on that: the squares in a spelt-out norm easily exceed 65,504. Inputs, weights and
outputs stay float16, so this adds nothing to what a product streams from memory.

    mean(x * x)    ->    float16(mean(float32(x) * float32(x)))

A device that multiplies float16 faster keeps it for a product's operands, and for every value with
several readers, which has to be stored. There only the steps within a kernel are float32.
"""

from collections import defaultdict
from collections.abc import Sequence

from ..graph.nodes import (
    Concat,
    Conv,
    Heavy,
    Map,
    MatMul,
    Node,
    Reduce,
    Reshape,
    Take,
    View,
    in_order,
    node,
    rewrite,
)
from ..graph.pairs import Pairs
from ..graph.tensors import cast, reshape

HALF = "float16"
_CAST = Map("cast")
_KEEPING_BITS = tuple(map(Map, ("bitcast", "narrow", "quantise")))


def as_asked(x: Node, dtype: str) -> Node:
    """A cast that the model spells out. It rounds if the model itself casts the result again.

    Casts from float16 to float16 mark that: the first the way down, and the second the way up.
    """
    result = cast(rounded(x) if _is_marked(x) and dtype != HALF else x, dtype)
    return _marked(result) if (x.dtype, dtype) == ("float32", HALF) else result


def rounded(x: Node) -> Node:
    """For a reader that has to see a float16 as the model says it is, overflow and all."""
    return _marked(_marked(x)) if x.dtype == HALF else x


def with_wide_intermediates(outputs: Sequence[Node], *, multiplies_halves: bool) -> list[Node]:
    nodes = list(in_order(outputs))
    if all(x.dtype != HALF for x in nodes):
        return list(outputs)
    stays_wide = _within_kernels(nodes, outputs) if multiplies_halves else set(nodes)
    passed_on, new = _passed_on(outputs), dict[Node, Node]()
    for old in nodes:
        made = _widened(old, [new[x] for x in old.inputs], old in passed_on) if old.inputs else old
        new[old] = made if old in stays_wide else _as_type(made, old.dtype)
    return [_as_type(new[x], x.dtype) for x in outputs]


def is_widening(x: Node) -> bool:
    return x.op == _CAST and x.dtype == "float32" and x.inputs[0].dtype in (HALF, "bfloat16")


def with_narrow_reshapes(outputs: Sequence[Node]) -> list[Node]:
    """What is reshaped is stored, so it is widened only afterwards, by the kernels that read it."""

    def rule(old: Node, inputs: list[Node]) -> Node:
        if isinstance(old.op, Reshape) and is_widening(inputs[0]):
            return cast(reshape(inputs[0].inputs[0], old.shape), old.dtype)
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule)


def _widened(old: Node, inputs: list[Node], is_passed_on: bool) -> Node:
    """In float32 if it computes anything. Each kernel widens the operands that it loads."""
    wide = "float32" if old.dtype == HALF else old.dtype
    if old.op == _CAST and old.dtype == old.inputs[0].dtype == HALF:
        return _as_type(inputs[0], HALF) if _is_marked(old.inputs[0]) else inputs[0]
    if old.op == _CAST and inputs[0].dtype == wide != old.dtype:
        return inputs[0]
    if old.op == _CAST and old.inputs[0].dtype == HALF and inputs[0].dtype == old.dtype:
        return inputs[0]
    if _selects(old):
        # What an output takes over from an input, such as a cache, is not converted twice.
        halves = [x for x in inputs if x.dtype == HALF]
        is_kept = is_passed_on and any(x.value is None for x in halves)
        if old.dtype == HALF and not is_kept and any(x.dtype == wide for x in inputs):
            operands = [cast(x, wide) if x in halves else x for x in inputs]
            return node(old.op, operands, old.shape, wide)
    elif isinstance(old.op, Map | Reduce | Heavy) and old.op not in (_CAST, *_KEEPING_BITS):
        return node(old.op, inputs, old.shape, wide)
    operands = [_as_type(x, before.dtype) for x, before in zip(inputs, old.inputs, strict=True)]
    return node(old.op, operands, old.shape, old.dtype)


def _selects(x: Node) -> bool:
    return isinstance(x.op, View | Reshape | Concat | Take) or x.op == Map("where")


def _as_type(x: Node, dtype: str) -> Node:
    """Before its views, where the cast joins the kernel that computes it."""
    if x.dtype != dtype and isinstance(x.op, View | Reshape):
        return node(x.op, [_as_type(x.inputs[0], dtype)], x.shape)
    return cast(x, dtype)


def _marked(x: Node) -> Node:
    if isinstance(x.op, View | Reshape):
        return node(x.op, [_marked(x.inputs[0])], x.shape)
    return node(_CAST, [x], x.shape) if x.inputs else x


def _is_marked(x: Node) -> bool:
    while isinstance(x.op, View | Reshape):
        (x,) = x.inputs
    return x.op == _CAST and x.dtype == x.inputs[0].dtype == HALF


def _passed_on(outputs: Sequence[Node]) -> set[Node]:
    """The nodes whose elements reach an output unchanged."""
    found = set(outputs)
    for x in reversed(list(in_order(outputs))):
        found.update(x.inputs if x in found and _selects(x) else ())
    return found


def _within_kernels(nodes: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    """Pairs, and those on their way to a single reader, unless a product reads them."""
    readers, found = defaultdict[Node, set[Node]](set), set[Node]()
    pairs = Pairs(outputs, has_halves=True)
    unstored = {*filter(pairs.__contains__, nodes), *pairs.statistics}

    def takes_wide(reader: Node) -> bool:
        return reader in found if _selects(reader) else not isinstance(reader.op, MatMul | Conv)

    for x in reversed(nodes):
        is_within = x in unstored or len(readers[x]) == 1
        if is_within and x not in outputs and all(map(takes_wide, readers[x])):
            found.add(x)
        for operand in x.inputs:
            readers[operand].add(x)
    return found
