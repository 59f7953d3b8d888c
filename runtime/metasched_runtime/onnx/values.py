"""Between NumPy's arrays and ONNX Runtime's `OrtValue`."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the names of the narrow types.
import numpy as np

from metasched_runtime.errors import UsageError
from metasched_runtime.signature import Array

_NAMES = (
    "- float32 uint8 int8 uint16 int16 int32 int64 - bool float16 float64 uint32 uint64 - - "
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)
_DTYPES = {code: np.dtype(name) for code, name in enumerate(_NAMES.split()) if name != "-"}
"""By ONNX's numbers."""
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def view(address: int, shape: Sequence[int], element_type: Any, owner: object = None) -> Array:
    """Of host memory. `element_type` is NumPy's, or ONNX's number."""
    dtype = _DTYPES.get(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if dtype is None or dtype not in _CODES:
        raise UsageError(f"compiled code takes no tensor of the element type {element_type}.")
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(tuple(shape), dtype)
    if not address:
        raise UsageError(f"a tensor of the shape {list(shape)} is at the address 0.")
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    return memory.view(dtype).reshape(tuple(shape))


def as_array(value: Any) -> Any:
    """A view of an `OrtValue`. Anything else is left as it is."""
    if not hasattr(value, "_ortvalue"):
        return value
    if not (value.has_value() and value.is_tensor() and value.device_name() == "cpu"):
        raise UsageError("compiled code takes only dense tensors in host memory.")
    return view(value.data_ptr(), value.shape(), value.element_type(), value)


def as_value(array: Any) -> Any:
    """An `OrtValue` that owns a copy of an array. Anything else is left as it is."""
    if not isinstance(array, np.ndarray):
        return array
    from onnxruntime import OrtValue

    kind = array.dtype.type if array.dtype.isbuiltin == 1 else _CODES[array.dtype]
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, kind)
    as_array(value)[...] = array
    return value
