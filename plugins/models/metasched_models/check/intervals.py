"""Evaluating a graph on intervals, to learn which results every right program must agree on.

Each element has a radius, within which all right programs find it. The radius is infinite where
they need not agree at all: after a sum that may overflow in one order and not in another, a
comparison that rounding may tip, or a cast that is out of range.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from metasched import Array

from ..graph import interpreter
from ..graph.nodes import (
    Concat,
    Conv,
    Dequantise,
    Input,
    Map,
    MatMul,
    Node,
    Pad,
    Pool,
    Reduce,
    Scan,
    Scatter,
    Segments,
    Take,
    in_order,
)
from ..graph.pairs import Pairs
from . import liberties
from .rows import Rows, needed_rows, operand_rows

_MARGIN = 16
"""From a node's usual deviation to the most."""
_MASKED = {"add": (-np.inf, 2), "sub": (-np.inf, 1), "mul": (0, 2), "div": (0, 1)}
"""What a masked pair is before each function, and how many of the operands may be one."""
_WINOGRAD_ERROR = 1e-5
_PERIODIC = ("sin", "cos", "tan", "remainder", "mod")


@dataclass(frozen=True)
class Interval:
    value: Array
    radius: Array
    """It broadcasts to the value's shape. For integers it is zero or infinite."""

    @classmethod
    def unknown(cls, node: Node) -> "Interval":
        return cls(np.broadcast_to(np.zeros((), node.dtype), node.fixed_shape), np.array(np.inf))

    def at(self, rows: Rows) -> "Interval":
        return Interval(self.value[rows.index], self.radii[rows.index])

    def within(self, node: Node, rows: Rows) -> "Interval":
        """As those rows of the node, with the others left open."""
        value, radius = np.zeros(node.fixed_shape, node.dtype), np.full(node.fixed_shape, np.inf)
        value[rows.index], radius[rows.index] = self.value, self.radius
        return Interval(value, radius)

    @property
    def radii(self) -> Array:
        return np.broadcast_to(self.radius, self.value.shape)

    @property
    def is_open(self) -> Array:
        return np.asarray(np.isinf(self.radii))

    @property
    def is_surely_nan(self) -> Array:
        return np.asarray(np.isnan(self.value) & ~self.is_open)

    @property
    def ends(self) -> list[Array]:
        if self.value.dtype.kind in "iub" or not self.radius.any():
            return [self.value]
        wide = self.value.astype("float64")
        return [np.asarray(wide + sign * self.radius).astype(self.value.dtype) for sign in (-1, 1)]


@np.errstate(all="ignore")
def run(
    wanted: Mapping[Node, Array], inputs: Mapping[str, Array], *, portable: bool
) -> dict[Node, Interval]:
    """For each output, where its elements are marked as `wanted`. Others may be left open.

    With `portable`, also leave open what metasched defines and frameworks do not agree on.
    """
    outputs, rows = list(wanted), needed_rows(wanted)
    nodes, pairs = list(in_order(outputs)), Pairs(outputs, has_halves=True)
    uses = Counter([*outputs, *(operand for node in nodes for operand in node.inputs)])
    found: dict[Node, Interval] = {}
    lost: set[Node] = set()
    for node in nodes:
        part = rows[node].of(node) if node in rows else node
        given = inputs[node.op.name] if isinstance(node.op, Input) else node.value
        if given is None and node.is_weight:
            given = interpreter.run([node], {})[0]
        if given is not None:
            found[node] = Interval(given, np.zeros(()))
        elif _is_lost(node, lost):
            found[node] = Interval.unknown(part)
            lost.add(node)
        else:
            asked = zip(node.inputs, operand_rows(node, rows.get(node)), strict=True)
            operands = [found[x].at(own) if own and x not in rows else found[x] for x, own in asked]
            found[node] = _interval(part, operands, portable)
            if node in pairs:
                found[node] = _open_where_masked(node, operands, found[node])
            if node not in rows and node.size and np.isinf(found[node].radius).all():
                lost.add(node)
        uses.subtract(node.inputs)
        for operand in {operand for operand in node.inputs if not uses[operand]}:
            del found[operand]
    return {x: found[x].within(x, rows[x]) if x in rows else found[x] for x in outputs}


def _is_lost(node: Node, lost: Collection[Node]) -> bool:
    """Whether all of it is open. In a deep model that soon holds, and the rest costs nothing."""
    is_choice = isinstance(node.op, Concat) or node.op == Map("where")
    return (all if is_choice else any)(operand in lost for operand in node.inputs)


