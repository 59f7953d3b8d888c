"""Further examples, with what ordinary ones lack: extreme values, and masks with empty rows."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from metasched import Array, UsageError
from metasched.backends import Argument

from ..graph.nodes import Concat, Input, Map, Node, Reduce, Reshape, Take, View, in_order
from ..source import Source
from .traps import risky_divisions, would_trap

_ROUNDS = 2
_ROUNDS_IF_SMALL = 12
"""An input of few elements needs many rounds to meet every value."""
_SMALL_ELEMENTS = 1 << 20
_COPIES = 3
"""Of each extreme value in a large input. With more, none of its rows would stay finite."""

Values = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Special:
    inputs: Values
    outputs: Values
    """The framework's."""
    is_masked: bool
    """Only its masks are unusual, as they are in real batches. Otherwise it has extreme values."""


def make_specials(
    source: Source,
    inputs: Sequence[Argument],
    outputs: Mapping[str, Node],
    example: Mapping[str, Array],
    is_given: bool,
    lengths: Collection[str] = (),
) -> list[Special]:
    """Variations of an example, less those that the framework does not take.

    If the user gave it, its integers stay: they may be lengths or codes, with few valid values.
    Parameters, and inputs that are known to be `lengths`, always stay.
    """
    nodes, rng = list(in_order(outputs.values())), np.random.default_rng(0)
    ordinary = {a.name: example[a.name] for a in inputs}
    varied = [a for a in inputs if a.nbytes and not (is_given and np.dtype(a.dtype).kind in "iu")]
    varied = [a for a in varied if a.name not in lengths and a.name not in source.parameters]
    indexing = _inputs_behind(x.inputs[1] for x in nodes if isinstance(x.op, Take))
    dividing = _inputs_behind(risky_divisions(nodes))
    delicate, additive = indexing | dividing, _additive_masks(nodes)

    def extreme(a: Argument, number: int) -> Array:
        value = ordinary[a.name]
        if a.index_limit is not None:
            return _indices(a, rng)
        if a.dtype == "bool":
            return value if a.name in delicate else np.asarray(rng.random(a.shape) < 0.5)
        if "float" in a.dtype:
            return value if a.name in delicate else _floats(value, number, rng)
        return value if a.name in indexing else _integers(value, number, rng, a.name in dividing)

    def first_taken(is_masked: bool, *choices: Values) -> Iterator[Special]:
        for changes in choices:
            values = ordinary | changes
            is_new = any(value is not ordinary[name] for name, value in changes.items())
            if is_new and not would_trap(nodes, values):
                with contextlib.suppress(UsageError):
                    results = dict(zip(outputs, source.run(values), strict=True))
                    yield Special(values, results, is_masked)
                    return

    masks = [
        a for a in varied if a.name in additive or ("float" not in a.dtype and not a.index_limit)
    ]
    specials = [*first_taken(True, {a.name: _left_padded(a) for a in masks})]
    if any(math.prod(a.shape[:-1]) == 1 for a in masks):  # A single row cannot be both.
        specials += first_taken(True, {a.name: _mask(a, np.zeros(a.shape, bool)) for a in masks})
    is_small = sum(x.size for x in nodes) < _SMALL_ELEMENTS
    for number in range(_ROUNDS_IF_SMALL if is_small else _ROUNDS):
        drawn = {a.name: extreme(a, number) for a in varied}
        specials += first_taken(False, drawn, {k: x for k, x in drawn.items() if k not in delicate})
    return specials


def _floats(ordinary: Array, number: int, rng: np.random.Generator) -> Array:
    """Every other round is finite, for a model in which one NaN reaches all the outputs."""
    limits = ml_dtypes.finfo(ordinary.dtype)
    most, tiny = float(limits.max), float(limits.tiny)
    sizes = [0.0, most**0.8, tiny**0.8, 100.0, most, tiny / 4]
    values = [sign * size for size in sizes for sign in (1, -1)]
    if number % 2 == 0:
        values = [np.nan, np.inf, -np.inf, *values[:3]]
    return _sprinkled(ordinary, np.array(values).astype(ordinary.dtype), number // 2, rng)


def _integers(ordinary: Array, number: int, rng: np.random.Generator, divides: bool) -> Array:
    """The limits of the type, among ordinary values or else among values of its whole range."""
    dtype, limits = ordinary.dtype, np.iinfo(ordinary.dtype)
    edges = [limits.max, limits.min, limits.max // 2 + 1, limits.max - 1, limits.min + 1, 0, -1]
    if number % 2:
        anywhere = rng.integers(limits.min, limits.max, ordinary.shape, dtype, endpoint=True)
        ordinary = np.asarray(anywhere)
    values = np.array([edge for edge in edges if edge >= limits.min], dtype)
    drawn = _sprinkled(ordinary, values, number // 2, rng)
    return np.where((drawn == 0) | (drawn == -1), 3, drawn).astype(dtype) if divides else drawn


def _indices(argument: Argument, rng: np.random.Generator) -> Array:
    """All that are in range: negative ones too, and the first and the last."""
    assert argument.index_limit is not None
    limits = np.iinfo(argument.dtype)
    low, high = max(argument.index_floor, limits.min), min(argument.index_limit - 1, limits.max)
    drawn = rng.integers(low, high, argument.shape, argument.dtype, endpoint=True)
    return _sprinkled(drawn, np.array([high, low], argument.dtype), 0, rng)


def _sprinkled(ordinary: Array, values: Array, turn: int, rng: np.random.Generator) -> Array:
    """With `values` in up to half of the places. Each turn goes on where the last one stopped."""
    count = min(math.ceil(ordinary.size / 2), _COPIES * values.size)
    result = np.array(ordinary, order="C")
    chosen = values.take(turn * count + np.arange(count), mode="wrap")
    result.reshape(-1)[rng.choice(ordinary.size, count, replace=False)] = chosen
    return result


def _left_padded(argument: Argument) -> Array:
    """Each row lacks its first quarter. If there are several, the first is wholly off."""
    length = argument.shape[-1] if argument.shape else 1
    rows = np.tile(np.arange(length) >= length / 4, (math.prod(argument.shape[:-1]), 1))
    rows[0] &= len(rows) == 1
    return _mask(argument, rows.reshape(argument.shape))


def _mask(argument: Argument, is_on: Array) -> Array:
    values = np.where(is_on, 0, -np.inf) if "float" in argument.dtype else is_on
    return values.astype(argument.dtype)


def _inputs_behind(nodes: Iterable[Node]) -> set[str]:
    return {x.op.name for x in in_order(nodes) if isinstance(x.op, Input)}


def _additive_masks(nodes: Sequence[Node]) -> set[str]:
    """The inputs that are added to the scores of a softmax."""
    scores: set[Node] = set()
    added: set[Node] = set()
    for x in reversed(nodes):
        is_carried = isinstance(x.op, View | Reshape | Concat) or x.op in (
            Map("cast"),
            Map("where"),
        )
        if isinstance(x.op, Reduce) and x.op.reducer == "peak":
            scores.update(x.inputs)
        elif x.op == Map("add") and (x in scores or x in added):
            added.update(x.inputs)
        elif is_carried:
            for kind in (scores, added):
                kind.update(x.inputs if x in kind else ())
    return {x.op.name for x in added if isinstance(x.op, Input) and x.is_float}
