"""The products that are timed beside cuBLAS and cuDNN: each in TE, and in PyTorch.

All take float16, sum in float32 and give float16.
"""

import math
from dataclasses import dataclass

from tvm import te

_BERT_LAYERS = [(1024, 1024), (3072, 1024), (4096, 1024), (1024, 4096)]


def _wide(value):
    return value.astype("float32")


@dataclass(frozen=True)
class Dense:
    m: int
    n: int
    k: int
    has_bias: bool = False
    has_gelu: bool = False

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + "+bias" * self.has_bias + "+gelu" * self.has_gelu

    def tensors(self) -> list[te.Tensor]:
        x = te.placeholder((self.m, self.k), "float16", "x")
        w = te.placeholder((self.k, self.n), "float16", "w")
        bias, r = te.placeholder((self.n,), "float16", "bias"), te.reduce_axis((0, self.k), "k")
        sums = te.compute((self.m, self.n), lambda i, j: te.sum(_wide(x[i, r]) * _wide(w[r, j]), r))

        def finished(i, j):
            y = sums[i, j] + _wide(bias[j]) if self.has_bias else sums[i, j]
            return (0.5 * y * (1 + te.erf(y * math.sqrt(0.5))) if self.has_gelu else y).astype(
                x.dtype
            )

        return [x, w, *[bias] * self.has_bias, te.compute(sums.shape, finished, "y")]

    def exact(self, torch, x, w, *bias):
        y = x.double() @ w.double() + sum(bias)
        return torch.nn.functional.gelu(y) if self.has_gelu else y

    def peers(self, torch, x, w, *bias) -> list:
        """With each layout of the weights. cuBLASLt's own GELU is the cheaper one, with tanh."""

        def product(w):
            if self.has_gelu:
                return lambda: torch._addmm_activation(*bias, x, w, use_gelu=True)
            return lambda: torch.addmm(*bias, x, w) if bias else torch.mm(x, w)

        return [product(w), product(w.T.contiguous().T)]


@dataclass(frozen=True)
class Convolution:
    """3x3 and padded, with channels last."""

    batch: int
    side: int
    channels: int

    def __str__(self) -> str:
        return f"conv {self.batch}x{self.side}x{self.side}x{self.channels}"

    def tensors(self) -> list[te.Tensor]:
        side, channels = self.side, self.channels
        x = te.placeholder((self.batch, side, side, channels), "float16", "x")
        w = te.placeholder((3, 3, channels, channels), "float16", "w")

        def padding(n, i, j, c):
            is_inside = te.all(i >= 1, i <= side, j >= 1, j <= side)
            return te.if_then_else(is_inside, x[n, i - 1, j - 1, c], te.const(0, x.dtype))

        padded = te.compute((self.batch, side + 2, side + 2, channels), padding, "padded")
        r, s, c = taps = [te.reduce_axis((0, size)) for size in (3, 3, channels)]
        sums = te.compute(
            x.shape,
            lambda n, i, j, o: te.sum(
                _wide(padded[n, i + r, j + s, c]) * _wide(w[r, s, c, o]), taps
            ),
        )
        return [x, w, te.compute(x.shape, lambda n, i, j, o: sums[n, i, j, o].astype(x.dtype), "y")]

    def exact(self, torch, x, w):
        return self.peers(torch, x.double(), w.double())[0]().permute(0, 2, 3, 1)

    def peers(self, torch, x, w) -> list:
        x, w = x.permute(0, 3, 1, 2), w.permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2)
        return [lambda: torch.nn.functional.conv2d(x, w, padding=1)]


Product = Dense | Convolution

BERT = [Dense(m, n, k, True, n == 4096) for m in (128, 1024, 4096) for n, k in _BERT_LAYERS]
"""BERT-large's dense layers. The widest has the GELU."""
TABLE = [Dense(4096, 4096, 4096), *BERT, Dense(16, 4096, 4096), Convolution(32, 28, 128)]
TUNED = [TABLE[0], BERT[3], BERT[6], BERT[7], BERT[9], *TABLE[-2:]]
"""There is no time to tune them all."""
