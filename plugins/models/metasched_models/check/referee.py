"""Deciding who is wrong, when the kernels and the framework differ.

The third party is our own graph, run with NumPy. Kernels that differ from it are wrong. If the
framework differs from it, the model was misread, and no other kernel would help. But the
framework may be the coarse one, or choose otherwise where an operator leaves a choice. So where it
can show its inner values, a misreading has to show in some single node.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from metasched import Array, MetaschedError, WrongResult

from ..graph import interpreter
from ..graph.nodes import Node, in_order
from ..source import Source
from ..variants import Referee, Variant
from . import extremes, noise
from .orders import decided_by_ties
from .specials import Special
from .verdicts import Audit, Misread, amount

_NOTABLE = 10
"""An error of this many tolerances is reported, even though rounding explains it."""

_MISREAD = (
    "metasched misreads an operator of this model, so no other schedule would help. Please report "
    "it, with the model."
)
_MOST_ELEMENTS_AHEAD = 1 << 25
_UNLESS_THEY_OCCUR = "It matters only if such inputs occur."

_log = logging.getLogger("metasched.models")

Values = Mapping[str, Array]


@dataclass(frozen=True)
class _Finding:
    cause: Literal["kernels", "reading", "inputs", "rounding"]
    reason: str
    nodes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class GraphReferee(Referee):
    """For one shape of a model."""

    framework: str
    tolerance: float
    graph: Mapping[str, Node]
    """The outputs."""
    examples: Sequence[Values]
    specials: Sequence[Special] = ()
    rounds: bool = False
    """Whether it is quantised or narrowed, so that right programs end up whole steps apart."""
    has_samples: bool = False
    audit: Callable[[Values], Audit | None] | None = None

    def misread_nodes(self, example: Values) -> Mapping[str, str]:
        """Those for which even right kernels would fail on this example."""
        results = interpreter.run(list(self.graph.values()), example)
        finding = self._finding(
            example, dict(zip(self.graph, results, strict=True)), self.tolerance
        )
        return finding.nodes if finding else {}

    def review(self, number: int, outputs: Values) -> list[str]:
        match self._finding(self.examples[number], outputs, self.tolerance):
            case _Finding("kernels", reason):
                raise WrongResult(reason)
            case _Finding("reading", reason):
                raise MetaschedError(f"{reason}\n{_MISREAD}")
            case _Finding("inputs", reason):
                raise MetaschedError(f"{reason}\nGive typical inputs with --sample-inputs.")
            case _Finding("rounding", reason):
                return [reason]
        return []

    def review_special(self, number: int, outputs: Values) -> list[str]:
        special = self.specials[number]
        tolerance = max(extremes.GROSS_ERROR, 2 * self.tolerance)
        inputs = "a mask with empty rows" if special.is_masked else "extreme input values"
        is_ordinary = special.is_masked and not self.rounds
        finding = None
        if is_ordinary:  # Unlike intervals, this sees through a model of any depth.
            finding = self._finding(special.inputs | special.outputs, outputs, tolerance)
            is_ordinary = not (finding and extremes.is_disputed(self.graph, special.inputs))
        if not is_ordinary:
            finding = self._extreme_finding(special, outputs, tolerance)
        match finding:
            case _Finding("kernels", reason):
                raise WrongResult(f"with {inputs}, {reason}")
            case _Finding("reading", reason) if is_ordinary and not self.has_samples:
                raise MetaschedError(
                    f"with {inputs}, {reason}\n{_MISREAD}\n"
                    "If your masks have no such rows, give --sample-inputs."
                )
            case _Finding("reading", reason):
                return [f"with {inputs}, {reason} {_UNLESS_THEY_OCCUR}"]
        return []

    def _finding(self, example: Values, outputs: Values, tolerance: float) -> _Finding | None:
        errors = {name: noise.distance(x, example[name]) for name, x in outputs.items()}
        names = [name for name, x in outputs.items() if errors[name] > noise.floor(x, tolerance)]
        if not names:
            return None
        names.sort(key=lambda name: -errors[name])
        _log.info("measuring how far rounding alone moves '%s'", names[0])
        rounding = noise.Rounding({name: self.graph[name] for name in names}, example, tolerance)

        def differs(name: str) -> str:
            how = amount(outputs[name], example[name])
            return f"the output '{name}' differs from {self.framework}'s {how}"

        def refusal(name: str, allowed: float, cause: Literal["kernels", "reading"]) -> _Finding:
            if allowed >= noise.MOST_ERROR:
                why = "On these inputs rounding alone moves it too far for a check."
                return _Finding("inputs", f"{differs(name)}. {why}")
            limit = f" Rounding explains {allowed:.2g} at most." if errors[name] < np.inf else ""
            return _Finding(cause, f"{differs(name)}.{limit}")

        for name in names:
            if (allowed := rounding.exceeded(name, outputs[name], drifts=False)) is not None:
                return refusal(name, allowed, "kernels")
        limits = {name: rounding.exceeded(name, example[name], drifts=True) for name in names}
        disputed = {name: allowed for name, allowed in limits.items() if allowed is not None}
        audit = self.audit(example) if disputed and self.audit else None
        for name, allowed in disputed.items():
            if audit and audit.misread:
                first = f"The first node that differs is {next(iter(audit.misread.values()))}."
                return _Finding("reading", f"{differs(name)}. {first}", audit.misread)
            if audit:  # Every node is read rightly, so only a pass could have changed the result.
                is_excused = rounding.exceeded(name, audit.outputs[name], drifts=False) is None
            else:
                is_excused = bool(decided_by_ties({name: self.graph[name]}, example))
            if not is_excused:
                return refusal(name, allowed, "reading")
        worst = next((name for name in names if name not in disputed), None)
        if worst is None:
            return None
        if errors[worst] <= _NOTABLE * noise.floor(outputs[worst], tolerance):
            return None
        ours = amount(outputs[worst], rounding.precise[worst])
        return _Finding(
            "rounding",
            f"{differs(worst)}, and from a run with float64 sums {ours}. Rounding explains that "
            "on the inputs checked, so a fault of that size would go unseen.",
        )

    def _extreme_finding(self, special: Special, outputs: Values, share: float) -> _Finding | None:
        comparison = extremes.Comparison(self.graph, special, outputs, self.examples[0], share)

        def describe(name: str, wrong: Array) -> str:
            first = int(np.argmax(wrong))
            return (
                f"the output '{name}' differs from {self.framework}'s in "
                f"{np.count_nonzero(wrong)} of {wrong.size} elements. One is "
                f"{outputs[name].flat[first]!s} for {special.outputs[name].flat[first]!s}."
            )

        if found := comparison.miscomputed():
            return _Finding("kernels", describe(*found))
        if found := comparison.misread():
            return _Finding("reading", describe(*found))
        return None


def require_right_reading(source: Source, variants: Sequence[Variant]) -> None:
    """Raises `Misread`, while there is still time to leave those nodes to the framework.

    NumPy is slow, so only the smaller variants are tried now. The check of the kernels sees all.
    """
    referees = [x.referee for x in variants if isinstance(x.referee, GraphReferee)]
    work = {x: sum(node.nominal_size for node in in_order(x.graph.values())) for x in referees}
    # Sizes of 1 are the cheapest, and show the least.
    telling = [x.referee for x in variants if min(x.sizes.values(), default=2) > 1]
    referees.sort(key=lambda x: (x not in telling, work[x]))
    spent = 0
    for referee in (x for x in referees if x.audit and not x.rounds):
        for example in reversed(referee.examples):
            if spent and spent + work[referee] > _MOST_ELEMENTS_AHEAD:
                break
            spent += work[referee]
            if nodes := referee.misread_nodes(example):
                raise Misread.of(source.path, nodes)
