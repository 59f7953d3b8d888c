"""ONNX's operators, in terms of the graph's own."""

from . import (  # noqa: F401  (each adds its converters to the table)
    attention,
    blocks,
    control,
    convolutions,
    decoding,
    elementwise,
    fused,
    fused_attention,
    generating,
    indexing,
    normalising,
    pooling,
    products,
    quantising,
    ranking,
    recurrent,
    reductions,
    reshaping,
    resizing,
    sampling,
    scans,
    scattering,
)
from .table import CONVERTERS

__all__ = ["CONVERTERS"]
