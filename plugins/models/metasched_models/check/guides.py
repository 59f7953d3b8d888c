"""For a model that rounds: what each rounding may give, once those before it are as they should be.

A rounding may give what it would for any operand within the tolerance. So two right programs differ
only where an operand is next to a tie.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from metasched import Array, MetaschedError, WrongResult

from ..graph import interpreter
from ..graph.dimensions import inverse
from ..graph.nodes import Map, Node, Reshape, Transpose
from ..passes.rounding import is_relabelling, is_rounding
from ..source import Source
from ..variants import Guide, Rounded
from .agreement import relative_error
from .referee import GraphReferee
from .verdicts import Audit, Misread


@dataclass(frozen=True)
class Guidance:
    """Makes the guides for one shape of a model."""

    source: Source
    tolerance: float
    written: Mapping[str, Node]
    """The outputs, as the framework computes them."""
    theirs: Mapping[str, Node]
    """Values behind those that the framework rounds, by its names for them."""
    built: Mapping[str, Node]
    """The outputs, as the kernels compute them."""
    stored: Mapping[str, tuple[Node, str]]
    """The rounded results of kernels, by their names in the calls, and what makes each."""
    audit: Callable[[Mapping[str, Array]], Audit | None] | None = None

    def guide(self, example: Mapping[str, Array]) -> Guide:
        """Raises `Misread` if it can tell which nodes differ from the framework's."""
        try:
            return self._guide(example)
        except MetaschedError:
            if self.audit and (found := self.audit(example)) and found.misread:
                raise Misread.of(self.source.path, found.misread) from None
            raise

    def _guide(self, example: Mapping[str, Array]) -> Guide:
        outputs, roundings = self._run(self.written, example, self._given(example))
        error, name = max((relative_error(x, example[k]), k) for k, x in outputs.items())
        if error > self.tolerance:
            if roundings:
                raise self._misread(f"the output '{name}' differs by {error:.2g} of its range")
            judged = self.source.framework, self.tolerance, self.written, [example]
            GraphReferee(*judged, audit=self.audit).review(0, outputs)
        if self.built == self.written:
            outputs = {name: example[name] for name in outputs}
        else:
            outputs, roundings = self._run(self.built, example, {})
        rounded = {name: Rounded(by, *roundings[x]) for name, (x, by) in self.stored.items()}
        return Guide(rounded, outputs)

    def _given(self, example: Mapping[str, Array]) -> dict[Node, tuple[str, Array]]:
        """What the framework makes of each rounding."""
        inputs = {declared.name: example[declared.name] for declared in self.source.inputs}
        given = {}
        for name, value in self.source.inspect(inputs, list(self.theirs)).items():
            node = self.theirs[name]
            while is_relabelling(node) or isinstance(node.op, Reshape):
                value, node = _undone(node, value), node.inputs[0]
            if is_rounding(node):
                given[node] = name, value
        return given

    def _run(
        self,
        outputs: Mapping[str, Node],
        example: Mapping[str, Array],
        given: Mapping[Node, tuple[str, Array]],
    ) -> tuple[dict[str, Array], dict[Node, list[Array]]]:
        """The outputs, and each rounding's value, least and greatest."""
        roundings: dict[Node, list[Array]] = {}

        def step(node: Node, operands: Sequence[Array]) -> Array:
            value = interpreter.evaluate(node, operands)
            if is_rounding(node):
                low, high = self._limits(node, *operands)
                name, value = given.get(node, ("", value))
                if node in given and not ((low <= value) & (value <= high)).all():
                    raise self._misread(f"'{name}' is rounded in another way")
                roundings[node] = [value, low, high]
            elif is_relabelling(node) and node.inputs[0] in roundings:
                before = roundings[node.inputs[0]]
                roundings[node] = [interpreter.evaluate(node, [each]) for each in before]
            return value

        # An empty output needs nothing, though its kernels' scales are still computed.
        stored = [x for x, _ in self.stored.values() if outputs == self.built]
        results = interpreter.run([*outputs.values(), *stored], example, step)
        return dict(zip(outputs, results, strict=False)), roundings

    @np.errstate(all="ignore")
    def _limits(self, node: Node, x: Array, *parameters: Array) -> tuple[Array, Array]:
        finite = x[np.isfinite(x)].astype("float32")
        spread = finite.max(initial=0) - finite.min(initial=0)
        if node.op == Map("quantise"):  # Its own range counts, whatever it clips or leaves unused.
            limits = np.iinfo(node.dtype)
            spread = parameters[0].astype("float32") * (limits.max - limits.min)
        margins = (sign * self.tolerance * spread for sign in (-1, 1))
        low, high = (interpreter.evaluate(node, [x + margin, *parameters]) for margin in margins)
        return low, high

    def _misread(self, how: str) -> WrongResult:
        return WrongResult(
            f"metasched and {self.source.framework} disagree on what {self.source.path} computes, "
            f"before any kernel is built: {how}."
        )


def _undone(node: Node, value: Array) -> Array:
    (before,) = node.inputs
    if isinstance(node.op, Transpose):
        return value.transpose(inverse(node.op.order))
    if isinstance(node.op, Reshape):
        return value.reshape(before.shape)
    return (value.view("uint8") ^ np.uint8(128)).view(before.dtype)
