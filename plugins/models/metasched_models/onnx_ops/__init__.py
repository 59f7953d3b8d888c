"""ONNX's operators, in terms of the graph's own."""

from . import (
    elementwise,
    indexing,
    normalising,
    products,
    quantising,
    reductions,
    reshaping,
    windows,
)
from .table import CONVERTERS

__all__ = [
    "CONVERTERS",
    "elementwise",
    "indexing",
    "normalising",
    "products",
    "quantising",
    "reductions",
    "reshaping",
    "windows",
]
