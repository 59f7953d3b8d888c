"""A decoder's caches: outputs that are an input with more joined on, along an open axis.

The compiled model has that axis first, so that what is joined on lies behind the input in memory.
A call that gets the same memory for both then writes only the new part.

    concat(past, new, axis=2)    ->    move_axis(concat(past', move_axis(new, 2, 0), axis=0), 0, 2)
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from metasched import Array
from metasched.backends import Argument

from ..graph.nodes import (
    Concat,
    Input,
    Map,
    MatMul,
    Node,
    Pad,
    Reshape,
    Shape,
    View,
    is_fixed,
    node,
    rewrite,
)
from ..graph.tensors import apply, concat, move_axis, reshape
from ..shapes import with_extents
from ..source import Source


@dataclass(frozen=True)
class Cache:
    past: str
    present: str
    axis: int


def find_caches(outputs: Mapping[str, Node]) -> tuple[Cache, ...]:
    found: dict[str, Cache] = {}
    for name, x in outputs.items():
        match x:
            case Node(Concat(axis), (Node(Input(past)) as start, *_)):
                if not is_fixed([start.shape[axis]]):
                    found.setdefault(past, Cache(past, name, axis))
    return tuple(found.values())


def is_appending(x: Node) -> bool:
    """Whether it is a cache, with its growing axis first."""
    if x.op != Concat(0):
        return False
    return isinstance(x.inputs[0].op, Input) and not is_fixed(x.inputs[0].shape[:1])


def with_growing_axes_first(
    values: Mapping[str, Node], others: Sequence[Node], caches: Sequence[Cache]
) -> tuple[dict[str, Node], list[Node]]:
    """The outputs, and further nodes of the same graph."""
    pasts: dict[Node, Node] = {}
    axes = {values[cache.present]: cache.axis for cache in caches}
    for present, axis in axes.items():
        past = present.inputs[0]
        pasts[past] = move_axis(node(past.op, [], _first(past.shape, axis), past.dtype), 0, axis)

    def rule(old: Node, inputs: list[Node]) -> Node:
        inputs = [pasts.get(x, new) for x, new in zip(old.inputs, inputs, strict=True)]
        if (axis := axes.get(old)) is None:
            return node(old.op, inputs, old.shape, old.dtype)
        past, *added = (move_axis(x, axis, 0) for x in inputs)
        return move_axis(concat([past, concat(added, 0)], 0), 0, axis)

    roots = [*values.values(), *others]
    nodes = [pasts.get(old, new) for old, new in zip(roots, rewrite(roots, rule), strict=True)]
    outputs = dict(zip(values, nodes, strict=False))
    outputs |= {each.present: move_axis(outputs[each.present], each.axis, 0) for each in caches}
    return outputs, nodes[len(values) :]


def scale_queries_only(outputs: Sequence[Node]) -> list[Node]:
    """`q @ (keys * c)` would go over the whole cache once more than `(q * c) @ keys`."""

    def unscaled(x: Node) -> tuple[Node, Node] | None:
        if isinstance(x.op, View | Reshape) and not isinstance(x.op, Pad):
            found = unscaled(x.inputs[0])
            return found and (node(x.op, [found[0]], x.shape), found[1])
        if x.op != Map("mul") or x.inputs[1].size != 1:
            return None
        cache = x.inputs[0]
        while isinstance(cache.op, View | Reshape):
            cache = cache.inputs[0]
        return (x.inputs[0], x.inputs[1]) if is_appending(cache) else None

    def rule(old: Node, inputs: list[Node]) -> Node:
        if isinstance(old.op, MatMul) and (found := unscaled(inputs[1])):
            factor = reshape(found[1], ())
            inputs = [apply("mul", inputs[0], factor), found[0]]
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule)


def as_compiled(arguments: Sequence[Argument], caches: Sequence[Cache]) -> list[Argument]:
    """The inputs, from the model's own."""
    axes = {cache.past: cache.axis for cache in caches}
    return [with_extents(a, _first(a.extents, axes.get(a.name, 0))) for a in arguments]


def as_declared(arguments: Sequence[Argument], caches: Sequence[Cache]) -> list[Argument]:
    """The reverse of `as_compiled`."""
    return [dataclasses.replace(a.as_declared(), cache_axis=0) for a in marked(arguments, caches)]


def marked(arguments: Sequence[Argument], caches: Sequence[Cache]) -> list[Argument]:
    axes, pasts = _axes(caches), {cache.present: cache.past for cache in caches}
    return [
        dataclasses.replace(a, cache_axis=axes.get(a.name, 0), extends=pasts.get(a.name))
        for a in arguments
    ]


def arranged(values: Mapping[str, Array], caches: Sequence[Cache]) -> dict[str, Array]:
    """As the compiled model has them."""
    axes = {k: axis for k, axis in _axes(caches).items() if k in values and values[k].ndim > axis}
    return {**values, **{k: np.moveaxis(values[k], axis, 0).copy() for k, axis in axes.items()}}


class Arranged(Source):
    """A source that takes and gives caches as the compiled model does."""

    def __init__(self, source: Source, caches: Sequence[Cache]) -> None:
        vars(self).update(vars(source))
        self.framework, self._source, self._caches = source.framework, source, caches

    def run(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        outputs = dict(zip(self.outputs, self._source.run(self._restored(inputs)), strict=True))
        return list(arranged(outputs, self._caches).values())

    def inspect(self, inputs: Mapping[str, Array], names: Sequence[str]) -> Mapping[str, Array]:
        return self._source.inspect(self._restored(inputs), names)

    def _restored(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        pasts = {x.past: np.moveaxis(inputs[x.past], 0, x.axis).copy() for x in self._caches}
        return {**inputs, **pasts}


def _axes(caches: Sequence[Cache]) -> dict[str, int]:
    return {name: cache.axis for cache in caches for name in (cache.past, cache.present)}


def _first(extents: Shape, axis: int) -> Shape:
    return (*extents[axis : axis + 1], *extents[:axis], *extents[axis + 1 :])
