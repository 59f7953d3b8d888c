"""A model that cannot be compiled whole, as compiled parts with its framework's parts between.

Each compiled part is read and checked as a model of its own. A shape that depends on values is,
to the part that comes next, just an open dimension. The parts share their tasks and one library.
"""

import dataclasses
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metasched import MetaschedError, UsageError
from metasched.backends import Argument, FallbackNode, ModelOptions, Program, Ranges
from metasched.runtime import PLAN
from metasched.sizes import Size

from ..check import verdicts
from ..graph.nodes import constant
from ..kernels.extraction import Extraction
from ..model import Model
from ..pipeline import to_variants
from ..ranges import range_around
from ..shapes import choose_shapes
from ..source import Refusal, Source
from ..variants import Variant
from .segments import Segment, Segmenter, Unit

PlanItem = dict[str, Any]
"""As `PLAN` describes."""

PRODUCTS_AN_ELEMENT = 16
"""How many multiply-adds take as long as reading or writing one element."""
_LEAST_WORK = 10_000
_TOO_SMALL = "it is in a part too small to pay for the hand-over"

_log = logging.getLogger("metasched.models")


class Divisible(ABC):
    """A model whose units know whether they can be compiled, and its values on one example."""

    path: Path
    framework: str
    package: str
    inputs: Sequence[Argument]
    outputs: Sequence[str]
    units: Sequence[Unit]
    ranges: Ranges
    """For those of the parts' dimensions that are the model's own."""

    @abstractmethod
    def values(self, names: Sequence[str]) -> list[Any]:
        """Raises `UsageError`."""

    @abstractmethod
    def seconds(self) -> Mapping[Unit, float]:
        """How long the framework takes over each."""

    @abstractmethod
    def source(self, segment: Segment) -> Source:
        """With the segment's inputs and outputs, in their order. Raises `UsageError`."""

    @abstractmethod
    def serialised(self, segment: Segment) -> bytes:
        """For `metasched_runtime.frameworks`."""


def in_parts(survey: Callable[[], Divisible], refusal: Refusal, options: ModelOptions) -> Program:
    """For a model that `refusal` kept from being compiled whole."""
    model = surveyed(survey, refusal, options)
    pieces = Pieces(model.framework, model.package, options)
    return pieces.program(model.path, model.inputs, Divider(model, options, pieces).steps())


def surveyed(
    survey: Callable[[], Divisible], refusal: MetaschedError, options: ModelOptions
) -> Divisible:
    """Raises `refusal` unless its framework can and may take some nodes."""
    _log.info("looking for all the nodes that cannot be compiled")
    try:
        model = survey()
    except UsageError:  # Its framework cannot run it either.
        raise refusal from None
    if not (refused := [unit for unit in model.units if unit.reason]):
        raise refusal
    if not options.fallback:
        lines = [f"  {unit.op_type} '{unit.name}': {unit.reason}" for unit in refused]
        heading = f"{len(lines)} nodes cannot be compiled:"
        raise Refusal("\n".join([str(refusal), *[heading, *lines] * (len(lines) > 1)]))
    return model


class Pieces:
    """The compiled parts of one artifact, and the framework's."""

    def __init__(self, framework: str, package: str, options: ModelOptions) -> None:
        self.fallbacks: list[FallbackNode] = []
        self.results: list[Argument] = []
        """The model's outputs, with typical shapes."""
        self._framework, self._package, self._extraction = framework, package, Extraction(options)
        self._variants: list[Variant] = []
        self._tolerances = [0.0]
        self._files: dict[str, bytes] = {}

    def compiled(self, source: Source, options: ModelOptions, *, is_all: bool = False) -> list[int]:
        """The positions of its signatures. With `is_all`, its outputs are the model's."""
        variants, tolerance = to_variants(source, options, self._extraction, is_part=True)
        first = sum(variant.is_shipped for variant in self._variants)
        self._variants += (dataclasses.replace(x, part=len(self._tolerances)) for x in variants)
        self._tolerances.append(tolerance)
        if is_all:
            results = (a.as_declared() for a in variants[0].signature.results)
            self.results = [Argument(a.name, a.dtype, a.shape, "output") for a in results]
        return list(range(first, first + sum(variant.is_shipped for variant in variants)))

    def stored(self, content: bytes) -> str:
        """The name of its file."""
        name = next((name for name, x in self._files.items() if x == content), None)
        name = name or f"part{len(self._files)}.{self._package}"
        self._files[name] = content
        return name

    def program(self, path: Path, inputs: Sequence[Argument], steps: list[PlanItem]) -> Program:
        plan = {"needs": self._package, "steps": steps}
        for key, arguments in (("in", inputs), ("out", self.results)):
            plan[key] = [argument.to_json() for argument in arguments]
        variants = sorted(self._variants or [self._idle()], key=lambda x: not x.is_shipped)
        whole = Model(
            tuple(variants),
            self._extraction.weights,
            self._framework,
            max(self._tolerances),
            fallbacks=tuple(self.fallbacks),
            files=self._files | {PLAN: json.dumps(plan).encode()},
        )
        return Program(path.name, self._extraction.tasks, whole)

    def _idle(self) -> Variant:
        """An artifact has a library, even if none of the model is worth compiling."""
        nothing = np.zeros(1, "int32")
        (calls,) = self._extraction.add({"idle": constant(nothing)}, [{}], []).calls
        return Variant((Argument("idle", "int32", (1,), "output"),), calls, ({"idle": nothing},))