def _interval(node: Node, operands: Sequence[Interval], portable: bool) -> Interval:
    values = [x.value for x in operands]
    value = interpreter.evaluate(node, values)
    radius = _inherited(node, operands, value)
    if (own := liberties.deviation(node, values, value)) is not None:
        radius = radius + _MARGIN * own
    is_open = ~np.isfinite(radius) | _is_undefined(node, operands, value)
    is_open = is_open & ~_is_surely_nan(node, operands, value)
    if portable:
        is_open = is_open | _frameworks_differ(node, values, value)
        radius = radius + _MARGIN * liberties.coarseness(node)
    # What is surely infinite or NaN has no neighbours.
    radius = np.where(np.isfinite(value), radius, 0) if node.is_float else 0
    return Interval(value, np.where(is_open, np.inf, radius))


def _open_where_masked(node: Node, operands: Sequence[Interval], found: Interval) -> Interval:
    """A masked pair may be skipped, and then a NaN in its row does not turn it into one."""
    if not isinstance(node.op, Map) or node.op.function not in _MASKED:
        return found
    masked, count = _MASKED[node.op.function]
    is_masked = _sum((x.value == masked) | x.is_open for x in operands[:count]) > 0
    return Interval(found.value, np.where(is_masked & np.isnan(found.value), np.inf, found.radius))


def _inherited(node: Node, operands: Sequence[Interval], value: Array) -> Any:
    """The radius that those of the operands give."""
    x = operands[0]
    if isinstance(node.op, Scan | Segments):  # Their rounds are not followed.
        return np.array(np.inf if node.is_float or any(x.radius.any() for x in operands) else 0)
    if isinstance(node.op, Scatter):
        return _of_scatter(node.op, node, *operands)
    if isinstance(node.op, Conv) and node.is_float:
        # Winograd's transform mixes each element with its neighbours.
        image = tuple(range(1, x.value.ndim))
        peak = np.abs(x.value.astype("float64")).max(image, keepdims=True, initial=0)
        mixing = np.where(peak < _safe_size(node), _WINOGRAD_ERROR * peak, np.inf)
        x = Interval(x.value, x.radius + mixing)
    elif not any(each.radius.any() for each in operands):
        return np.zeros(())
    match node.op:
        case Map("where"):
            _, chosen, other = operands
            return np.where(x.value, chosen.radius, other.radius) + x.radius
        case Map():
            return _spread(node, operands, value) + _sum(_open_only(each) for each in operands)
        case MatMul() | Conv():
            # Errors of either sign meet factors of either sign, and so add up like a random walk.
            y = operands[1]
            pairs = (x.radii, np.abs(y.value) + y.radius), (x.value, y.radii)
            return _sum(liberties.norm_of_terms(node, p) for p in pairs if all(map(np.any, p)))
        case Reduce("prod"):
            size = np.abs(x.value.astype("float64"))
            low, high = (liberties.in_float64(node, [each]) for each in (size, size + x.radius))
            return _as_radius(node, high - low)
        case Reduce("sum") | Pool("sum"):
            return liberties.in_float64(node, [x.radii])
        case Reduce() | Pool():
            return _spread(node, operands, value) + _greatest(node, _open_only(x))
        case Take(axis):
            indices, after = operands[1], x.value.ndim - axis - 1
            doubt = indices.radii.reshape(indices.value.shape + (1,) * after)
            return np.take(x.radii, indices.value, axis, mode="wrap") + doubt
        case Dequantise():  # Of activations, whose scales may be a little off.
            moved = interpreter.evaluate(node, [x.value, operands[1].radii, operands[2].value])
            return _open_only(x) + np.abs(moved)
        case Pad():
            node = dataclasses.replace(node, op=dataclasses.replace(node.op, value=0))
    return liberties.in_float64(node, [each.radii for each in operands])


def _of_scatter(op: Scatter, node: Node, old: Interval, places: Interval, terms: Interval) -> Any:
    """Of a sum, it allows for any order of the terms, since a framework may have its own."""
    if places.radius.any() or (op.function == "mul" and node.is_float):
        return np.array(np.inf)
    summing = dataclasses.replace(node, op=dataclasses.replace(op, function="add"), dtype="float64")

    def total(first: Array, each: Array) -> Array:
        wide = first.astype("float64"), places.value, each.astype("float64")
        return interpreter.evaluate(summing, wide)

    radius = total(old.radii, terms.radii)
    if op.function == "add" and node.is_float:
        size = total(np.abs(old.value), np.abs(terms.value))
        is_safe = size < _safe_size(node)
        radius += np.where(is_safe, _MARGIN * liberties.epsilon(node.dtype) * size, np.inf)
    return radius


def _spread(node: Node, operands: Sequence[Interval], value: Array) -> Any:
    """How far the result moves as the operands go to the ends of their intervals."""
    spread, wide = np.zeros(()), value.astype("float64")
    for corner in itertools.product(*(x.ends for x in operands)):
        moved = interpreter.evaluate(node, corner).astype("float64")
        is_same = (moved == wide) | (np.isnan(moved) & np.isnan(wide))
        spread = np.maximum(spread, np.where(is_same, 0, np.abs(moved - wide)))
    return _as_radius(node, spread)


