"""What a plugin's operator is written with. Its converter gets this module as `ops`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .nodes import Unsupported, constant
from .symbolic import iota
from .tensors import (
    along,
    apply,
    broadcast,
    cast,
    concat,
    matmul,
    pad,
    reduce,
    reshape,
    take,
    transpose,
)

__all__ = [
    "Unsupported",
    "along",
    "apply",
    "broadcast",
    "cast",
    "concat",
    "constant",
    "iota",
    "matmul",
    "pad",
    "reduce",
    "reshape",
    "take",
    "transpose",
]


def converted(
    converter: Callable[..., Any], operands: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Any, ...]:
    """The results of a plugin's converter."""
    result = converter(sys.modules[__name__], *operands, **named)
    return tuple(result) if isinstance(result, tuple | list) else (result,)
