"""Attention. The standard's definition gives the arithmetic, and ONNX Runtime the masked rows."""

from typing import Any

import ml_dtypes
import numpy as np

from ...graph import hints
from ...graph.nodes import Node, constant
from ...graph.tensors import apply, broadcast, cast, widened
from .table import Body, converts

_AFTER_MASK, _AFTER_SOFTMAX = 2, 3
"""Which scores the fourth output holds."""


@converts("Attention")
def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    *rest: Node | None,
    definition: Body,
    opset: int,
    qk_matmul_output_mode: int = 0,
    **others: Any,
) -> tuple[Any, ...]:
    """A row that is wholly masked gives zeros.

    In the definition only -inf masks. In ONNX Runtime's kernel so does the least finite float,
    which is what exporters write, and what its own masks leave in the scores.
    """
    if rest[2:] and (lengths := rest[2]):
        hints.is_length(lengths, q.shape[-2], k.shape[-2])
    is_added = mask is not None and mask.is_float
    if opset >= 25:  # It has no kernel, and runs the definition.
        inputs = [q, k, v, mask, *rest]
        return _in_float32(definition, inputs) if is_added else tuple(definition(inputs))

    def masked_by(mask: Node | None) -> list[Any]:
        return list(definition([q, k, v, mask, *rest]))

    least = float(ml_dtypes.finfo(q.dtype).min)
    results = strict = unbiased = masked_by(mask)
    if mask is not None and is_added:
        strict = masked_by(apply("where", apply("less_equal", mask, least), -np.inf, mask))
        unbiased = masked_by(broadcast(constant(0, mask.dtype), mask.shape[-2:]))
    if qk_matmul_output_mode == _AFTER_SOFTMAX:
        return tuple(strict)
    if qk_matmul_output_mode == _AFTER_MASK and any(results[3:]):
        results[3] = apply("where", apply("equal", unbiased[3], -np.inf), least, results[3])
    return strict[0], *results[1:]


def _in_float32(definition: Body, inputs: list[Any]) -> tuple[Any, ...]:
    """In float16, a mask of -1e4 would round away the scores of a row that is wholly masked."""
    results = definition([x and widened(x) for x in inputs])
    return tuple(x and cast(x, inputs[0].dtype) for x in results)
