"""Checking and timing a linked model. This runs in a worker."""

import statistics
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from metasched import Array, MetaschedError, WrongResult, aligned
from metasched.backends import Argument, Builder, Executable
from metasched.searching import Verdict, calls_for, misaligned, perturb_heap, poisoned

from ..variants import ModelData, Rounded, Variant
from . import probes
from .agreement import nearness, relative_error

_MIN_SAMPLES = 5
_LABEL_WIDTH = 80

Values = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Doubt:
    """What a variant gave for an example beyond the tolerance, or for any of its specials."""

    variant: int
    number: int
    outputs: Values
    is_special: bool = False


class _Entry:
    def __init__(self, variant: Variant, executable: Executable) -> None:
        self._arguments, self._parameters = variant.arguments, variant.parameters
        self._sizes = tuple(variant.sizes.values())
        self._executable = executable
        self._run = executable.prepare_for_check(())

    def __call__(self, inputs: Values) -> Values:
        """The outputs."""
        values = self._values(inputs, misaligned)
        self._run(*self._adapted(values))
        return self._outputs(values)

    def time(self, inputs: Values, seconds: float) -> tuple[float, Values]:
        """The median time of a call, and the outputs of the last."""
        values = self._values(inputs, aligned)
        timer = self._executable.timer(self._run, self._adapted(values))
        calls, end = calls_for(timer(1)), time.perf_counter() + seconds
        samples, latest = [timer(calls) / calls], end + _MIN_SAMPLES * seconds
        while (now := time.perf_counter()) < end or (len(samples) < _MIN_SAMPLES and now < latest):
            samples.append(timer(calls) / calls)
        timer(0)
        return statistics.median(samples), self._outputs(values)

    def _values(self, inputs: Values, copy: Callable[[Array], Array]) -> list[Array]:
        def value(a: Argument) -> Array:
            if a.kind == "output":
                return poisoned(copy(np.zeros(a.shape, a.dtype)), 0xFF)
            return inputs[a.name] if a.name in self._parameters else copy(inputs[a.name])

        return list(map(value, self._arguments))

    def _adapted(self, values: list[Array]) -> list[object]:
        return [*self._sizes, *map(self._executable.adapt, values)]

    def _outputs(self, values: list[Array]) -> Values:
        pairs = zip(self._arguments, values, strict=True)
        return {argument.name: value for argument, value in pairs if argument.kind == "output"}


def examine(
    builder: Builder, model: ModelData, files: Mapping[str, Path], seconds: float
) -> Verdict:
    """Run it on every example, and time it, given `seconds`. Raises `WrongResult`."""
    perturb_heap()
    linked = probes.entries(model)
    signatures = [variant.signature for variant in linked]
    executables = builder.backend.open_linked(files, signatures, asdict(builder.target))
    entries = map(_Entry, linked, executables)
    found, latencies, doubts = [], [], []
    for position, (variant, entry) in enumerate([(v, next(entries)) for v in model.variants]):
        judge, wanted = _Judge(model, variant), variant.examples
        if variant.guides:
            exposed, guided = next(entries), next(entries)
            judge.check_roundings(guided)
            wanted = tuple(map(exposed, variant.examples))
        for number, (example, expected) in enumerate(zip(variant.examples, wanted, strict=True)):
            outputs = entry(example)
            if not judge.accepts(outputs, expected):
                doubts.append(Doubt(position, number, outputs))
            found += [nearness(value, example[name]) for name, value in outputs.items()]
        if seconds and variant.is_shipped:
            latency, last = entry.time(example, seconds / len(model.shipped))
            # A race may show only now.
            if _worst(last, outputs)[0] and not judge.accepts(last, expected):
                doubts.append(Doubt(position, number, last))
            latencies.append(latency)
        for number, special in enumerate(variant.specials):
            doubts.append(Doubt(position, number, entry(special), is_special=True))
    errors, cosines = zip(*found, strict=True)
    return Verdict(max(errors), min(cosines), latencies, doubts)


def settle(model: ModelData, doubts: Sequence[Doubt]) -> list[str]:
    """Put each to its referee, in the process that read the model. Gives the warnings.

    Raises `WrongResult`, or another `MetaschedError` where the kernels are not at fault.
    """
    warnings: dict[bool, str] = {}  # One of each kind says enough.
    for doubt in doubts:
        variant = model.variants[doubt.variant]
        if referee := variant.referee:
            review = referee.review_special if doubt.is_special else referee.review
            try:
                for warning in review(doubt.number, doubt.outputs):
                    warnings.setdefault(doubt.is_special, warning)
            except MetaschedError as error:
                error.args = (f"{error}{_which(model, variant)}",)
                raise
        elif not doubt.is_special:
            expected, whose = variant.examples[doubt.number], f"{model.framework}'s"
            _Judge(model, variant).compare(doubt.outputs, expected, whose, model.tolerance)
    return list(warnings.values())


def _worst(outputs: Values, expected: Values) -> tuple[float, str]:
    """The largest error of any output, and its name."""
    return max(((relative_error(x, expected[k]), k) for k, x in outputs.items()), default=(0, ""))


@dataclass(frozen=True)
class _Judge:
    model: ModelData
    variant: Variant

    def accepts(self, outputs: Values, expected: Values) -> bool:
        """A model that rounds must give just what its kernels give with all roundings exposed."""
        if self.variant.guides:
            self.compare(outputs, expected, "its own kernels'", 0)
        return _worst(outputs, expected)[0] <= self.model.tolerance

    def check_roundings(self, guided: _Entry) -> None:
        for number, guide in enumerate(self.variant.guides):
            results = guided(probes.given(self.variant, number))
            for name, rounded in guide.rounded.items():
                self._require_within(results[name].reshape(rounded.value.shape), rounded)
            outputs = {name: results[name] for name in guide.outputs if name not in guide.rounded}
            self.compare(outputs, guide.outputs, "the reference's", self.model.tolerance)

    def compare(self, outputs: Values, expected: Values, whose: str, tolerance: float) -> None:
        error, name = _worst(outputs, expected)
        if error > tolerance:
            raise WrongResult(
                f"the output '{name}' differs from {whose} by {error:.2g} of its range. "
                f"{tolerance:g} is allowed.{_which(self.model, self.variant)}"
            )

    def _require_within(self, actual: Array, rounded: Rounded) -> None:
        with np.errstate(invalid="ignore"):
            is_right = (rounded.low <= actual) & (actual <= rounded.high)
        if not (is_right := is_right | (np.isnan(actual) & np.isnan(rounded.value))).all():
            first = int(np.argmin(is_right))
            raise WrongResult(
                f"{np.count_nonzero(~is_right)} of the {actual.size} elements that {rounded.maker} "
                "rounds differ from the reference's by more than a tie explains. One is "
                f"{actual.flat[first]} for {rounded.value.flat[first]}."
                f"{_which(self.model, self.variant)}"
            )


def _which(model: ModelData, variant: Variant) -> str:
    """A closing line, where there are several shapes. A decoder's label has dozens of inputs."""
    label = textwrap.shorten(variant.label, _LABEL_WIDTH, placeholder=" ...")
    return f"\nThat is for {label}" if len(model.variants) > 1 else ""