class Divider:
    """Adds a model's parts to `pieces`."""

    def __init__(self, model: Divisible, options: ModelOptions, pieces: Pieces) -> None:
        self._model, self._options, self._pieces = model, options, pieces

    def steps(self) -> list[PlanItem]:
        model = self._model
        steps = [
            {"inputs": segment.inputs, "outputs": segment.outputs} | self._step(segment)
            for segment in self._segments()
        ]
        self._pieces.results = list(map(_result, model.outputs, model.values(model.outputs)))
        self._pieces.fallbacks += self._fallbacks()
        return steps

    def _segments(self) -> list[Segment]:
        model = self._model
        segmenter = Segmenter(model.units, {a.name for a in model.inputs}, model.outputs)
        while True:
            segments = segmenter.segments()
            compiled = (segment.own for segment in segments if segment.is_compiled)
            small = [own for own in compiled if sum(unit.work for unit in own) < _LEAST_WORK]
            if not small:
                return segments
            for unit in (unit for own in small for unit in own):
                unit.reason = _TOO_SMALL

    def _step(self, segment: Segment) -> dict[str, Any]:
        step: dict[str, Any] = {}
        if segment.is_compiled:
            try:
                step["signatures"] = self._compile(segment)
            except verdicts.Misread:  # The model is cut again, around those nodes.
                raise
            except MetaschedError as error:
                reason = str(error).removeprefix(f"{self._model.path}: ").partition("\n")[0]
                for unit in segment.own:
                    unit.reason = f"its part cannot be compiled: {reason.rstrip('.')}"
        # The framework may give shapes that a compiled part refuses, and that no caller can avoid.
        if not step or not {a.name for a in self._model.inputs}.issuperset(segment.inputs):
            step["file"] = self._pieces.stored(self._model.serialised(segment))
        return step

    def _compile(self, segment: Segment) -> list[int]:
        """Gives the positions of its signatures among the artifact's."""
        source = self._model.source(segment)
        options = self._options_for(source, self._model.values(segment.inputs))
        return self._pieces.compiled(source, options)

    def _options_for(self, source: Source, values: Sequence[Any]) -> ModelOptions:
        """A dimension that is not the model's own is tuned for sizes near the example's."""
        (inputs,) = choose_shapes(source, ModelOptions())
        samples = {a.name: np.asarray(value) for a, value in zip(inputs, values, strict=True)}
        own, ranges = self._model.ranges, {}
        for argument in inputs:
            for extent, size in zip(argument.extents, samples[argument.name].shape, strict=True):
                if isinstance(extent, Size) and (line := extent.linear()):
                    size = max(1, (size - line[2]) // line[1])
                    ranges[line[0]] = own.get(line[0], range_around(size))
        return dataclasses.replace(
            self._options, shapes={}, samples=samples, ranges=ranges, extends_caches=False
        )

    def _fallbacks(self) -> tuple[FallbackNode, ...]:
        seconds = self._model.seconds()
        total = sum(seconds.values()) or 1
        return tuple(
            FallbackNode(unit.op_type, unit.name, unit.reason, seconds.get(unit, 0) / total)
            for unit in self._model.units
            if unit.reason
        )


def _result(name: str, value: Any) -> Argument:
    is_tensor = isinstance(value, np.ndarray)
    dtype, shape = (value.dtype.name, value.shape) if is_tensor else ("object", ())
    return Argument(name, dtype, shape, "output")
