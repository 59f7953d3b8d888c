"""Evaluating a fixed graph with NumPy: to fold constants, and to know what kernels should round."""

import functools
import mmap
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from metasched import Array

from ..kernels import scalars
from .nodes import (
    WORD,
    Axes,
    Broadcast,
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
    Reducer,
    Reshape,
    Scan,
    Scatter,
    Segments,
    Shape,
    Slice,
    Take,
    Transpose,
    identity,
    in_order,
    siblings_key,
)

Evaluator = Callable[[Node, Sequence[Array]], Array]

_KEPT_BYTES = 640 << 20
_kept: weakref.WeakKeyDictionary[Node, Array] = weakref.WeakKeyDictionary()
"""By their codes, packed weights as floats."""


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _truncated(x: Array, dtype: str) -> Array:
    wide = np.iinfo(scalars.truncation_type(dtype))
    whole = np.where(np.abs(x) < -float(wide.min), x.astype(wide.dtype), wide.min).astype(dtype)
    is_high = (dtype == "uint64") & (x >= 2.0**63) & (x < 2.0**64)
    return np.where(is_high, x.astype(dtype), whole)


def _quantise(x: Array, scale: Array, zero: Array) -> Any:
    limits = np.iinfo(zero.dtype)
    return np.fmin(np.fmax(np.rint(x / scale) + zero.astype(x.dtype), limits.min), limits.max)


# The rest of `scalars.FUNCTIONS` have the same names in NumPy.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": special.erf,
    "sigmoid": special.expit,
    "nearbyint": np.rint,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "remainder": np.fmod,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "cast": np.asarray,
    "narrow": np.asarray,
    "quantise": _quantise,
    "flip": lambda x: x.astype("uint8") ^ 128,
}
_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "peak": np.maximum,
}


def evaluate(node: Node, operands: Sequence[Array]) -> Array:
    """The value of a node, from those of its inputs."""
    with np.errstate(all="ignore"):
        value = np.asarray(_value(node, operands))
        if isinstance(node.op, Map) and value.dtype.kind == "f" and "int" in node.dtype:
            return _truncated(value, node.dtype)
        return value.astype(node.dtype, copy=False)


def run(
    outputs: Sequence[Node], inputs: Mapping[str, Array], step: Evaluator = evaluate
) -> list[Array]:
    nodes = list(in_order(outputs))
    uses = Counter([*outputs, *(operand for node in nodes for operand in node.inputs)])
    values: dict[Node, Array] = {}
    scans: dict[object, list[Array]] = {}
    for node in nodes:
        if isinstance(node.op, Input):
            values[node] = inputs[node.op.name]
        elif node.value is not None:
            values[node] = node.value
        elif isinstance(node.op, Scan):
            if (key := siblings_key(node)) not in scans:
                scans[key] = _scanned(node.op, [values[operand] for operand in node.inputs], step)
            values[node] = scans[key][node.op.result]
        else:
            values[node] = step(node, [values[operand] for operand in node.inputs])
        uses.subtract(node.inputs)
        for operand in {operand for operand in node.inputs if not uses[operand]}:
            del values[operand]
    return [values[output] for output in outputs]


def _value(node: Node, operands: Sequence[Array]) -> Any:
    x = operands[0]
    match node.op:
        case Reshape():
            return x.reshape(node.shape)
        case Transpose(order):
            return x.transpose(order)
        case Slice(starts, steps):
            return strided(x, starts, steps, node.shape)
        case Broadcast():
            return np.broadcast_to(x, node.fixed_shape)
        case Pad():
            return _padded(node.op, x, node.fixed_shape)
        case Dequantise() if node.is_weight:
            return _expanded(node, operands)
        case Dequantise():
            return _dequantised(node.op, node.fixed_shape, *operands)
        case Concat(axis):
            return np.concatenate(operands, axis)
        case Take(axis):
            return np.take(x, operands[1], axis, mode="wrap")
        case Map("bitcast"):
            return x.view(node.dtype)
        case Map(function):
            return (_FUNCTIONS.get(function) or getattr(np, function))(*map(_widened, operands))
        case Reduce("peak", axes) if node.is_float:
            return _widened(x).max(axes, keepdims=True, initial=np.finfo(_widened(x).dtype).min)
        case Reduce(reducer, axes):
            dtype = scalars.arithmetic_type(node.dtype)
            return _REDUCERS[reducer].reduce(x, axes, dtype, keepdims=True)
        case MatMul():
            return _summand(x) @ _summand(operands[1])
        case Conv():
            return _convolved(node.op, _summand(x), _summand(operands[1]), node.shape)
        case Pool(reducer, window) as pool:
            taps = (_tap(pool, _widened(x), at, node.shape) for at in np.ndindex(window))
            return functools.reduce(_REDUCERS[reducer], taps)
        case Scatter():
            return _scattered(node.op, *operands)
        case Segments(reducer):
            return _segments_reduced(reducer, *operands)
        case Scan(result=result):
            return _scanned(node.op, operands, evaluate)[result]
    raise AssertionError(f"{node} is not computed")


