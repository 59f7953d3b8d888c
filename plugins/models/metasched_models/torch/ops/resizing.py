"""Resizing. PyTorch's kernels are asked what they read, since each places its samples in its way.

Their answers depend on the sizes. For an open image PyTorch's decompositions serve, except that
enlarging it by a power of two needs none.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from metasched.sizes import Extent

from ...graph.nodes import Node, constant, is_fixed
from ...graph.symbolic import fixed, iota
from ...graph.tensors import apply, reduce, reshape, take, widened
from .scattering import gathered_back
from .table import converts

aten = torch.ops.aten

_NEAREST = [
    f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]
_LINEAR = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
_FILTERED = ["upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]


def _resize(mode: str, x: Node, size: Sequence[Extent], *options: Any) -> Any:
    """`options` are whether to align the corners, unless the mode is nearest, and the scales."""
    if is_fixed((*x.shape[2:], *size)) and mode in _NEAREST:
        return _nearest(mode, x, size, options)
    if is_fixed((*x.shape[2:], *size)) and x.is_float:
        return _interpolate(mode, x, size, *options)
    if mode not in _NEAREST or not all(map(_is_doubled, x.shape[2:], size)):
        return NotImplemented
    for axis, new in enumerate(size, 2):
        x = take(x, apply("div", iota((new,), dtype="int32"), new // x.shape[axis]), axis)
    return x


def _resize_by_either(mode: str, x: Node, size: Any, *options: Any) -> Any:
    *aligns, scales = options
    if not size and not is_fixed(x.shape[2:]) and any(scale % 1 for scale in scales):
        return NotImplemented
    size = size or [
        int(n * scale) if scale % 1 else n * int(scale)
        for n, scale in zip(x.shape[2:], scales, strict=True)
    ]
    return _resize(mode, x, size, *aligns, *(scales or ()))


for _mode in (*_NEAREST, *_LINEAR, *_FILTERED):
    converts(f"{_mode}.default")(functools.partial(_resize, _mode))
    converts(f"{_mode}.vec")(functools.partial(_resize_by_either, _mode))


def _nearest(mode: str, x: Node, size: Sequence[Extent], scales: Sequence[Any]) -> Node:
    for axis, picks in enumerate(_picks(mode, x, x.shape[2:], size, scales), 2):
        x = take(x, constant(picks, "int32"), axis)
    return x


def _picks(
    mode: str, like: Node, old: Sequence[Extent], new: Sequence[Extent], scales: Sequence[Any]
) -> Iterator[Any]:
    """For each axis. With the whole image, since some kernels round differently for small ones."""
    shape, size = fixed(old), list(fixed(new))
    for axis, extent in enumerate(shape):
        positions = torch.arange(extent, dtype=_precision(like)).reshape(_line(axis, shape, -1))
        image = positions.expand(1, 1, *shape).contiguous()
        picked = getattr(aten, mode).default(image, size, *scales)
        yield picked.movedim(2 + axis, 0).reshape(size[axis], -1)[:, 0].numpy()


def _gradient(mode: str, gradient: Node, size: Any, shape: Any, *options: Any, label: str) -> Node:
    result = widened(gradient)
    if mode in _NEAREST:
        for axis, picks in enumerate(_picks(mode, gradient, shape[2:], size, options), 2):
            result = gathered_back(result, axis, constant(picks, "int32"), shape[axis], label)
        return result
    for axis, (taps, weights) in enumerate(_filters(mode, gradient, shape[2:], size, *options), 2):
        sample, tap = np.nonzero(weights)
        factors = weights[sample, tap].reshape(-1, *[1] * (result.rank - 1 - axis))
        shares = apply("mul", take(result, constant(sample), axis), constant(factors, result.dtype))
        result = gathered_back(shares, axis, constant(taps[sample, tap]), shape[axis], label)
    return result


for _mode in (*_NEAREST, *_LINEAR, *_FILTERED):
    converts(f"{_mode}_backward")(functools.partial(_gradient, _mode))


def _is_doubled(old: Extent, new: Extent) -> bool:
    times = new // old
    return isinstance(times, int) and times * old == new and times.bit_count() == 1


def _interpolate(mode: str, x: Node, size: Sequence[Extent], *options: Any) -> Node:
    result = widened(x)
    for axis, (taps, weights) in enumerate(_filters(mode, x, x.shape[2:], size, *options), 2):
        result = _weighted(result, axis, taps, weights)
    return result


def _filters(
    mode: str, x: Node, extents: Any, wanted: Any, aligns: bool, *scales: Any
) -> Iterator[tuple[Any, Any]]:
    """For each axis, the taps of each sample and their weights.

    Those are the responses to combs whose teeth are further apart than any two taps.
    """
    shape = fixed(extents)
    for axis, (old, new) in enumerate(zip(shape, fixed(wanted), strict=True)):
        reach = 2 * math.ceil(old / new) + 1 if mode.endswith("_aa") else 3
        period, positions = 2 * reach + 1, np.arange(old)
        probes = np.stack([positions, *(positions % period == n for n in range(period))])
        lines = torch.tensor(probes, dtype=_precision(x)).reshape(-1, 1, *_line(axis, shape, old))
        # PyTorch's antialiasing goes wrong on an image that is one pixel wide.
        strips = lines.expand(-1, 1, *_line(axis, shape, old, 2)).contiguous()
        own_scale = (scale if dim == axis else None for dim, scale in enumerate(scales))
        size = _line(axis, shape, new, 2)
        responses = getattr(aten, mode).default(strips, size, aligns, *own_scale)
        centres, *combs = responses.movedim(2 + axis, 1).flatten(2)[..., 0].numpy()
        taps = np.rint(centres).astype(int)[:, None] + np.arange(-reach, reach + 1)
        yield taps, np.take_along_axis(np.transpose(combs), taps % period, 1)


def _weighted(x: Node, dim: int, taps: Any, weights: Any) -> Node:
    kept = np.argsort(weights == 0, kind="stable")[:, : np.count_nonzero(weights, axis=1).max()]
    taps, weights = (np.take_along_axis(each, kept, 1) for each in (taps, weights))
    samples = take(x, constant(np.where(weights, taps, taps[:, :1]), "int32"), dim)
    shares = constant(weights.reshape(*weights.shape, *[1] * (x.rank - 1 - dim)), x.dtype)
    total = reduce("sum", apply("mul", samples, shares), [dim + 1])
    return reshape(total, (*x.shape[:dim], len(taps), *x.shape[dim + 1 :]))


def _line(axis: int, shape: Sequence[int], extent: int, width: int = 1) -> list[int]:
    return [extent if dim == axis else width for dim in range(len(shape))]


def _precision(x: Node) -> Any:
    """The type in which PyTorch computes positions."""
    return torch.float64 if x.dtype == "float64" else torch.float32
