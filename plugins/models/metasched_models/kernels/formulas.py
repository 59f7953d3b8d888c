"""Constants that a kernel computes from their indices, and does not load.

They take no memory. Of a mask, a rule can then see which tiles it hides altogether.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from ..graph.nodes import Conv, Map, MatMul, Node, Scan, Scatter, Take, once_for_each_node
from ..passes import quantised
from .elements import Index
from .fusion import Fusion

_LEAST_SIDE = 32
_ARITHMETIC = tuple(map(Map, ("add", "sub", "mul", "div", "mod", "remainder")))


@dataclass(frozen=True)
class Band:
    """`inside` where the column less the row is from `low` to `high`, and else `outside`."""

    low: int | None
    high: int | None
    inside: Any
    outside: Any

    def at(self, index: Index, dtype: str) -> Any:
        gap = index[-1] - index[-2]
        tests = [gap >= self.low] if self.low is not None else []
        test = tirx.all(*tests, *([gap <= self.high] if self.high is not None else []))
        if dtype == "bool":
            return test if self.inside else tirx.Not(test)
        return tirx.Select(test, tirx.const(self.inside, dtype), tirx.const(self.outside, dtype))


@dataclass(frozen=True)
class Ramp:
    """A vector of the multiples of `step`."""

    step: int

    def at(self, index: Index, dtype: str) -> Any:
        return index[0].astype(dtype) * tirx.const(self.step, dtype)


@dataclass(frozen=True)
class Uniform:
    value: Any

    def at(self, index: Index, dtype: str) -> Any:
        return literal(self.value, dtype)


Formula = Band | Ramp | Uniform


def formulas_in(kernel: Fusion) -> dict[Node, Formula]:
    members = set(kernel.members)
    # As literals, these would make each layer a task of its own, and TVM would fold the zeros.
    parameters = {*quantised.parameters(members), *_zeros_in_arithmetic(members)}
    found: dict[Node, Formula] = {}
    for member in kernel.members:
        for position, x in enumerate(member.inputs):
            if x.value is None or x in parameters:
                continue
            is_first = isinstance(member.op, Scatter | Scan) and not any(x.value.strides)
            if x.size == 1 or (is_first and (x.value.flat[0] or position < _states(member))):
                found[x] = Uniform(x.value.flat[0].item())
            elif isinstance(member.op, Take) and position == 0 and (ramp := _ramp_of(x)):
                found[x] = ramp
            elif isinstance(member.op, Map) and kernel.parts and (band := _band_of(x)):
                found[x] = band
    return found


def literal(value: float, dtype: str) -> Any:
    kind = np.dtype(dtype).kind
    return tirx.const(
        bool(value) if kind == "b" else int(value) if kind in "iu" else float(value), dtype
    )


def _states(x: Node) -> int:
    return len(x.op.body.following) if isinstance(x.op, Scan) else 1


def _zeros_in_arithmetic(members: set[Node]) -> set[Node]:
    users = (x for x in members if x.op in _ARITHMETIC or isinstance(x.op, MatMul | Conv | Scan))
    scalar = (x for user in users for x in user.inputs if x.size == 1)
    return {x for x in scalar if x.value is not None and not x.value.any()}


@once_for_each_node
def _ramp_of(x: Node) -> Ramp | None:
    if x.value is None or x.rank != 1 or x.dtype not in ("int32", "int64"):
        return None
    step = int(x.value[1])
    return Ramp(step) if np.array_equal(x.value, step * np.arange(len(x.value))) else None


@once_for_each_node
def _band_of(x: Node) -> Band | None:
    if x.value is None or x.rank < 2 or x.dtype not in ("bool", "float32"):
        return None
    rows, columns = x.value.shape[-2:]
    if min(rows, columns) < _LEAST_SIDE or x.size != rows * columns:
        return None
    mask = x.value.reshape(rows, columns)
    bits = mask.view(f"u{mask.itemsize}")
    diagonals = np.concatenate([bits[:0:-1, 0], bits[0]])
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1])
    is_band = len(changes) == 1 or (len(changes) == 2 and diagonals[0] == diagonals[-1])
    if not is_band or not np.array_equal(bits[1:, 1:], bits[:-1, :-1]):
        return None
    outside, inside = diagonals.view(mask.dtype)[[0, changes[0] + 1]].tolist()
    low, *high = (changes - (rows - 1)).tolist()
    return Band(low + 1, high[0] if high else None, inside, outside)
