"""Operators that look elements up."""

import functools
import math
from typing import Any

import numpy as np
from onnx import helper

from metasched import Array

from .. import reference, tensors
from ..graph import Node, Unsupported, constant
from ..tensors import apply, cast, reshape, take, widened
from .reshaping import squeeze
from .table import Ints, converts, ints, known


@converts("Gather")
def gather(x: Node, indices: Node, *, axis: int = 0, label: str) -> Node:
    return take(x, indices, axis, label)


@converts("GatherElements")
def gather_elements(x: Node, indices: Node, *, axis: int = 0, label: str) -> Node:
    grid: list[Array | Node] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return _look_up(x, grid, label)


@converts("GatherND")
def gather_nd(x: Node, indices: Node, *, batch_dims: int = 0, label: str) -> Node:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = (tensors.along(indices, -1, slice(n, n + 1)) for n in range(indices.shape[-1]))
    return _look_up(x, [*batches, *(squeeze(column, [-1]) for column in columns)], label)


def _look_up(x: Node, indices: list[Array | Node], label: str) -> Node:
    """`x[tuple(indices)]`, as one lookup in the leading dimensions made flat."""
    fixed, terms = np.zeros((), "int64"), []
    for dim, index in enumerate(indices):
        offsets = np.arange(x.shape[dim]) * math.prod(x.shape[dim + 1 : len(indices)])
        if isinstance(index, Node) and index.value is None:
            terms.append(take(constant(offsets), index, 0, label))  # This checks its range.
        else:
            fixed = fixed + offsets[known(index)]
    flat = functools.reduce(functools.partial(apply, "add"), terms, constant(fixed))
    return take(reshape(x, (-1, *x.shape[len(indices) :])), flat, 0, label)


@converts("OneHot")
def one_hot(indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,), (off, on) = ints(depth), map(constant, known(values))
    column = reshape(cast(indices, "int64"), (*indices.shape, 1))
    hits = (apply("equal", column, constant(np.arange(count) - n)) for n in (0, count))
    return tensors.move_axis(apply("where", apply("or", *hits), on, off), -1, axis)


@converts("Upsample")
def upsample(x: Node, scales: Any, *, mode: str = "nearest") -> Node:
    old_ways: dict[str, Any] = {
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    return resize(x, None, constant(known(scales)), mode=mode, axes=None, opset=11, **old_ways)


@converts("Resize")
def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    axes: Ints | None = None,
    opset: int,
    **attributes: Any,
) -> Node:
    """Each axis is resampled in turn, with the weights that ONNX's reference gives."""
    if opset < 11:
        return upsample(x, roi, **attributes)
    is_cropped = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("cropping, and keeping the aspect ratio, are not supported")
    is_sized = sizes is not None and sizes.size > 0
    inputs = ["x", "", "", "sizes"] if is_sized else ["x", "", "scales"]
    proto = helper.make_node("Resize", inputs, ["y"], **attributes)
    amounts = known(sizes if is_sized else scales)
    for axis, amount in zip(ints(axes) or range(x.rank), amounts, strict=True):
        extent = x.shape[axis]
        if amount != (extent if is_sized else 1):
            both = np.array([amount, extent if is_sized else 1], amounts.dtype)
            arrays = [np.eye(extent), *[None] * (len(inputs) - 2), both]
            x = _resample(x, axis % x.rank, reference.evaluate(proto, arrays, {"": 19})[0])
    return x


def _resample(x: Node, axis: int, matrix: Array) -> Node:
    """Multiply along `axis` by a matrix that has only a few terms in each row."""
    matrix = np.where(np.abs(matrix) < 1e-12, 0, matrix)
    taps = np.argsort(matrix == 0, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
    weights = np.take_along_axis(matrix, taps, 1)
    samples = [take(x, constant(column, "int32"), axis) for column in taps.T]
    if len(samples) == 1 and np.allclose(weights, 1, 0, 1e-9):
        return samples[0]
    if not x.is_float:
        raise Unsupported("interpolating integers is not supported")
    shape = (-1, *[1] * (x.rank - 1 - axis))
    terms = (
        apply("mul", wide, constant(column.reshape(shape), wide.dtype))
        for wide, column in zip(map(widened, samples), weights.T, strict=True)
    )
    return cast(functools.reduce(functools.partial(apply, "add"), terms), x.dtype)
