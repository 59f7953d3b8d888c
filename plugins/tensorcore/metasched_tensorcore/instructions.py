"""The matrix instructions, as rows of data."""

import re

from metasched.rules import Contraction, GpuTarget

from .intrinsics import Instruction
from .lanes import Lanes
from .mma import Mma
from .wgmma import Wgmma
from .wmma import Wmma

VOLTA_ON, AMPERE_ON, HOPPER = range(70, 1000), range(80, 1000), range(90, 91)
_WARP, _WARPGROUP = Lanes(warps=1), Lanes(warps=4)

_HALVES = [(dtype, dtype) for dtype in ("float16", "bfloat16")]
_BYTES = [(dtype, dtype) for dtype in ("int8", "uint8")]
_ANY_BYTES = [*_BYTES, ("uint8", "int8"), ("int8", "uint8")]
_WIDTHS = (16, 32, 64, 128, 192, 256)

INSTRUCTIONS: tuple[Instruction, ...] = (
    *(Wgmma(x, "float32", (64, n, 16), _WARPGROUP, HOPPER) for x in _HALVES for n in _WIDTHS),
    *(Wgmma(x, "int32", (64, n, 32), _WARPGROUP, HOPPER) for x in _ANY_BYTES for n in _WIDTHS),
    *(Mma(x, "float32", (16, 16, 16), _WARP, AMPERE_ON) for x in _HALVES),
    *(Mma(x, "int32", (16, 16, 32), _WARP, AMPERE_ON) for x in _ANY_BYTES),
    *(Wmma(x, "float32", (16, 16, 16), _WARP, VOLTA_ON) for x in _HALVES),
    *(Wmma(x, "int32", (16, 16, 16), _WARP, VOLTA_ON) for x in _BYTES),
)
"""The fastest family first."""


def families(product: Contraction, target: GpuTarget) -> dict[str, list[Instruction]]:
    """The rows for these types. For WMMA, a uint8 operand beside an int8 one becomes int8."""
    types = product.left.dtype, product.right.dtype
    found: dict[str, list[Instruction]] = {}
    for row in INSTRUCTIONS:
        is_signed = row.is_opaque and set(types) == {"uint8", "int8"}
        takes = row.operands == (("int8", "int8") if is_signed else types)
        is_there = capability(target) in row.capabilities and types[0] in target.matrix_types
        if takes and is_there and row.total == product.info.write.dtype:
            found.setdefault(row.family, []).append(row)
    return found


def capability(target: GpuTarget) -> int:
    """90 for sm_90, and 0 for a GPU that does not run PTX."""
    match = re.match(r"sm_(\d+)", target.arch)
    return int(match[1]) if match else 0
