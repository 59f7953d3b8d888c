"""Running the parts of a model that are not compiled. A framework is imported only if needed."""

import importlib
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from metasched_runtime.errors import ArtifactError

Run = Callable[[Sequence[Any]], Sequence[Any]]
"""From a part's inputs to its outputs, both in order. Tensors on the host are NumPy arrays."""

_MODULES = {"onnxruntime": "onnx_runtime", "torch": "pytorch"}


def open_part(package: str, content: bytes, threads: int) -> Run:
    """A part of a model that `package` runs: `onnxruntime` or `torch`."""
    try:
        module = importlib.import_module(f"{__name__}.{_MODULES[package]}")
    except ImportError as error:
        raise ArtifactError(
            f"parts of this model run in {package}, which cannot be imported ({error}). "
            f"Run: pip install {package}"
        ) from None
    run: Run = module.open_part(content, threads)
    return run


def torch_namespaces() -> dict[str, Any]:
    """Where an operator's dotted name may start, in a part for PyTorch. That must be imported."""
    torch = sys.modules["torch"]
    return {"ops": torch.ops, "torch": torch, "operator": operator, "math": math}
