"""ATen's operators, in terms of the graph's own. PyTorch's decompositions cover the others."""

from . import (  # noqa: F401  (each adds to the tables)
    attention,
    bags,
    checking,
    convolutions,
    creating,
    elementwise,
    experts,
    functions,
    gpu_attention,
    indexing,
    normalising,
    pooling,
    products,
    recurrent,
    reductions,
    reshaping,
    resizing,
    scattering,
)
from .table import DEFINITIONS, convert, name_of, typed, with_defaults

__all__ = ["DEFINITIONS", "convert", "name_of", "typed", "with_defaults"]
