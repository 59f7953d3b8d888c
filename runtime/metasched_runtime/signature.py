"""What a kernel takes and gives."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np

from metasched_runtime.sizes import Extent, Requirement, Size, as_tree, from_tree, value_of

Array = np.ndarray[Any, Any]
"""A NumPy array of any shape and type."""
Side = Literal["below", "above"]

_INT64 = np.iinfo(np.int64)


@dataclass(frozen=True)
class Argument:
    """One parameter of a workload."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """Where a dimension is open, this holds a typical size, and `dims` the truth."""
    kind: Literal["input", "constant", "output"] = "input"
    is_scalar: bool = False
    """Passed by value, as a Python number."""
    index_floor: int = 0
    index_limit: int | None = None
    """For an input that indexes a tensor: values in [index_floor, index_limit) are safe."""
    limit_is_strict: bool = False
    """Values outside that range would read or write out of bounds, so calls must refuse them."""
    is_state: bool = False
    """For an input that callers do not pass, since the loaded model keeps it between calls."""
    updates: str | None = None
    """For an output that callers do not get: the input whose value it becomes after the call."""
    dims: tuple[Extent, ...] | None = None
    """The shape in terms of the open sizes. None if it is fixed."""
    is_size: bool = False
    """For a scalar that callers do not pass: an open size, which their inputs' shapes tell."""
    extends: str | None = None
    """For an output that is a cache: the input that it starts with. The two may share memory."""
    cache_axis: int = 0
    """For a cache, going in or out: where the model has the dimension that comes first here."""
    skipped_side: Side | None = None
    """Indices on this side of their range are never looked up, so calls accept them."""

    @property
    def accepted(self) -> tuple[int, int] | None:
        """The floor and the limit of the indices that a call takes, if it checks them."""
        if not self.limit_is_strict or self.index_limit is None:
            return None
        floor = _INT64.min if self.skipped_side == "below" else self.index_floor
        return floor, _INT64.max if self.skipped_side == "above" else self.index_limit

    @property
    def extents(self) -> tuple[Extent, ...]:
        """Its shape in any call."""
        return self.shape if self.dims is None else self.dims

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def at(self, sizes: Mapping[str, int]) -> "Argument":
        """With the `shape` that it has for these values of the open sizes."""
        return replace(self, shape=tuple(value_of(extent, sizes) for extent in self.extents))

    def as_declared(self) -> "Argument":
        """With a cache's first dimension back at its `cache_axis`."""

        def moved(extents: tuple[Any, ...]) -> tuple[Any, ...]:
            after = self.cache_axis + 1
            return (*extents[1:after], *extents[:1], *extents[after:])

        return replace(self, shape=moved(self.shape), dims=self.dims and moved(self.dims))

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}" + ("" if self.is_scalar else str(list(self.extents)))

    def to_json(self) -> dict[str, Any]:
        data = vars(self) | {"dims": self.dims and list(map(as_tree, self.dims))}
        return {key: x for key, x in data.items() if key != "skipped_side" or x}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Argument":
        dims = tuple(map(from_tree, data.get("dims") or ())) or None
        return cls(**{**data, "shape": tuple(data["shape"]), "dims": dims})


@dataclass(frozen=True)
class Origin:
    """Where a call shows an open size: an input has `scale * size + offset` along `axis`."""

    argument: Argument
    axis: int
    scale: int
    offset: int


@dataclass(frozen=True)
class Signature:
    """The parameters of a compiled kernel's two functions.

    prepare(*constants, *packed)
    run(*kept, *packed, *inputs, *outputs)

    The open sizes come first among the inputs, and a model's state comes last. Its outputs are the
    results, then the updates of the caller's inputs, and then those of the state, in its order.
    """

    arguments: tuple[Argument, ...]
    packed: tuple[Argument, ...] = ()
    """What `prepare` computes from the constants. With none, there is no `prepare`."""
    kept: tuple[int, ...] = ()
    """Positions, among the constants, of those that `run` reads as they are."""
    requirements: tuple[Requirement, ...] = ()
    """What the open sizes must meet. The compiled code relies on it."""
    serves: Size | None = None
    """Of the signatures that fit a call, it takes the first where this is not negative."""

    @property
    def constants(self) -> tuple[Argument, ...]:
        return self._of_kind("constant")

    @property
    def inputs(self) -> tuple[Argument, ...]:
        return self._of_kind("input")

    @property
    def outputs(self) -> tuple[Argument, ...]:
        return self._of_kind("output")

    @functools.cached_property
    def passed(self) -> tuple[Argument, ...]:
        """The inputs that a caller gives."""
        return tuple(a for a in self.inputs if not a.is_state and not a.is_size)

    @functools.cached_property
    def kinds_of_shape(self) -> tuple[int, ...]:
        """For each of `passed`, the position of the first that has the same extents."""
        firsts: dict[tuple[Extent, ...], int] = {}
        return tuple(firsts.setdefault(a.extents, n) for n, a in enumerate(self.passed))

    @functools.cached_property
    def sizes(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if argument.is_size)

    @functools.cached_property
    def origins(self) -> dict[str, Origin]:
        """For each open size that a call shows, the first place where it does."""
        found: dict[str, Origin] = {}
        for argument in self.passed:
            for axis, extent in enumerate(argument.extents):
                if isinstance(extent, Size) and (linear := extent.linear()):
                    found.setdefault(linear[0], Origin(argument, axis, *linear[1:]))
        return found

    @property
    def state(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if argument.is_state)

    @functools.cached_property
    def results(self) -> tuple[Argument, ...]:
        """The outputs that a caller gets."""
        return tuple(argument for argument in self.outputs if argument.updates is None)

    @property
    def updated(self) -> tuple[Argument, ...]:
        """The caller's inputs that are updated in place, in the order of their updates."""
        passed = {argument.name: argument for argument in self.passed}
        return tuple(passed[a.updates] for a in self.outputs if a.updates in passed)

    @property
    def varying(self) -> list[int]:
        """The positions of the inputs and then of the outputs, as `run` takes them."""
        kinds = [argument.kind for argument in self.arguments]
        return [n for wanted in ("input", "output") for n, k in enumerate(kinds) if k == wanted]

    @property
    def parameters(self) -> tuple[Argument, ...]:
        """All those of `run`."""
        return (*(self.constants[n] for n in self.kept), *self.packed, *self.inputs, *self.outputs)

    def _of_kind(self, kind: str) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if argument.kind == kind)

    def to_json(self) -> dict[str, Any]:
        return {
            "arguments": [argument.to_json() for argument in self.arguments],
            "packed": [argument.to_json() for argument in self.packed],
            "kept": self.kept,
            "requirements": [[as_tree(each.size), each.reason] for each in self.requirements],
            "serves": None if self.serves is None else as_tree(self.serves),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        arguments, packed = (
            tuple(map(Argument.from_json, data[k])) for k in ("arguments", "packed")
        )
        needs = tuple(Requirement(from_tree(x), why) for x, why in data.get("requirements", ()))
        serves = None if data.get("serves") is None else from_tree(data["serves"])
        return cls(arguments, packed, tuple(data["kept"]), needs, serves)
