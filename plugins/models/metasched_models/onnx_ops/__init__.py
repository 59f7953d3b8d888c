"""ONNX's operators, in terms of the graph's own."""

from . import (  # noqa: F401  (each adds its converters to the table)
    convolutions,
    elementwise,
    indexing,
    normalising,
    pooling,
    products,
    quantising,
    reductions,
    reshaping,
)
from .table import CONVERTERS

__all__ = ["CONVERTERS"]
