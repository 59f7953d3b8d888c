"""A model as its framework has it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metasched import Array, UsageError
from metasched.backends import Argument
from metasched.sizes import Size, Undecided

from .graph.nodes import Node

COMPUTED_TYPES = (
    *("bool", "bfloat16", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)


class Refusal(UsageError):
    """Part of a model cannot be compiled, though its framework may well run it."""


class NeedsFixedSizes(Refusal):
    """A node can be imported only if the dimensions of these `names` are fixed."""

    names: Sequence[str] = ()

    @classmethod
    def of(cls, place: str, error: Undecided) -> "NeedsFixedSizes":
        refusal = cls(f"{place}: {error}.")
        refusal.names = error.names
        return refusal


@dataclass(frozen=True)
class DeclaredInput:
    name: str
    dtype: str
    dims: tuple[int | str, ...] | None
    """A dynamic dimension is its name, or an empty string. None where even the rank is open."""


class Source(ABC):
    """A graph with its weights, and a way to find out what it should give."""

    framework: str
    path: Path
    inputs: Sequence[DeclaredInput]
    outputs: Sequence[str]
    state: Mapping[str, Array] = {}
    """The inputs that the model keeps between calls, with their initial values. They come last."""
    updates: Mapping[str, str] = {}
    """The outputs that are the next value of an input, and its name. They come last, in order."""
    parameters: frozenset[str] = frozenset()
    """The inputs that are weights."""
    widens_halves = False
    """Whether the framework keeps float16 intermediates in float32."""
    misread: Mapping[str, str] = {}
    """The nodes that the check has found to differ, by their first outputs, and how."""
    derived: Mapping[str, Size] = {}
    """What the names of some dimensions stand for: `a * name + b`, in another's name."""
    limits: Mapping[str, tuple[int, int | None]] = {}
    """For some dimensions, the least and the greatest size that the model is declared to take."""
    operators: Mapping[str, Callable[..., Any]] = {}
    """The converters that plugins add."""

    def graph(self, inputs: Sequence[Argument]) -> tuple[dict[str, Node], dict[str, Node]]:
        """The outputs, and the values that the framework rounds, by name. Raises `Refusal`."""
        raise NotImplementedError

    @abstractmethod
    def run(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        """The outputs, in the graph's order. Raises `UsageError`."""

    def inspect(self, inputs: Mapping[str, Array], names: Sequence[str]) -> Mapping[str, Array]:
        """Of the values that the framework rounds, those that it can tell."""
        return {}
