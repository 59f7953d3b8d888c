"""Comparing outputs for extreme inputs, where right programs need not agree on every element."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from metasched import Array

from ..graph import interpreter
from ..graph.nodes import Concat, Conv, Map, Node, Pool, Reduce, Reshape, View
from ..kernels import scalars
from . import intervals
from .intervals import Interval
from .specials import Special

GROSS_ERROR = 0.01
"""Special inputs are for finding gross faults. Ordinary ones find the small."""

Values = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each method gives the name of an output, and which of its elements are wrong."""

    graph: Mapping[str, Node]
    special: Special
    outputs: Values
    """The kernels'."""
    ordinary: Values
    """An example, for the usual size of each output."""
    share: float
    """By which an element may differ."""

    def miscomputed(self) -> tuple[str, Array] | None:
        """Where the graph and the framework agree, and the kernels give something else."""
        for name, ours in self._intervals.items():
            theirs = self._outside(name, self.special.outputs, ours)
            if (wrong := self._outside(name, self.outputs, ours) & ~theirs).any():
                return name, wrong
        return None

    def misread(self) -> tuple[str, Array] | None:
        """Where the framework differs from the graph, in arithmetic that has one meaning."""
        theirs = self.special.outputs
        names = [k for k, ours in self._intervals.items() if self._outside(k, theirs, ours).any()]
        for name, ours in self._evaluated(names, portable=True).items():
            wrong = self._outside(name, theirs, ours) & ~_stands_for_infinity(theirs[name], ours)
            if wrong.any():
                return name, wrong
        return None

    @cached_property
    def _gaps(self) -> Values:
        """Between the kernels and the framework. If there are none, the graph is never run."""
        return {k: self._gap(k, x, self.special.outputs[k]) for k, x in self.outputs.items()}

    @np.errstate(all="ignore")
    def _gap(self, name: str, actual: Array, expected: Array) -> Array:
        if actual.dtype != np.float32 or not actual.ndim:
            return self._apart(name, actual, expected)
        # Nearly all are plainly near, and need not be widened.
        is_near = np.abs(actual - expected) < self.share / 2 * np.abs(expected)
        gaps = ~(is_near | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
        gaps[gaps] = self._apart(name, actual[gaps], expected[gaps])
        return gaps

    @cached_property
    def _intervals(self) -> dict[str, Interval]:
        return self._evaluated([k for k, gap in self._gaps.items() if gap.any()], portable=False)

    def _evaluated(self, names: Sequence[str], *, portable: bool) -> dict[str, Interval]:
        wanted: dict[Node, Array] = {}
        for name in names:  # Two names may stand for one node.
            wanted[self.graph[name]] = self._gaps[name] | wanted.get(self.graph[name], False)
        found = intervals.run(wanted, self.special.inputs, portable=portable)
        return {name: found[self.graph[name]] for name in names}

    def _outside(self, name: str, values: Values, ours: Interval) -> Array:
        apart = self._apart(name, values[name], ours.value, ours.radii)
        return np.asarray(apart & self._gaps[name])

    @np.errstate(all="ignore")
    def _apart(self, name: str, actual: Array, expected: Array, radius: Array | float = 0) -> Array:
        """Element by element, so that a huge one excuses no error in another."""
        if expected.dtype.kind in "iub":
            return np.asarray((actual != expected) & np.isfinite(radius))
        tiny = float(np.finfo(scalars.arithmetic_type(expected.dtype.name)).tiny)
        actual, expected = actual.astype("float64"), expected.astype("float64")
        size = np.abs(expected)
        # No cancellation leaves so little, so these show whether a function is accurate near zero.
        is_minute = (tiny**0.9 < size) & (size < tiny**0.5)
        scale = np.where(is_minute, size, size + _typical(self.ordinary[name]))
        is_near = np.isfinite(expected) & (np.abs(actual - expected) <= radius + self.share * scale)
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.asarray(~(is_near | is_same) & np.isfinite(radius))


def is_disputed(graph: Mapping[str, Node], inputs: Values) -> bool:
    """Whether a NaN or an infinity reaches an operation where right programs may differ on it."""
    disputed: list[np.bool_] = []

    def step(node: Node, operands: Sequence[Array]) -> Array:
        if _may_drop_nan(node):
            disputed.extend(np.isnan(x).any() for x in operands)
        if not _applies_masks(node):
            disputed.extend(np.isinf(x).any() for x in operands)
        return interpreter.evaluate(node, operands)

    interpreter.run(list(graph.values()), inputs, step)
    return any(disputed)


def _may_drop_nan(node: Node) -> bool:
    """Or spread it, as Winograd's convolution does."""
    match node.op:
        case Map("max" | "min") | Reduce("max" | "min") | Pool("max" | "min") | Conv():
            return True
    return node.op == Map("cast") and not node.is_float


def _applies_masks(node: Node) -> bool:
    """What a score of -inf meets on its way through a softmax."""
    match node.op:
        case Map("add" | "sub" | "mul" | "exp" | "where" | "equal" | "isinf") | Reduce("peak"):
            return True
        case Map("cast"):
            return node.is_float
    return isinstance(node.op, View | Reshape | Concat)


def _stands_for_infinity(theirs: Array, ours: Interval) -> Array:
    """ONNX Runtime clips and masks with the largest float."""
    if theirs.dtype.kind in "iub":
        return np.array(False)
    largest = np.sign(ours.value) * ml_dtypes.finfo(theirs.dtype).max
    return np.asarray(np.isinf(ours.value) & (theirs == largest))


def _typical(values: Array) -> float:
    sizes = np.abs(values.flat[:: 1 + values.size // 9973].astype("float64"))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0
