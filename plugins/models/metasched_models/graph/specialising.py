"""A graph with open sizes, as an ordinary one for some values of them. The check runs that."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from metasched.sizes import Size, value_of

from . import symbolic, tensors
from .nodes import (
    Body,
    Concat,
    Extents,
    Iota,
    Node,
    Op,
    Pad,
    Reduce,
    Scatter,
    Segments,
    constant,
    identity,
    in_order,
    node,
)


def specialised(outputs: Iterable[Node], sizes: Mapping[str, int]) -> dict[Node, Node]:
    """What each node becomes. Nothing folds, so a kernel's result is still a node of its own."""
    number = functools.cache(lambda size: value_of(size, sizes))

    def at(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(at, x))
        if isinstance(x, Body):
            own = specialised([*x.inputs, *x.outputs], sizes)
            sides = (tuple(map(own.__getitem__, side)) for side in (x.inputs, x.following, x.rows))
            inputs, following, rows = sides
            return Body(inputs, following, rows, x.stacks)
        return number(x) if isinstance(x, Size) else x

    new: dict[Node, Node] = {}
    for old in in_order(outputs):
        if old.value is not None:
            new[old] = old
        else:
            op = dataclasses.replace(old.op, **{k: at(x) for k, x in vars(old.op).items()})
            new[old] = _fixed(op, [new[x] for x in old.inputs], at(old.shape), old.dtype)
    return new


def _fixed(op: Op, inputs: list[Node], shape: tuple[int, ...], dtype: str) -> Node:
    match op:
        case Extents(values):
            return constant(np.array(values, dtype).reshape(shape))
        case Iota(start, step):
            return symbolic.iota(shape, start, step, dtype)
        case Concat():
            return node(op, [x for x in inputs if x.size], shape, dtype)
    if all(x.size for x in inputs):
        return node(op, inputs, shape, dtype)
    if isinstance(op, Scatter):
        return inputs[0]
    nothing = identity(op.reducer, dtype) if isinstance(op, Reduce | Segments) else 0
    return tensors.broadcast(constant(op.value if isinstance(op, Pad) else nothing, dtype), shape)
