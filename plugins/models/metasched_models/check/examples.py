"""Inputs to check a model on, and the range of those that are indices."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from metasched import Array, UsageError
from metasched.backends import Argument

from ..graph.nodes import Broadcast, Input, Map, Node, Reshape, Take, Transpose, in_order
from ..shapes import fits
from ..source import Source
from .traps import would_trap

_PADDED_SHARE = 0.25


def with_index_limits(inputs: Sequence[Argument], outputs: Sequence[Node]) -> list[Argument]:
    """An input whose every element is looked up in a table, such as token ids, gets its size."""
    limits: dict[str, int] = {}
    for node in in_order(outputs):
        if isinstance(node.op, Take) and (name := _origin(node.inputs[1])):
            extent = node.inputs[0].shape[node.op.axis]
            if isinstance(extent, int):  # An open table is checked where it is looked up.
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


def make_examples(
    source: Source,
    inputs: Sequence[Argument],
    outputs: Sequence[Argument],
    graph: Sequence[Node],
    samples: Mapping[str, Array] | None,
    cached: Mapping[str, Array],
    lengths: Mapping[str, range] = MappingProxyType({}),
) -> tuple[dict[str, Array], ...]:
    """From the user's inputs, if they are of these shapes. Otherwise two, drawn at random."""
    rng = np.random.default_rng(0)

    def completed(values: dict[str, Array]) -> dict[str, Array]:
        if would_trap(graph, values):
            raise UsageError(
                f"{source.path} divides an integer by zero, or the least integer by -1, which "
                f"{source.framework} cannot do. Give inputs that avoid it with --sample-inputs."
            )
        return values | {a.name: x for a, x in zip(outputs, source.run(values), strict=True)}

    def drawn(padding: float) -> dict[str, Array]:
        for is_positive in (False, True):  # For a root, a logarithm or a divisor.
            values = {
                a.name: _of_rows(cached[a.name], a.shape, int(padding > 0))
                if a.name in cached
                else drawn_input(a, rng, padding, is_positive).astype(a.dtype)
                for a in inputs
            }
            values |= {
                a.name: _lengths(a, lengths[a.name], rng, is_padded=padding > 0)
                for a in inputs
                if a.name in lengths
            }
            values |= source.state
            if not is_positive and would_trap(graph, values):
                continue
            example = completed(values)
            if not any(np.isnan(example[output.name]).any() for output in outputs):
                break
        return example

    if samples is not None and fits(inputs, samples):
        examples = [completed({a.name: _given(a, samples[a.name]) for a in inputs})]
    else:
        examples = [drawn(0), drawn(_PADDED_SHARE)]
    for output in outputs:
        if output.nbytes and all(np.isnan(example[output.name]).all() for example in examples):
            raise UsageError(
                f"{source.path} gives only NaN for '{output.name}', so it cannot be checked. "
                "Give inputs that suit it with --sample-inputs."
            )
    return tuple(examples)


def _lengths(argument: Argument, valid: range, rng: np.random.Generator, is_padded: bool) -> Array:
    """The greatest, or else any, with the first one halfway."""
    values = np.full(argument.shape, valid[-1], argument.dtype)
    if is_padded:
        values[...] = rng.integers(valid.start, valid.stop, argument.shape)
        values.reshape(-1)[:1] = valid[(len(valid) - 1) // 2]
    return values


def _of_rows(rows: Array, shape: tuple[int, ...], seed: int) -> Array:
    """A cache that starts as `rows` does, and goes on with random ones of the others."""
    row = tuple(slice(None if n == m else 1) for n, m in zip(shape, rows.shape, strict=True))[1:]
    rows = rows[(slice(None), *row)]
    varying = [n if m == 1 else 1 for n, m in zip(shape[1:], rows.shape[1:], strict=True)]
    picks = np.random.default_rng(seed).integers(len(rows) > 1, len(rows), (shape[0], *varying))
    picks[:1] = 0
    return np.take_along_axis(rows, picks, 0)


def _given(argument: Argument, value: Array) -> Array:
    if not np.can_cast(value.dtype, argument.dtype, "same_kind"):
        raise UsageError(
            f"--sample-inputs: '{argument.name}' is {value.dtype}, and the model takes "
            f"{argument.dtype}."
        )
    limit = argument.index_limit
    if limit is not None and not ((-limit <= value) & (value < limit)).all():
        raise UsageError(f"--sample-inputs: '{argument.name}' must hold indices below {limit}.")
    return value.astype(argument.dtype, order="C", copy=False)


def drawn_input(
    argument: Argument, rng: np.random.Generator, padding: float, is_positive: bool
) -> Array:
    shape = argument.shape
    if argument.index_limit is not None:
        return rng.integers(min(argument.index_limit, np.iinfo(argument.dtype).max), size=shape)
    if "float" in argument.dtype:
        return rng.uniform(0.05, 0.95, shape) if is_positive else rng.standard_normal(shape)
    if argument.dtype in ("uint8", "int8"):  # Pixels, most likely.
        return rng.integers(1, 128, shape) if is_positive else rng.integers(256, size=shape)
    if is_positive:
        return np.ones(shape)
    # Other integers are most likely a mask, which is valid if it only leaves out a tail.
    length = shape[-1] if shape else 1
    return np.broadcast_to(np.arange(length) < length * (1 - padding), shape or 1).reshape(shape)
