"""A model for some shapes: calls of tasks on named values, and examples of what it gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from metasched import Array
from metasched.backends import Argument, Bound, FallbackNode, Signature
from metasched.sizes import Extent, Requirement, Size


@dataclass(frozen=True)
class Call:
    """A task, by its position in the program, applied to named values."""

    task: int
    operands: tuple[str, ...]
    """For each of the task's tensors: a model's argument, a weight, or an intermediate value.

    A value is only its bytes, so two calls may see it in different shapes.
    """
    bounds: tuple[Bound, ...] = ()
    sizes: Mapping[str, Extent] = field(default_factory=dict, hash=False)
    """For each of the task's open sizes, by name: its value in the model's own dimensions."""

    def tensors(self, arguments: Sequence[Argument]) -> list[tuple[str, Argument]]:
        """Each operand, with the one of the task's `arguments` that it is."""
        return list(zip(self.operands, arguments[len(self.sizes) :], strict=True))


def tail_of(cache: str) -> str:
    """The name, among a call's operands, of what an output adds to the input that it extends."""
    return f"\0tail {cache}"


@dataclass(frozen=True, eq=False)
class Rounded:
    """A kernel's result that is rounded to integers or to short floats."""

    maker: str
    """For the error message."""
    value: Array
    """The reference's."""
    low: Array
    high: Array
    """What may be right as well. They differ from `value` only next to a tie."""


@dataclass(frozen=True, eq=False)
class Guide:
    """What an example gives, if every kernel reads the reference's rounded values.

    Left to themselves, two right programs round a few ties apart, and drift further at each layer.
    """

    rounded: Mapping[str, Rounded]
    """By their names in the calls."""
    outputs: Mapping[str, Array]


class Referee(ABC):
    """A reader's judgement of the outputs that a fixed tolerance cannot settle.

    Its methods give warnings. They raise `WrongResult` if the kernels are at fault, and another
    `MetaschedError` if no other kernels would do better.
    """

    @abstractmethod
    def review(self, number: int, outputs: Mapping[str, Array]) -> list[str]:
        """For one of the variant's examples. Some output is beyond the model's tolerance."""

    @abstractmethod
    def review_special(self, number: int, outputs: Mapping[str, Array]) -> list[str]:
        """For one of the variant's specials."""


@dataclass(frozen=True, eq=False)
class Variant:
    """The model for one shape of its inputs, or with open dimensions for one sub-range of them.

    In the second case its calls are right for any sizes, and its examples are for one.
    """

    arguments: tuple[Argument, ...]
    """The inputs, and then the outputs."""
    calls: tuple[Call, ...]
    examples: tuple[Mapping[str, Array], ...]
    """Values of all the arguments. The outputs are the source framework's."""
    guides: tuple[Guide, ...] = ()
    """One for each example, if the model rounds."""
    specials: tuple[Mapping[str, Array], ...] = ()
    """Further inputs, with unusual values. They are never timed, and only the referee judges."""
    referee: Referee | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The value of each open dimension in the examples, and in the arguments' `shape`."""
    requirements: tuple[Requirement, ...] = ()
    """What the model demands of its open dimensions."""
    serves: Size | None = None
    """As `SubRange.serves`."""
    is_shipped: bool = True
    """If not, it only checks another variant's calls on other sizes. Such variants come last."""
    part: int | None = None
    """Where the framework runs some of the model: which of the compiled parts this is."""
    parameters: frozenset[str] = frozenset()
    """The inputs that are weights. All examples share them, and the check does not copy them."""

    @property
    def signature(self) -> Signature:
        sizes = (Argument(name, "int64", (), is_scalar=True, is_size=True) for name in self.sizes)
        arguments = (*sizes, *self.arguments)
        return Signature(arguments, requirements=self.requirements, serves=self.serves)

    @property
    def tails(self) -> dict[str, tuple[str, Extent]]:
        """For each `tail_of` a cache: the cache, and the offset in bytes at which it starts."""
        inputs = {argument.name: argument for argument in self.arguments}
        pasts = {a.name: inputs[a.extends] for a in self.arguments if a.extends}
        return {
            tail_of(name): (name, math.prod(past.extents) * np.dtype(past.dtype).itemsize)
            for name, past in pasts.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """The referee may be as large as the model, and stays in the process that read it."""
        return vars(self) | {"referee": None}

    @property
    def label(self) -> str:
        inputs = (a for a in self.arguments if a.kind == "input" and not a.is_state)
        shapes = {a.name: "x".join(map(str, a.shape)) for a in inputs}
        start = "" if self.part is None else f"part {self.part}: "
        return start + " ".join(f"{name}={value}" for name, value in (self.sizes or shapes).items())


@dataclass(frozen=True, eq=False)
class ModelData:
    """All its variants, and what they share."""

    variants: tuple[Variant, ...]
    weights: Mapping[str, Array]
    """The values of the tasks' constant arguments."""
    framework: str
    """What computed the examples."""
    tolerance: float
    """The share of an output's range by which it may differ from theirs."""
    state: Mapping[str, Array] = field(default_factory=dict)
    """The initial values of the inputs that are state."""
    fallbacks: tuple[FallbackNode, ...] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Further files for the artifact, such as the parts that the framework runs."""

    @property
    def shipped(self) -> list[Variant]:
        """The variants that an artifact offers, and that are timed."""
        return [variant for variant in self.variants if variant.is_shipped]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())
