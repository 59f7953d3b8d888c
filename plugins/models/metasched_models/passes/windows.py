"""Rewrites that turn work into plain stencils, which read slices of one tensor."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..graph import tensors
from ..graph.dimensions import inverse, permuted
from ..graph.nodes import Conv, Node, Pad, Shape, Transpose, in_order, is_fixed, node, rewrite

_MOST_TAPS = 49


def with_pads_shared(outputs: Sequence[Node]) -> list[Node]:
    """A stencil's gradient pads one tensor for each tap. Only one padding need test its edges."""
    alike: defaultdict[object, list[Node]] = defaultdict(list)
    for x in in_order(outputs):
        if isinstance(x.op, Pad) and set(x.op.strides) == {1} and is_fixed(sum(_margins(x), ())):
            alike[x.inputs[0], repr(x.op.value), x.shape].append(x)
    shared = {x: pads for pads in alike.values() if len(pads) > 1 for x in pads}

    def rule(old: Node, inputs: list[Node]) -> Node:
        if old not in shared or not isinstance(old.op, Pad):
            return node(old.op, inputs, old.shape, old.dtype)
        before, after = np.array(list(map(_margins, shared[old]))).max(0).tolist()
        starts = tuple(most - own for most, own in zip(before, old.op.before, strict=True))
        whole = tensors.pad(inputs[0], before, after, old.op.value)
        return tensors.window(whole, starts, old.op.strides, old.shape)

    return rewrite(outputs, rule) if shared else list(outputs)


def _margins(padded: Node) -> tuple[Shape, Shape]:
    """Before its source, and after it."""
    assert isinstance(padded.op, Pad)
    sides = zip(padded.shape, padded.inputs[0].shape, padded.op.before, strict=True)
    return padded.op.before, tuple(whole - own - before for whole, own, before in sides)


def with_planes_kept(outputs: Sequence[Node]) -> list[Node]:
    """A depthwise convolution of a channels-first image is a stencil on each of its planes.

    To make it channels-last would take longer than it does, unless a later one needs that anyway.
    """
    nodes = list(in_order(outputs))
    dense = (x for x in nodes if isinstance(x.op, Conv) and not _is_depthwise(x))
    feeding = set(in_order(dense))
    planar = {x for x in nodes if x not in feeding and _is_depthwise(x) and _is_planar(x)}

    def rule(old: Node, inputs: list[Node]) -> Node:
        if old in planar and isinstance(old.op, Conv):
            return _as_stencil(old.op, old, *inputs)
        return node(old.op, inputs, old.shape, old.dtype)

    return rewrite(outputs, rule) if planar else list(outputs)


def _is_depthwise(x: Node) -> bool:
    return isinstance(x.op, Conv) and x.op.groups == x.shape[-1] == x.inputs[0].shape[-1] > 1


def _is_planar(conv: Node) -> bool:
    data, weights = conv.inputs
    assert isinstance(conv.op, Conv)
    is_plain = {x.dtype for x in (conv, data, weights)} == {"float32"} and conv.op.strides[-1] == 1
    is_small = weights.size <= _MOST_TAPS * conv.op.groups
    return is_plain and is_small and data.op == Transpose(_channels_last(data.rank))


def _channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _as_stencil(op: Conv, conv: Node, data: Node, weights: Node) -> Node:
    back = inverse(_channels_last(conv.rank))
    planes, shape = tensors.transpose(data, back), permuted(conv.shape, back)
    *within, depth, filters = range(conv.rank)
    taps, one = tensors.transpose(weights, (depth, filters, *within)), (1,) * conv.rank
    places = itertools.product(*map(range, weights.fixed_shape[:-2]))
    terms = []
    for place in places:
        starts = 0, 0, *(tap * gap for tap, gap in zip(place, op.dilations, strict=True))
        seen = tensors.window(planes, starts, (1, 1, *op.strides), shape)
        tap = tensors.window(taps, (0, 0, *place), one, (1, op.groups, *one[2:]))
        terms.append(tensors.apply("mul", seen, tap))
    total = functools.reduce(functools.partial(tensors.apply, "add"), terms)
    return tensors.transpose(total, _channels_last(conv.rank))
