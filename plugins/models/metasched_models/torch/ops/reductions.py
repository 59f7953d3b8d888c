"""Reductions, running sums, and picking the greatest."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from metasched.sizes import Extent

from ...graph.nodes import Node, Reducer, constant
from ...graph.symbolic import sizes
from ...graph.tensors import apply, pad, reduce, reshape, widened
from ...onnx.ops import CONVERTERS
from ...onnx.ops.ranking import top_k
from .table import arithmetic_type, axes_of, converts, filled, typed, without

Dims = int | Sequence[int] | None


def _finished(x: Node, axes: Sequence[int], keeps: bool) -> Node:
    return x if keeps else without(x, axes)


def _term(x: Node, dtype: str) -> Node:
    return typed(typed(x, dtype), arithmetic_type(dtype))


def _reduce(
    reducer: Reducer, x: Node, dims: Dims = None, keeps: bool = False, *, dtype: str
) -> Node:
    axes = axes_of(x, dims)
    if dtype == "bool" and reducer == "sum":
        reducer = "max"
    return _finished(reduce(reducer, _term(x, dtype), axes), axes, keeps)


converts("sum prims.sum")(partial(_reduce, "sum"))
converts("prod prims.prod")(partial(_reduce, "prod"))
converts("amax max.default prims.amax")(partial(_reduce, "max"))
converts("amin min.default prims.amin")(partial(_reduce, "min"))


def _quantify(reducer: Reducer, x: Node, dims: Dims = None, keeps: bool = False) -> Node:
    """Here an empty list of dimensions means none."""
    truths = typed(x, "bool")
    if isinstance(dims, Sequence) and not dims:
        return truths
    return typed(_reduce(reducer, truths, dims, keeps, dtype="bool"), "bool")


converts("any")(partial(_quantify, "max"))
converts("all")(partial(_quantify, "min"))


def _count(x: Node, axes: Sequence[int]) -> Extent:
    return math.prod(x.shape[axis] for axis in axes)


def average(x: Node, axes: Sequence[int]) -> Node:
    """That of nothing is NaN."""
    return apply("div", reduce("sum", x, axes), _count(x, axes))


@converts("mean")
def mean(x: Node, dims: Dims = None, keeps: bool = False, *, dtype: str) -> Node:
    axes = axes_of(x, dims)
    return _finished(average(_term(x, dtype), axes), axes, keeps)


@converts("var_mean.correction")
def variance_and_mean(x: Node, dims: Dims, *, correction: Any, keepdim: bool) -> Any:
    axes, correction = axes_of(x, dims), 1 if correction is None else correction
    middle = average(widened(x), axes)
    centred = apply("sub", widened(x), middle)
    total = reduce("sum", apply("mul", centred, centred), axes)
    freedom = apply("max", apply("sub", typed(_count(x, axes), total.dtype), correction), 0)
    return tuple(_finished(y, axes, keepdim) for y in (apply("div", total, freedom), middle))


@converts("var.correction")
def variance(x: Node, dims: Dims, *, correction: Any, keepdim: bool) -> Node:
    found: Node = variance_and_mean(x, dims, correction=correction, keepdim=keepdim)[0]
    return found


converts("prims.var")(lambda x, dims, n: variance(x, dims, correction=n, keepdim=False))


@converts("logsumexp")
def log_sum_exp(x: Node, dims: Dims, keeps: bool, *, dtype: str) -> Node:
    found: Node = CONVERTERS["ReduceLogSumExp"](_term(x, dtype), axes_of(x, dims), keepdims=keeps)
    return found


def _position(name: str, x: Node, dim: int | None, keeps: bool) -> Node:
    """The first of equals. A NaN wins."""
    if dim is None or not x.rank:
        found = _position(name, reshape(x, [x.size]), 0, False)
        return reshape(found, [1] * x.rank * keeps)
    place: Node = CONVERTERS[name](_term(x, x.dtype), axis=dim, keepdims=keeps)
    return place


def _extreme(reducer: Reducer, x: Node, dim: int, keeps: bool) -> tuple[Any, ...]:
    place = partial(_position, f"Arg{reducer.title()}", x, dim, keeps)
    return _reduce(reducer, x, dim, keeps, dtype=x.dtype), place


converts("argmax")(partial(_position, "ArgMax"))
converts("argmin")(partial(_position, "ArgMin"))
converts("max.dim")(partial(_extreme, "max"))
converts("min.dim")(partial(_extreme, "min"))


def _running(name: str, x: Node, dim: int, *, dtype: str) -> Node:
    terms = _term(x, dtype)
    return CONVERTERS[name](terms, constant(dim % x.rank)) if x.rank and x.size != 0 else terms


converts("cumsum")(partial(_running, "CumSum"))
converts("cumprod")(partial(_running, "CumProd"))


@converts("logcumsumexp _logcumsumexp")
def log_cumulative_sum_exp(x: Node, dim: int) -> Node:
    """Each step doubles the number of terms that an element holds."""
    total = widened(x)
    for step in range((int(x.shape[dim]) - 1).bit_length() if x.rank else 0):
        shift = [2**step * (axis == dim % x.rank) for axis in range(x.rank)]
        earlier = pad(total, shift, [-n for n in shift], -math.inf)
        high, low = apply("max", total, earlier), apply("min", total, earlier)
        gap = apply("where", apply("equal", low, high), 0, apply("sub", low, high))
        total = apply("add", high, apply("log1p", apply("exp", gap)))
    return total


@converts("topk")
def greatest(
    x: Node, count: Extent, dim: int, largest: bool, is_sorted: bool = True, *, label: str
) -> tuple[Node, Node]:
    if not x.rank or x.size == 0:
        return x, filled(x.shape, 0, "int64")
    return top_k(_term(x, x.dtype), sizes([count]), axis=dim, largest=largest, label=label)


@converts("sort.default sort.stable")
def sort(
    x: Node, dim: int = -1, descending: bool = False, *, stable: Any = None, label: str
) -> tuple[Node, Node]:
    return greatest(x, x.shape[dim] if x.rank else 1, dim, descending, label=label)
