"""How far two right programs may differ at one node of a graph.

They may sum in any order, fuse a multiplication into an addition, and approximate an elementary
function. All other arithmetic is IEEE's, and has one result.
"""

import dataclasses
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from metasched import Array

from ..graph import interpreter
from ..graph.nodes import Conv, Map, MatMul, Node, Pool, Reduce
from ..kernels import scalars

_SELECTING = frozenset({"abs", "bitcast", "ceil", "floor", "max", "min", "nearbyint", "where"})
_EXACT = frozenset({"add", "sub", "remainder", "mod", "cast"})
"""Unless they give 16-bit floats, which a program may keep in float32 for the next step."""
_ROUNDED_ONCE = _EXACT | {"mul", "div", "narrow"}
_FUNCTION_ULPS = 2
_COARSE_NEAR_ZERO = tuple(map(Map, ("erf", "log1p", "sigmoid", "tanh")))


def is_sum(node: Node) -> bool:
    is_reduction = isinstance(node.op, Reduce | Pool) and node.op.reducer == "sum"
    return is_reduction or isinstance(node.op, MatMul | Conv)


def terms(node: Node) -> int:
    """How many elements, or products, each result of a reduction or contraction is made of."""
    match node.op:
        case Reduce(_, axes):
            return math.prod(node.inputs[0].fixed_shape[axis] for axis in axes)
        case Pool(_, window):
            return math.prod(window)
        case MatMul():
            return node.inputs[0].fixed_shape[-1]
        case Conv():
            return math.prod(node.inputs[1].fixed_shape[:-1])
    return 1


def epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def coarseness(node: Node) -> float:
    """ONNX Runtime gets some functions right only to an epsilon of 1, however small they are."""
    return epsilon(node.dtype) if node.op in _COARSE_NEAR_ZERO else 0


def in_float64(node: Node, operands: Sequence[Array]) -> Array:
    wide = [x.astype("float64", copy=False) for x in operands]
    return interpreter.evaluate(dataclasses.replace(node, dtype="float64"), wide)


def norm_of_terms(node: Node, operands: Sequence[Array]) -> Array:
    """For each result of a sum, the root of the sum of its squared terms."""
    squares = [np.square(x.astype("float64", copy=False)) for x in operands]
    return np.asarray(np.sqrt(in_float64(node, squares)))


def deviation(node: Node, operands: Sequence[Array], value: Array) -> Array | None:
    """The usual size of the difference from `value`. None where there is only one result.

    It is not finite where programs may differ in what overflows.
    """
    if not node.is_float:
        return None
    if isinstance(node.op, Map):
        return _of_function(node, node.op.function, operands, value)
    is_product = isinstance(node.op, Reduce) and node.op.reducer == "prod"
    if not (is_product or is_sum(node)):
        return None
    size = np.abs(value.astype("float64"))
    if not is_product:
        size = np.maximum(size, norm_of_terms(node, operands))
    # The roundings of a sum add up like a random walk.
    walk = epsilon(scalars.arithmetic_type(node.dtype)) * math.sqrt(terms(node)) / 4
    return np.asarray(size * (walk + epsilon(node.dtype) / 2) + (size > 0) * _underflow(node))


def _of_function(
    node: Node, function: str, operands: Sequence[Array], value: Array
) -> Array | None:
    if function in _SELECTING or (function in _EXACT and value.itemsize > 2):
        return None
    wide = value.astype("float64")
    error = np.abs(wide) * epsilon(node.dtype)
    if function not in _ROUNDED_ONCE:
        # Of an infinity or a NaN, a function gives its limit or a NaN.
        is_exact = ~np.isfinite(operands[0]) & (len(operands) == 1)
        error *= _FUNCTION_ULPS
    elif value.itemsize < 8:
        is_exact = in_float64(node, operands) == wide
    else:
        is_exact = np.array(False)
    return np.where(is_exact | np.isnan(wide), 0, error + _underflow(node))


def _underflow(node: Node) -> float:
    """Some instructions take subnormal numbers for zero."""
    return float(ml_dtypes.finfo(node.dtype).tiny)