def _is_undefined(node: Node, operands: Sequence[Interval], value: Array) -> Any:
    """Where the ends of the intervals do not tell, or the result is any program's own choice."""
    x, y = operands[0], operands[-1]
    if node.is_float and liberties.is_sum(node):
        most = _safe_size(node) / math.sqrt(1 + liberties.terms(node))
        return ~(liberties.norm_of_terms(node, [each.value for each in operands]) < most)
    if not node.inputs[0].is_float:
        return False
    match node.op:
        case Reduce("prod", axes):
            exponents = np.abs(np.log2(np.abs(x.value.astype("float64")))).sum(axes, keepdims=True)
            return ~(exponents < -ml_dtypes.finfo(node.dtype).minexp)
        case Map("div"):
            return _may_be(y, 0) | (_has_any_sign(node.inputs[1], y) & np.isinf(value))
        case Map("pow"):
            is_pole = _has_any_sign(node.inputs[0], x) & np.isinf(value)
            return _may_be(x, 0) | is_pole | ((x.value < 0) & (y.radius > 0))
        case Map("bitcast"):
            return _has_any_sign(node.inputs[0], x) | np.isnan(x.value)
        case Map("equal"):
            return _may_be(Interval(x.value, x.radius + y.radius), y.value)
        case Map("cast") if node.dtype == "bool":
            return _may_be(x, 0)
        case Map("cast") if not node.is_float:
            limits, whole = np.iinfo(node.dtype), np.trunc(x.value.astype("float64"))
            return ~((float(limits.min) <= whole) & (whole < float(limits.max + 1)))
        case Map("quantise"):
            steps = x.value.astype("float64") / operands[1].value
            return ~(np.abs(steps % 1 - 0.5) > 1e-4)  # At a tie, or too large to have a fraction.
        case Map(function) if function in _PERIODIC:
            return x.radius > (np.abs(y.value) if len(operands) > 1 else 1) / 100
    return False


def _is_surely_nan(node: Node, operands: Sequence[Interval], value: Array) -> Any:
    """A NaN among the terms or factors decides the result, whatever the others are."""
    if not node.is_float or not np.isnan(value).any():
        return np.False_
    nans = [x.is_surely_nan for x in operands]
    match node.op:
        case Map("add" | "sub" | "mul" | "div"):
            return functools.reduce(np.logical_or, nans)
        case Reduce("sum") | Pool("sum"):
            return liberties.in_float64(node, nans) > 0
        case MatMul():  # A product with zero may be skipped.
            left, right = ((x.value != 0) & ~x.is_open for x in operands)
            pairs = (nans[0], right), (left, nans[1])
            return _sum(liberties.in_float64(node, pair) for pair in pairs) > 0
    return np.False_


def _frameworks_differ(node: Node, operands: Sequence[Array], value: Array) -> Any:
    """ONNX Runtime's maxima drop NaN and clip infinities, and its integer sums saturate."""
    match node.op:
        case Map("max" | "min") | Reduce("max" | "min") | Pool("max" | "min"):
            return ~np.isfinite(value)
        case Dequantise():  # Activations, which the framework has not rounded.
            return True
        case Reduce("peak"):
            return _greatest(node, np.isnan(operands[0]) | np.isposinf(operands[0])) > 0
        case Reduce() if not node.is_float:
            reach = liberties.in_float64(node, [np.abs(operands[0].astype("float64"))])
            return reach > min(2**53, np.iinfo(node.dtype).max)
    return False


def _safe_size(node: Node) -> float:
    """With room for a transform of the terms, and for a scale that was folded into the weights."""
    return math.pow(ml_dtypes.finfo(node.dtype).max, 0.9)


def _may_be(x: Interval, other: Any) -> Any:
    return (x.radius > 0) & (np.abs(x.value.astype("float64") - other) <= x.radius)


def _has_any_sign(node: Node, x: Interval) -> Any:
    """The sign of a zero that a sum or a maximum gives is not fixed."""
    return bool(node.inputs) & (x.value == 0)


def _greatest(node: Node, x: Array) -> Array:
    """Of the elements of `x` that each result of a reduction is made of."""
    assert isinstance(node.op, Reduce | Pool)
    greatest = dataclasses.replace(node, op=dataclasses.replace(node.op, reducer="max"))
    return liberties.in_float64(greatest, [x])


def _open_only(x: Interval) -> Array:
    return np.where(x.is_open, np.inf, 0)


def _as_radius(node: Node, distance: Array) -> Array:
    return distance if node.is_float else np.where(distance == 0, 0, np.inf)


def _sum(arrays: Iterable[Array]) -> Array:
    return sum(arrays, np.zeros(()))
