"""A constant mask that is a band around the diagonal, as a formula of its indices.

It then takes no memory, and a rule can see which tiles it hides altogether.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from ..graph.nodes import Node, once_for_each_node
from .elements import Index

_LEAST_SIDE = 32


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


@once_for_each_node
def band_of(x: Node) -> Band | None:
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
