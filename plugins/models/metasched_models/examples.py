"""Inputs to check a model on, and the range of those that are indices."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from metasched import Argument, Array, UsageError

from .graph import Broadcast, Input, Map, Node, Reshape, Take, Transpose, in_order
from .shapes import fits

_PADDED_SHARE = 0.25


def with_index_limits(inputs: Sequence[Argument], outputs: Sequence[Node]) -> list[Argument]:
    """An input whose every element is looked up in a table, such as token ids, gets its size."""
    limits: dict[str, int] = {}
    for node in in_order(outputs):
        if isinstance(node.op, Take) and (name := _origin(node.inputs[1])):
            extent = node.inputs[0].shape[node.op.axis]
            limits[name] = min(extent, limits.get(name, extent))
    return [
        dataclasses.replace(a, index_floor=-limit, index_limit=limit, limit_is_strict=True)
        if (limit := limits.get(a.name))
        else a
        for a in inputs
    ]


def _origin(indices: Node) -> str | None:
    while isinstance(indices.op, Reshape | Transpose | Broadcast) or indices.op == Map("cast"):
        (indices,) = indices.inputs
        if np.dtype(indices.dtype).kind not in "iu":
            return None
    return indices.op.name if isinstance(indices.op, Input) else None


def example_inputs(
    inputs: Sequence[Argument], samples: Mapping[str, Array] | None
) -> list[dict[str, Array]]:
    """The user's, if they are of these shapes. Otherwise two sets, drawn at random."""
    if samples is not None and fits(inputs, samples):
        return [{argument.name: _given(argument, samples[argument.name]) for argument in inputs}]
    rng = np.random.default_rng(0)
    return [
        {a.name: np.asarray(_drawn(a, rng, padding)).astype(a.dtype) for a in inputs}
        for padding in (0, _PADDED_SHARE)
    ]


def _given(argument: Argument, value: Array) -> Array:
    if not np.can_cast(value.dtype, argument.dtype, "same_kind"):
        raise UsageError(
            f"--sample-inputs: '{argument.name}' is {value.dtype}, and the model takes "
            f"{argument.dtype}."
        )
    limit = argument.index_limit
    if limit is not None and not (-limit <= value.min() and value.max() < limit):
        raise UsageError(f"--sample-inputs: '{argument.name}' must hold indices below {limit}.")
    return value.astype(argument.dtype, order="C")


def _drawn(argument: Argument, rng: np.random.Generator, padding: float) -> Array:
    shape = argument.shape
    if argument.index_limit is not None:
        return rng.integers(min(argument.index_limit, np.iinfo(argument.dtype).max), size=shape)
    if "float" in argument.dtype:
        return rng.standard_normal(shape)
    if argument.dtype in ("uint8", "int8"):  # Pixels, most likely.
        return rng.integers(256, size=shape)
    # Other integers are most likely a mask, which is valid if it only leaves out a tail.
    length = shape[-1] if shape else 1
    return np.broadcast_to(np.arange(length) < length * (1 - padding), shape or 1).reshape(shape)
