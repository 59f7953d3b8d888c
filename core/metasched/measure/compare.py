"""Deciding whether an output is the expected one."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from tvm import ir, s_tir, tirx

from metasched.errors import WrongResult
from metasched.ir.exprs import constant, find
from metasched.ir.open_sizes import specialised
from metasched.ir.recurrence import steps_in
from metasched.ir.workload import Workload
from metasched.measure.fence import is_as, snapshot
from metasched_runtime.signature import Array

_PIECE = 1 << 14
_MOST_ERROR = 0.05
"""Of rounding, and again of what a trace declares. More would excuse real faults."""


@dataclass(frozen=True)
class Tolerance:
    """How far a kernel's outputs may differ from those of the unscheduled program."""

    relative: float
    """The share of an element's size, plus that of its tensor's typical size, that may differ."""
    exact_below: float
    """Integers under this are exact in every type that the program computes in."""

    @classmethod
    def of(cls, workload: Workload) -> "Tolerance":
        """Allow each stage its own rounding, and a reduction that of being summed in any order."""
        func = specialised(workload.func, workload.typical)
        lengths = {
            store: _reduction_length(block)
            for block in reversed(find(func.body, s_tir.SBlock))
            for store in find(block.body, tirx.BufferStore)
        }
        for step in steps_in(func.body):  # A state gathers the errors of all rounds.
            for store in find(step.body, tirx.BufferStore):
                lengths[store] += constant(step.iter_vars[0].dom.extent) or 0
        inputs = set(func.params).difference(store.buffer for store in lengths)
        roundings = [(_epsilon(store.buffer.dtype), n) for store, n in lengths.items()]
        for store in lengths:  # A stage may round to a narrower type than it stores.
            if (narrowest := _narrowest(store.value, inputs)) > _epsilon(store.buffer.dtype):
                roundings.append((narrowest, 1))
        # Rounding errors add like a random walk, until a long sum starts to drop terms.
        relative = sum(epsilon * (4 * math.sqrt(n) + n / 64) for epsilon, n in roundings)
        coarsest = max([2.0**-52, *(epsilon for epsilon, _ in roundings)])
        return cls(min(relative, _MOST_ERROR), exact_below=0.5 / coarsest)


class Expectation:
    """One output of one case."""

    def __init__(
        self, name: str, expected: Array, tolerance: Tolerance, slack: Array | None = None
    ) -> None:
        self._slack = None if slack is None else slack.reshape(-1)
        self._accepted = snapshot(expected)
        """The last output that passed. Candidates that sum in the same order give the same bits."""
        self._name = name
        self._tolerance = tolerance
        self._is_float = expected.dtype.kind not in "iub"
        self._expected = (_widened(expected) if self._is_float else expected).reshape(-1)
        if self._is_float:
            size = np.nan_to_num(np.abs(self._expected), nan=0, posinf=0)
            nonzero = size[size > 0]
            # The median, since a few huge elements must not excuse errors in all the others.
            typical = 1.5 * np.median(nonzero[:: 1 + nonzero.size // 9973]) if nonzero.size else 0
            self._scale = size + size.dtype.type(typical)
            is_small = size.max(initial=0) < tolerance.exact_below
            self._is_whole = is_small and np.array_equal(size, np.floor(size))

    def check(self, actual: Array, declared_error: float = 0.0) -> None:
        """Raise `WrongResult` unless `actual` is close enough."""
        if not is_as(self._accepted, actual):
            self._compare(actual, declared_error)
            if not declared_error:
                self._accepted = snapshot(actual)

    def _compare(self, actual: Array, declared_error: float) -> None:
        actual = _widened(actual) if self._is_float else actual
        flat = actual.reshape(-1)
        # Piece by piece, so that the temporaries stay in cache.
        parts = [slice(start, start + _PIECE) for start in range(0, flat.size, _PIECE)]
        faults = [self._faults(flat[part], part, declared_error) for part in parts]
        if any(fault.any() for fault in faults):
            wrong = np.concatenate(faults)
            first = int(np.argmax(wrong))
            index = [int(i) for i in np.unravel_index(first, actual.shape)]
            raise WrongResult(
                f"{np.count_nonzero(wrong)} of {wrong.size} elements of '{self._name}' differ from "
                f"the unscheduled program's. At {index}: {flat[first]}, "
                f"where {self._expected[first]} is expected."
            )

    def limits(self, declared_error: float = 0.0) -> tuple[Array, Array]:
        """The least and the greatest value that each element may have. For a NaN, both are NaN."""
        expected, allowed = self._expected, self._allowed(slice(None), declared_error)
        if not self._is_float and self._slack is None:
            return expected, expected
        dtype = expected.dtype if self._is_float else np.float64
        with np.errstate(over="ignore"):
            return (expected - allowed).astype(dtype), (expected + allowed).astype(dtype)

    def _faults(self, actual: Array, part: slice, declared_error: float) -> Array:
        expected, allowed = self._expected[part], self._allowed(part, declared_error)
        if not self._is_float:
            wrong: Array = actual != expected
            if wrong.any():
                wrong &= (allowed == 0) | (np.abs(actual.astype("f8") - expected) > allowed)
            return wrong
        with np.errstate(invalid="ignore", over="ignore"):
            wrong = ~(np.abs(actual - expected) <= allowed)
        if wrong.any():
            wrong &= (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        return wrong

    def _allowed(self, part: slice, declared_error: float) -> Array | float:
        slack = 0.0 if self._slack is None else self._slack[part]
        if not self._is_float:  # They have slack where floats were rounded to give them.
            return slack
        allowed = self._scale[part] * self._tolerance.relative
        if self._is_whole:
            allowed = np.minimum(allowed, 0.5)
        if declared_error:
            allowed = allowed + self._scale[part] * min(declared_error, _MOST_ERROR)
        return allowed + slack


def _epsilon(dtype: object) -> float:
    """0 for a type that is exact."""
    return float(ml_dtypes.finfo(str(dtype)).eps) if "float" in str(dtype) else 0.0


def _narrowest(value: ir.Expr, inputs: set[ir.Var]) -> float:
    """The epsilon of its coarsest rounding. An input itself is rounded alike by every kernel."""

    def is_input(node: ir.Expr) -> bool:
        return isinstance(node, ir.TensorLoad) and node.source in inputs

    casts = (x for x in find(value, tirx.Cast) if not is_input(x.value))
    nodes = (*casts, *find(value, (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)))
    return max((_epsilon(node.ty) for node in nodes), default=0.0)


def _widened(array: Array) -> Array:
    return np.atleast_1d(array if array.itemsize >= 4 else array.astype(np.float32))


def _reduction_length(block: s_tir.SBlock) -> int:
    reducing = (axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce)
    return math.prod(constant(axis.dom.extent) or 1 for axis in reducing)
