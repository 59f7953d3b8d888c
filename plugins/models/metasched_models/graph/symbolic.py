"""Shape arithmetic on open sizes. It folds as that on constants does, to `Extents` and `Iota`."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from metasched import Array
from metasched.sizes import Extent, Size, Undecided, bounds, maximum, minimum, value_of

from . import interpreter
from .constraints import require_at_most
from .nodes import (
    Concat,
    Extents,
    Iota,
    Map,
    Node,
    Reduce,
    Reshape,
    Shape,
    Slice,
    Take,
    View,
    constant,
    is_fixed,
    node,
    open_sizes,
)

INDEX_TYPES = ("int32", "int64")
_MOST_ENTRIES = 64
_LARGEST_COEFFICIENT = 1 << 24
"""Beyond this it is no shape, and it may overflow as only a kernel's integers do."""
_LARGEST_EXACT_FLOAT = 1 << 23


def sizes(values: Any, dtype: str = "int64") -> Node:
    """A tensor of extents. It is a constant if they are all fixed."""
    array = np.array(values, object)
    if is_fixed(array.flat):
        return constant(array.astype(dtype))
    return node(Extents(tuple(array.flat)), [], array.shape, dtype)


def iota(shape: Shape, start: Extent = 0, step: Extent = 1, dtype: str = "int64") -> Node:
    """`start + step * arange(n)`, along the one dimension that is not 1."""
    if math.prod(shape) == 1:
        return sizes(np.full(fixed(shape), start, object), dtype)
    if is_fixed((*shape, start, step)):
        counted = np.arange(int(math.prod(shape))).reshape(fixed(shape))
        return constant(counted * int(step) + int(start), dtype)
    return node(Iota(start, step), [], shape, dtype)


def grid(shape: Shape) -> list[Node]:
    """As `numpy.indices`, sparse."""
    dims = range(len(shape))
    return [iota(tuple(shape[d] if d == axis else 1 for d in dims)) for axis in dims]


def fixed(extents: Sequence[Extent]) -> tuple[int, ...]:
    """For what only numbers will do. Raises `Undecided`."""
    return tuple(map(operator.index, extents))


def entries(x: Node) -> Array | None:
    """Its elements as Python objects, if it is small and no kernel has to compute them."""
    if isinstance(x.op, Extents):
        return np.array(x.op.values, object).reshape(fixed(x.shape))
    return x.value.astype(object) if x.value is not None and x.size <= _MOST_ENTRIES else None


def folded(x: Node) -> Node:
    """`x`, or the same without a kernel."""
    if any(isinstance(operand.op, Iota) for operand in x.inputs):
        return _of_iota(x) or x
    if any(isinstance(operand.op, Extents) for operand in x.inputs):
        try:
            return _of_sizes(x) or x
        except Undecided:
            return x
    return x


def _divide(a: Any, b: Any) -> Any:
    """Rounded towards zero. A divisor of 0 is an error in the source."""
    if bounds(b)[0] < 0 or b == 0:
        return None
    return a // b if a >= 0 else -(-a // b)


def _equal(a: Any, b: Any) -> bool:
    if b == -1 and isinstance(a, Size):  # Exporters test every extent of an `Expand` so.
        require_at_most(0, a)
        return False
    return not a - b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "mod": lambda a, b: a % b if bounds(b)[0] >= 0 and b != 0 else None,
    "remainder": lambda a, b: None if (times := _divide(a, b)) is None else a - times * b,
    "abs": lambda a: maximum(a, -a),
    "max": maximum,
    "min": minimum,
    "equal": _equal,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
}
_REDUCERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _of_sizes(x: Node) -> Node | None:
    operands: list[Any] = list(map(entries, x.inputs))
    if any(each is None for each in operands) or x.dtype not in (*INDEX_TYPES, "bool"):
        return None
    if not is_fixed(x.shape) or open_sizes(x) or x.size > _MOST_ENTRIES:
        return None
    match x.op:
        case Map(name) if name in _FUNCTIONS:
            values = np.frompyfunc(_FUNCTIONS[name], len(operands), 1)(*operands)
        case Reduce(reducer, axes) if reducer in _REDUCERS:
            values, combine = operands[0], np.frompyfunc(_FUNCTIONS[_REDUCERS[reducer]], 2, 1)
            for axis in axes:
                values = combine.reduce(values, axis, keepdims=True)
        case Take(axis) if x.inputs[1].value is not None:
            values = np.take(operands[0], x.inputs[1].value, axis)
        case op if isinstance(op, Reshape | View | Concat):
            values = interpreter.evaluate(dataclasses.replace(x, dtype="object"), operands)
        case _:
            return None
    if x.dtype == "bool":
        return constant(values.astype(bool))
    return sizes(values, x.dtype) if all(_fits(n, x.dtype) for n in values.flat) else None