def _scanned(scan: Scan, operands: Sequence[Array], step: Evaluator) -> list[Array]:
    body, made = scan.body, []
    names = [x.op.name for x in body.inputs if isinstance(x.op, Input)]
    states, rest = operands[: len(body.following)], operands[len(body.following) :]
    for number in range(int(scan.count)):
        given = (x[number : number + 1] for x in rest[: body.stacks])
        inputs = dict(zip(names, (*states, *given, *rest[body.stacks :]), strict=True))
        results = run(body.outputs, inputs, step)
        made.append(results[: len(body.rows)])
        states = results[len(body.rows) :]
    return [*map(np.concatenate, zip(*made, strict=True)), *states]


def _scattered(op: Scatter, old: Array, places: Array, terms: Array) -> Array:
    # A place of -1 goes to a row of its own.
    result = np.concatenate([old, old.take([0], op.axis)], op.axis)
    index: list[Any] = list(np.indices(terms.shape, sparse=True))
    index[op.axis] = np.clip(places, -1, old.shape[op.axis])
    flat = np.ravel_multi_index(index, result.shape, mode="wrap")
    flat, result = np.broadcast_to(flat, terms.shape).reshape(-1), np.ascontiguousarray(result)
    if op.function:
        combine = _FUNCTIONS.get(op.function) or getattr(np, op.function)
        combine.at(result.reshape(-1), flat, terms.reshape(-1))  # type: ignore[union-attr]
    else:
        result.reshape(-1)[flat] = terms.reshape(-1)
    return np.delete(result, -1, op.axis)


def _segments_reduced(reducer: Reducer, terms: Array, starts: Array, ends: Array) -> Array:
    first = identity(reducer, terms.dtype.name)
    borders = np.clip([starts, ends], 0, len(terms)).T
    return np.stack([_REDUCERS[reducer].reduce(terms[a:b], initial=first) for a, b in borders])


def _widened(x: Array) -> Array:
    return x.astype(scalars.arithmetic_type(x.dtype.name), copy=False)


def _summand(x: Array) -> Array:
    """NumPy is fast only on floats, and float64 holds any sum of products of bytes exactly."""
    return x.astype("float64") if x.itemsize == 1 else _widened(x)


def strided(x: Array, starts: Shape, steps: Axes, shape: Shape) -> Array:
    from_start = x[tuple(slice(a, None, step) for a, step in zip(starts, steps, strict=True))]
    return from_start[tuple(map(slice, shape))]


def _padded(pad: Pad, x: Array, shape: Axes) -> Array:
    layout = zip(pad.before, pad.strides, x.shape, strict=True)
    places = [before + stride * np.arange(extent) for before, stride, extent in layout]
    kept = [(at >= 0) & (at < extent) for at, extent in zip(places, shape, strict=True)]
    padded = np.full(shape, pad.value, x.dtype)
    padded[np.ix_(*(at[on] for at, on in zip(places, kept, strict=True)))] = x[np.ix_(*kept)]
    return padded


def forget_weights() -> None:
    """Give back the memory that has made repeated runs fast."""
    _kept.clear()


def _expanded(weights: Node, operands: Sequence[Array]) -> Array:
    """A check runs a model dozens of times, and most of a run would go into this."""
    assert isinstance(weights.op, Dequantise)
    codes, *_ = weights.inputs
    if (found := _kept.get(codes)) is None or found.shape != weights.shape:
        found = _dequantised(weights.op, weights.fixed_shape, *operands)
        fits = sum(x.nbytes for x in _kept.values()) + found.nbytes <= _KEPT_BYTES
        if fits and codes.size != 1:  # A single word is the same node in all weights that have it.
            # Pages of its own go back to the system, as holes in the heap would not.
            pages = mmap.mmap(-1, found.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            order: Any = "C" if weights.op.axis else "F"
            _kept[codes] = np.ndarray(found.shape, found.dtype, pages, order=order)
            _kept[codes][...] = found
    return found


def _dequantised(op: Dequantise, shape: Axes, codes: Array, scales: Array, zeros: Array) -> Array:
    if op.axis == 0:
        return _dequantised(replace(op, axis=1), shape[::-1], codes.T, scales.T, zeros.T).T
    if codes.dtype == WORD:
        mask = (2**op.bits - 1) * 0x01010101
        planes = [(codes >> shift) & mask for shift in range(0, 8, op.bits)]
        codes = np.ascontiguousarray(np.stack(planes, -1)).view("uint8").reshape(len(codes), -1)
    values = np.zeros((*scales.shape, op.block), "float32")
    rows = values.reshape(shape[0], scales.shape[1] * op.block)[:, : shape[1]]
    rows[...] = codes[:, : shape[1]]
    values -= zeros[..., None].astype("float32")
    values *= scales[..., None].astype("float32")
    return rows


def _tap(op: Conv | Pool, x: Array, at: Axes, shape: Shape) -> Array:
    """The element at one place of every window."""
    starts = (0, *np.multiply(at, op.dilations), 0)
    return strided(x, starts, (1, *op.strides, 1), (*shape[:-1], x.shape[-1]))


def _convolved(conv: Conv, x: Array, weights: Array, shape: Shape) -> Array:
    *window, depth, _ = weights.shape
    total: Any = 0
    for at in np.ndindex(*window):
        data = _tap(conv, x, at, shape).reshape(-1, conv.groups, depth)
        total += data.swapaxes(0, 1) @ weights[at].reshape(depth, conv.groups, -1).swapaxes(0, 1)
    return np.swapaxes(total, 0, 1).reshape(shape)
