"""Running sums and products, in linear time."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from metasched.sizes import Size, bounds

from ...graph.nodes import Node
from ...graph.symbolic import grid
from ...graph.tensors import along, apply, cast, pad, reduce, reshape, widened
from .table import CONVERTERS, ints

_BLOCK = 16
_OPEN_LEVELS = 2
"""Of blocks, along an open extent. What is left above them is scanned in quadratic time."""


def _scan(reducer: Literal["sum", "prod"], x: Node, is_exclusive: bool, level: int = 0) -> Node:
    """Along the middle one of three dimensions.

    Each result is a reduction within its block, combined with a scan of the blocks before it. The
    other elements are replaced, not multiplied by zero, so a NaN reaches only what includes it.
    """
    function, identity = ("add", 0) if reducer == "sum" else ("mul", 1)
    outer, length, inner = x.shape
    is_last = bounds(length)[1] <= _BLOCK or (isinstance(length, Size) and level == _OPEN_LEVELS)
    block, count = (length, 1) if is_last else (_BLOCK, (length + _BLOCK - 1) // _BLOCK)
    padded = pad(x, [0] * 3, [0, count * block - length, 0], identity)
    blocks, (own, other, _) = reshape(padded, (outer, count, block, inner)), grid((block, block, 1))
    is_counted = apply("less" if is_exclusive else "less_equal", other, own)
    terms = apply("where", is_counted, reshape(blocks, (outer, -1, 1, block, inner)), identity)
    result = reduce(reducer, terms, [3])
    if not is_last:
        totals = reshape(reduce(reducer, blocks, [2]), (outer, -1, inner))
        before = reshape(_scan(reducer, totals, True, level + 1), (outer, -1, 1, 1, inner))
        result = apply(function, before, result)
    return along(reshape(result, (outer, -1, inner)), 1, slice(length))


def _products(x: Node, is_exclusive: bool) -> Node:
    """A block's product can overflow where the running one does not, as after a zero.

    So the products are in float64, and zeros, infinities and NaN have a scan of their own.
    """
    if not x.is_float:
        return _scan("prod", x, is_exclusive)
    size = apply("abs", x)
    is_ordinary = apply("and", apply("less", 0, size), apply("less", size, np.inf))
    special = _scan("prod", apply("where", is_ordinary, apply("div", x, size), x), is_exclusive)
    products = cast(_scan("prod", cast(x, "float64"), is_exclusive), x.dtype)
    return apply("where", apply("equal", apply("abs", special), 1), products, special)


def _convert(
    scan: Callable[[Node, bool], Node], x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0
) -> Node:
    (dim,) = ints(axis)
    rows = reshape(widened(x), (math.prod(x.shape[:dim]), x.shape[dim], -1))
    order = slice(None, None, -1 if reverse else 1)
    result = along(scan(along(rows, 1, order), bool(exclusive)), 1, order)
    return reshape(cast(result, x.dtype), x.shape)


CONVERTERS |= {
    "CumSum": functools.partial(_convert, functools.partial(_scan, "sum")),
    "CumProd": functools.partial(_convert, _products),
}
