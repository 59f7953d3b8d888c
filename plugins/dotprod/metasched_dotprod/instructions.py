"""The instructions, as rows of data, and which of them can compute a product."""

import math
from dataclasses import dataclass, replace

import numpy as np

from metasched.rules import Contraction, CpuTarget

WORD_BITS = 32
SIDE = 16
"""The rows of a tile register, and the words in each."""


@dataclass(frozen=True)
class Instruction:
    """In each lane, adds the dot product of two 32-bit words, each `width` numbers, to a total."""

    mnemonic: str
    feature: str
    """By LLVM's name."""
    left: str
    right: str
    total: str
    lanes: int
    width: int
    function: str
    """LLVM's intrinsic, less the machine's prefix."""
    accumulates: bool = True
    """If not, an addition follows it."""
    is_swapped: bool = False
    """Whether it takes the right operand first."""
    saturates: bool = False
    """It adds pairs of products in 16 bits, and its `widening` adds those pairs in 32."""

    def __post_init__(self) -> None:
        assert all(_bits(dtype) * self.width == WORD_BITS for dtype in (self.left, self.right))

    @property
    def name(self) -> str:
        return f"dotprod.{self.mnemonic}_{self.left}_{self.right}_x{self.lanes}"

    @property
    def machine(self) -> str:
        return "x86_64" if self.function.startswith("avx") else "aarch64"

    @property
    def llvm_name(self) -> str:
        return f"llvm.{'x86' if self.machine == 'x86_64' else 'aarch64.neon'}.{self.function}"

    @property
    def widening(self) -> "Instruction":
        return next(row for row in _ROWS if (row.left, row.lanes) == (_S16, self.lanes))

    def is_exact_up_to(self, magnitude: float) -> bool:
        """For any left operand, and a right one that is no larger."""
        if not self.saturates:
            return True
        left = np.iinfo(self.left)
        return 2 * max(-left.min, left.max) * magnitude <= np.iinfo(_S16).max

    def swapped(self) -> "Instruction":
        return replace(self, left=self.right, right=self.left, is_swapped=True)


@dataclass(frozen=True)
class TileInstruction:
    """Does the work of `SIDE * SIDE` vector instructions of the same types, on tile registers."""

    mnemonic: str
    feature: str
    left: str
    right: str


def _bits(dtype: str) -> int:
    return 8 * np.dtype(dtype).itemsize


_U8, _S8, _S16, _S32, _BF16, _F32 = "uint8", "int8", "int16", "int32", "bfloat16", "float32"
_ROWS = (
    Instruction("vdpbf16ps", "avx512bf16", _BF16, _BF16, _F32, 16, 2, "avx512bf16.dpbf16ps.512"),
    Instruction("vpdpbusd", "avx512vnni", _U8, _S8, _S32, 16, 4, "avx512.vpdpbusd.512"),
    Instruction("vpdpbusd", "avxvnni", _U8, _S8, _S32, 8, 4, "avx512.vpdpbusd.256"),
    Instruction("sdot", "dotprod", _S8, _S8, _S32, 4, 4, "sdot.v4i32.v16i8"),
    Instruction("udot", "dotprod", _U8, _U8, _S32, 4, 4, "udot.v4i32.v16i8"),
    Instruction("usdot", "i8mm", _U8, _S8, _S32, 4, 4, "usdot.v4i32.v16i8"),
    Instruction("bfdot", "bf16", _BF16, _BF16, _F32, 4, 2, "bfdot.v4f32.v8bf16"),
    Instruction("vpmaddwd", "avx2", _S16, _S16, _S32, 8, 2, "avx2.pmadd.wd", False),
    Instruction("vpmaddwd", "avx512bw", _S16, _S16, _S32, 16, 2, "avx512.pmaddw.d.512", False),
    *(
        Instruction("vpmaddubsw", feature, _U8, _S8, _S32, lanes, 4, name, False, saturates=True)
        for feature, lanes, name in (
            ("avx2", 8, "avx2.pmadd.ub.sw"),
            ("avx512bw", 16, "avx512.pmaddubs.w.512"),
        )
    ),
)
INSTRUCTIONS = (*_ROWS, *(row.swapped() for row in _ROWS if row.left != row.right))
TILE_INSTRUCTIONS = (
    TileInstruction("tdpbf16ps", "amx-bf16", _BF16, _BF16),
    TileInstruction("tdpbusd", "amx-int8", _U8, _S8),
    TileInstruction("tdpbsud", "amx-int8", _S8, _U8),
)


def candidates(
    product: Contraction, target: CpuTarget, *, widen: bool, magnitude: float = math.inf
) -> list[Instruction]:
    """The rows for this product and this kind of machine, whatever its features, best first.

    A row serves with the product's own types, or with an 8-bit left operand of the other
    signedness. With `widen`, 16-bit rows serve for 8-bit operands too. The right operand is known
    not to exceed `magnitude`.
    """
    left, right, bytes_ = product.left.dtype, product.right.dtype, {_U8, _S8}
    rows = [
        row
        for row in INSTRUCTIONS
        if (row.machine, row.total) == (target.machine, product.info.write.dtype)
        and row.is_exact_up_to(magnitude)
    ]
    exact = [row for row in rows if (row.left, row.right) == (left, right)]
    flipped = [row for row in rows if row.right == right and {row.left, left} == bytes_]
    wider = [row for row in rows if row.left == _S16 and {left, right} <= bytes_ | {_S16}]
    return list(dict.fromkeys(exact + flipped + wider * widen))


def runs_on(row: Instruction, target: CpuTarget) -> bool:
    return row.feature in target.features and row.lanes == target.lanes(row.total)


def has_tiles(target: CpuTarget) -> bool:
    return any(row.feature in target.granted_features for row in TILE_INSTRUCTIONS)


def on_tiles(row: Instruction, target: CpuTarget) -> TileInstruction | None:
    """What can stand in for many of `row` there."""
    alike = (
        x for x in TILE_INSTRUCTIONS if (x.left, x.right, SIDE) == (row.left, row.right, row.lanes)
    )
    return next((x for x in alike if x.feature in target.granted_features), None)
