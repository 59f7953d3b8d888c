"""What rounding alone does to a model's outputs, measured by running its graph with NumPy.

Neither the framework's outputs nor the kernels' enter into it, so a fault in the importer or in a
kernel cannot raise its own allowance.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from metasched import Array

from ..graph import interpreter
from ..graph.nodes import Node, in_order
from ..kernels import scalars
from . import liberties
from .agreement import relative_error

MOST_ERROR = 0.05
"""However ill-conditioned a model is. More would excuse real faults."""
_MARGIN = 4
"""The allowance, as a multiple of what rounding did in a perturbed run."""
_RUNS = 3
_LONG_SUM = 4096
_DRIFT = 1 / 32
"""In epsilons for each term: what a framework usually loses by adding terms one after another."""


class Rounding:
    """What rounding can do to some outputs, for one example. Each run is made when it is needed."""

    def __init__(
        self, graph: Mapping[str, Node], inputs: Mapping[str, Array], tolerance: float
    ) -> None:
        self._graph, self._inputs, self._tolerance = graph, inputs, tolerance
        self._drift = max(map(_drift, in_order(graph.values())))
        self._runs: dict[tuple[int, bool], dict[str, float]] = {}
        self.precise = dict(zip(graph, _precise(list(graph.values()), inputs), strict=True))

    def exceeded(self, name: str, value: Array, *, drifts: bool) -> float | None:
        """The allowance, if `value` is further than that from the precise result."""
        error, allowed = distance(value, self.precise[name]), floor(value, self._tolerance)
        most = MOST_ERROR + _MARGIN * self._drift * drifts
        for seed in range(_RUNS):
            if error > allowed:
                moved = self._moved(seed, drifts and self._drift > 0)[name]
                allowed = max(allowed, min(_MARGIN * moved, most))
        return allowed if error > allowed else None

    def explains_framework(self, name: str, value: Array) -> bool:
        """For a single operator, whose framework may be accurate only in absolute terms."""
        graph, precise = [self._graph[name]], self.precise[name]
        runs = (
            _perturbed(graph, self._inputs, seed, drifts=True, is_coarse=True)[0]
            for seed in range(_RUNS)
        )
        error = distance(value, precise)
        return error <= floor(value, self._tolerance) or any(
            error <= _MARGIN * distance(moved, precise) for moved in runs
        )

    def _moved(self, seed: int, drifts: bool) -> Mapping[str, float]:
        if (seed, drifts) not in self._runs:
            values = _perturbed(list(self._graph.values()), self._inputs, seed, drifts=drifts)
            pairs = zip(self._graph, values, strict=True)
            self._runs[seed, drifts] = {k: distance(x, self.precise[k]) for k, x in pairs}
        return self._runs[seed, drifts]


def distance(actual: Array, expected: Array) -> float:
    """For integers, such as each pixel's class, it is the share of them that differ."""
    if expected.dtype.kind in "iub" and actual.shape == expected.shape:
        return np.count_nonzero(actual != expected) / max(1, expected.size)
    return relative_error(actual, expected)


def floor(value: Array, tolerance: float) -> float:
    """The distance that needs no explaining."""
    return 0 if value.dtype.kind in "iub" else tolerance


def _precise(outputs: Sequence[Node], inputs: Mapping[str, Array]) -> list[Array]:
    """With every sum in float64. Other steps round as the model says, which it may rely on."""

    def step(node: Node, operands: Sequence[Array]) -> Array:
        if node.is_float and liberties.is_sum(node):
            return liberties.in_float64(node, operands).astype(node.dtype)
        return interpreter.evaluate(node, operands)

    with np.errstate(all="ignore"):
        return interpreter.run(outputs, inputs, step)


def _perturbed(
    outputs: Sequence[Node],
    inputs: Mapping[str, Array],
    seed: int,
    *,
    drifts: bool,
    is_coarse: bool = False,
) -> list[Array]:
    """As some other right program might compute them. With `drifts`, its long sums are naive."""
    rng = np.random.default_rng(seed)

    def step(node: Node, operands: Sequence[Array]) -> Array:
        value = interpreter.evaluate(node, operands)
        error = liberties.deviation(node, operands, value)
        if error is None:
            return value
        wide = value.astype("float64")
        if drifts and (share := _drift(node)):
            error = error + share * np.abs(wide)
        if is_coarse:
            error = error + liberties.coarseness(node)
        signs = rng.integers(2, size=value.shape, dtype="int8") * 2 - 1
        return np.where(np.isfinite(error), wide + signs * error, wide).astype(node.dtype)

    with np.errstate(all="ignore"):
        return interpreter.run(outputs, inputs, step)


def _drift(node: Node) -> float:
    """The share of a long sum that is lost when all its terms round the same way."""
    if not (node.is_float and liberties.is_sum(node) and liberties.terms(node) > _LONG_SUM):
        return 0
    return _DRIFT * liberties.terms(node) * liberties.epsilon(scalars.arithmetic_type(node.dtype))
