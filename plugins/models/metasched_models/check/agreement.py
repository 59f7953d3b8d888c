"""How near a model's output is to another."""

import functools

import numpy as np

from metasched import Array

_MASK = -9e3
"""Masked scores and logits are set to -1e4, -1e9 or the least float."""
_MASK_GAP = 100


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the range of `expected`, with masks taken apart.

    It is infinite unless shapes, integers, infinities and NaN are all the same.
    """
    if actual.shape != expected.shape or expected.dtype.kind in "iub":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    if expected.size and _MASK <= float(expected.min()) <= float(expected.max()) < np.inf:
        return _share_of_range(actual, expected)
    actual, expected = actual.astype("f8"), expected.astype("f8")
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    actual, expected = actual[finite], expected[finite]
    masked = expected < _MASK
    others = np.abs(expected[~masked]).max(initial=0)
    if others and masked.any() and expected[masked].max() < -_MASK_GAP * others:
        # Their size must not excuse errors in all the others.
        return max(_share_of_range(actual[part], expected[part]) for part in (masked, ~masked))
    return _share_of_range(actual, expected)


def _share_of_range(actual: Array, expected: Array) -> float:
    gaps = np.subtract(actual, expected, dtype="f8")
    difference = np.nan_to_num(
        max(gaps.max(initial=0), -gaps.min(initial=0)), nan=np.inf, posinf=np.inf
    )
    # The range takes in zero, or an output of nearly equal values would allow no rounding at all.
    spread = float(expected.max(initial=0)) - float(expected.min(initial=0))
    return float(difference and (difference / spread if spread else np.inf))


def nearness(actual: Array, expected: Array) -> tuple[float, float]:
    """To report: the relative error and the cosine similarity, where both are finite."""
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not finite.all():
        actual, expected = actual[finite], expected[finite]
    if np.array_equal(actual, expected):
        return 0.0, 1.0
    if not actual.any() or not expected.any():
        return 1.0, 0.0
    a, b = (x.astype("f8").reshape(-1) for x in (actual, expected))
    error = relative_error(a, b)
    for x in (a, b):
        x /= max(x.max(), -x.min())  # Its squares might overflow.
    dot = functools.partial(np.einsum, "i,i")
    return error, float(dot(a, b) / np.sqrt(dot(a, a) * dot(b, b)))
