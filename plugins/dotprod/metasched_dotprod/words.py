"""Numbers side by side in a 32-bit word, the first in the lowest bits, as they lie in memory."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from .instructions import WORD_BITS, Instruction

WORD = f"uint{WORD_BITS}"


def packed(numbers: Sequence[Any]) -> Any:
    bits = WORD_BITS // len(numbers)
    parts = [same_bits(number, f"uint{bits}").astype(WORD) for number in numbers]
    shifted = (part << tirx.const(bits * n, WORD) for n, part in enumerate(parts))
    return functools.reduce(operator.or_, shifted)


def unpacked(word: Any, dtype: str, width: int) -> list[Any]:
    """`word` may be a vector of words."""
    bits = WORD_BITS // width
    shifts = [tirx.const(bits * n, WORD).astype(word.ty) for n in range(width)]
    parts = [(word >> shift).astype(_shaped(f"uint{bits}", word)) for shift in shifts]
    return [same_bits(part, dtype) for part in parts]


def dot(row: Instruction, left: Sequence[Any], right_word: Any) -> Any:
    """What the instruction adds to its total, in ordinary arithmetic."""
    total = _shaped(row.total, right_word)
    pairs = zip(left, unpacked(right_word, row.right, row.width), strict=True)
    return functools.reduce(operator.add, (a.astype(total) * b.astype(total) for a, b in pairs))


def same_bits(value: Any, dtype: str) -> Any:
    """By a cast where that does it: TVM cannot reinterpret what simplifies to an integer zero."""
    is_integer = "int" in dtype and "int" in str(value.ty)
    shaped = _shaped(dtype, value)
    return value.astype(shaped) if is_integer else tirx.reinterpret(shaped, value)


def _shaped(dtype: str, model: Any) -> str:
    lanes = model.ty.dtype.lanes
    return f"{dtype}x{lanes}" if lanes > 1 else dtype
