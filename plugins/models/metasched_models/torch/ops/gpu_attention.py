"""The operators that PyTorch's attention becomes on a GPU, as those that it becomes on a processor.

Each also gives the logarithms of its rows' totals, in a shape of its own, and the state of its
random numbers, which nothing reads where there is no dropout.
"""

from typing import Any

import torch
from torch.nn import functional

from .table import defines

aten = torch.ops.aten

_PADDED_ROWS = 32


@defines("_scaled_dot_product_flash_attention")
def flash(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if dropout_p or return_debug_mask or _is_other_triangle(q, k, is_causal):
        return NotImplemented
    result, totals = _attended(q, k, v, None, is_causal, scale)
    state = (q.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return result, totals, None, None, q.shape[2], k.shape[2], *state, q.new_zeros(0)


@defines("_scaled_dot_product_cudnn_attention")
def cudnn(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    gives_totals: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if dropout_p or return_debug_mask or q.shape[-1] != v.shape[-1]:
        return NotImplemented
    result, totals = _attended(q, k, v, bias, is_causal, scale)
    return result, totals[..., None], None, None, q.shape[2], k.shape[2], *_no_state(q), None


@defines("_scaled_dot_product_efficient_attention")
def efficient(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    gives_totals: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if dropout_p or q.shape[-1] != v.shape[-1]:
        return NotImplemented
    result, totals = _attended(q, k, v, bias, is_causal, scale)
    if not gives_totals:
        return result, totals.new_zeros(*totals.shape[:2], 0), *_no_state(q)
    rows = (q.shape[2] + _PADDED_ROWS - 1) // _PADDED_ROWS * _PADDED_ROWS
    return result, functional.pad(totals, (0, rows - q.shape[2]), value=torch.inf), *_no_state(q)


@defines("_scaled_dot_product_flash_attention_backward")
def flash_gradients(*args: Any, scale: float | None = None) -> Any:
    gradient, q, k, v, result, totals, _, _, _, _, dropout, is_causal, _, _ = args
    if dropout or _is_other_triangle(q, k, is_causal):
        return NotImplemented
    return _gradients((gradient, q, k, v, result, totals), None, is_causal, scale)


@defines("_scaled_dot_product_cudnn_attention_backward")
def cudnn_gradients(*args: Any, scale: float | None = None) -> Any:
    gradient, q, k, v, result, totals, _, _, bias, _, _, _, _, dropout, is_causal = args
    if dropout or q.shape[-1] != v.shape[-1]:
        return NotImplemented
    return _gradients((gradient, q, k, v, result, totals[..., 0]), bias, is_causal, scale)


@defines("_scaled_dot_product_efficient_attention_backward")
def efficient_gradients(*args: Any, scale: float | None = None) -> Any:
    gradient, q, k, v, bias, result, totals, _, _, dropout, wanted, *is_causal = args
    if dropout or wanted[3] or q.shape[-1] != v.shape[-1]:
        return NotImplemented
    saved = gradient, q, k, v, result, totals[..., : q.shape[2]]
    return *_gradients(saved, bias, any(is_causal), scale), None


def _is_other_triangle(q: Any, k: Any, is_causal: bool) -> bool:
    """Flash attention's ends in the last key, and the others' starts with the first."""
    return is_causal and q.shape[2] != k.shape[2]


def _no_state(q: Any) -> list[Any]:
    return [q.new_zeros((), dtype=torch.int64) for _ in range(2)]


def _attended(q: Any, k: Any, v: Any, bias: Any, is_causal: bool, scale: float | None) -> Any:
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    operands = (x.contiguous() for x in (q, k, v))
    return attend(*operands, 0.0, is_causal, attn_mask=bias, scale=scale)


def _gradients(saved: Any, bias: Any, is_causal: bool, scale: float | None) -> Any:
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(*(x.contiguous() for x in saved), 0.0, is_causal, attn_mask=bias, scale=scale)
