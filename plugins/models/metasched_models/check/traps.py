"""Inputs that a framework must never be given: its integer division would end our process."""

from collections.abc import Iterable, Mapping

import numpy as np

from metasched import Array

from ..graph import interpreter
from ..graph.nodes import Map, Node, in_order

_DIVISIONS = (Map("div"), Map("mod"), Map("remainder"))


def risky_divisions(outputs: Iterable[Node]) -> list[Node]:
    """Those of integers, unless by a constant that is safe for any dividend."""
    divisions = (x for x in in_order(outputs) if x.op in _DIVISIONS and not x.is_float)
    return [x for x in divisions if (by := x.inputs[1].value) is None or np.isin(by, (0, -1)).any()]


def would_trap(outputs: Iterable[Node], inputs: Mapping[str, Array]) -> bool:
    """Whether an integer is divided by zero, or the least of its type by -1."""
    values = interpreter.run([x for each in risky_divisions(outputs) for x in each.inputs], inputs)
    return any(
        ((divisor == 0) | ((divisor == -1) & (dividend == np.iinfo(dividend.dtype).min))).any()
        for dividend, divisor in zip(values[::2], values[1::2], strict=True)
    )