def _fits(value: "Extent | None", dtype: str) -> bool:
    if isinstance(value, Size):
        return bool(abs(value_of(value, dict.fromkeys(value.names, 1))) < _LARGEST_COEFFICIENT)
    return value is not None and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _of_iota(x: Node) -> Node | None:
    long = [dim for dim, extent in enumerate(x.shape) if extent != 1]
    if len(long) > 1 or x.dtype not in INDEX_TYPES:
        return None
    lines = [line(operand) for operand in x.inputs]
    match x.op, lines:
        case Reshape() | Map("cast"), [(start, step)]:
            pass
        case Slice(starts, steps), [(start, step)]:
            dim = next(dim for dim, extent in enumerate(x.inputs[0].shape) if extent != 1)
            start, step = start + step * starts[dim], step * steps[dim]
        case Map("add" | "sub" as name), [(a, a_step), (b, b_step)]:
            start, step = _FUNCTIONS[name](a, b), _FUNCTIONS[name](a_step, b_step)
        case Map("mul"), [(start, step), (scale, 0)] | [(scale, 0), (start, step)]:
            start, step = start * scale, step * scale
        case _:
            return None
    is_modest = _fits(start, "int32") and _fits(step, "int32")
    return iota(x.shape, start, step, x.dtype) if is_modest else None


def line(x: Node) -> tuple[Extent, Extent] | None:
    """The start and the step of an iota, or of a single number."""
    if isinstance(x.op, Iota):
        return x.op.start, x.op.step
    values = entries(x) if x.size == 1 else None
    return None if values is None else (values.item(), 0)


def as_iota(x: Node) -> Node | None:
    """For a constant that counts, as a buffer of position ids does."""
    if x.value is None or x.dtype not in INDEX_TYPES or x.size < 2 or x.size not in x.shape:
        return None
    flat = x.value.reshape(-1).astype(object)
    start, step = flat[0], flat[1] - flat[0]
    return node(Iota(start, step), [], x.shape, x.dtype) if (np.diff(flat) == step).all() else None


def whole_numbers(x: Node, *, truncated: bool = False) -> Array | None:
    """The entries of floats that are computed from sizes, where no rounding can have changed them.

    Exporters compute sizes so, as in `floor(float(height) * 0.5)`.
    """
    if not is_fixed(x.shape) or x.size > _MOST_ENTRIES:
        return None
    if x.dtype in INDEX_TYPES:
        return entries(x)
    if x.dtype not in ("float32", "float64"):
        return None
    if x.value is not None:
        is_whole = (np.abs(x.value) <= _LARGEST_EXACT_FLOAT) & (x.value == np.rint(x.value))
        return x.value.astype("int64").astype(object) if is_whole.all() else None
    match x.op:
        case Reshape():
            values = whole_numbers(x.inputs[0], truncated=truncated)
            return None if values is None else values.reshape(fixed(x.shape))
        case Map("floor" | "ceil" as way):
            return _rounded(x.inputs[0], way)
        case Map("mul" | "div") if truncated:
            values = _rounded(x, "floor")
            return values if values is not None and _is_natural(values) else None
        case Map("cast" | "add" | "sub" | "mul" as name):
            return _exactly(_FUNCTIONS[name], x.inputs)
    return None


def _exactly(function: Callable[..., Any], operands: Sequence[Node]) -> Array | None:
    known = []
    for operand in operands:
        if (values := whole_numbers(operand)) is None:
            return None
        known.append(values)
    results = np.array(np.frompyfunc(function, len(known), 1)(*known), object)
    if any(n is None for n in results.flat):
        return None
    for n in results.flat:
        require_at_most(maximum(n, -n), _LARGEST_EXACT_FLOAT)
    return results


def _rounded(x: Node, way: str) -> Array | None:
    def quotient(a: Any, b: Any) -> Any:
        return None if bounds(b)[0] < 1 else a // b if way == "floor" else (a + b - 1) // b

    if isinstance(x.op, Reshape):
        values = _rounded(x.inputs[0], way)
        return None if values is None else values.reshape(fixed(x.shape))
    if x.op == Map("div"):
        return _exactly(quotient, x.inputs)
    if x.op == Map("mul") and (scale := x.inputs[1].value) is not None:
        is_halving = (np.frexp(scale)[0] == 0.5) & (scale < 1)
        if is_halving.all():
            return _exactly(quotient, [x.inputs[0], constant(1 / scale)])
    return whole_numbers(x)


def _is_natural(values: Array) -> bool:
    return functools.reduce(min, (bounds(n)[0] for n in values.flat), 0.0) >= 0
