"""Other libraries' tensors as NumPy arrays, with no copy. NumPy alone would refuse bfloat16."""

import ctypes
from typing import Any, cast

import ml_dtypes
import numpy as np

from metasched_runtime.arrays import DeviceArray
from metasched_runtime.signature import Array

_UINT, _BFLOAT = 1, 4
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where the type code lies in each kind of capsule."""

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_array(value: Any) -> Array:
    """A view of a NumPy array, or of any DLPack tensor in host memory."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, DeviceArray):
        return cast(Array, value)
    bits = _AsBits(value.detach() if getattr(value, "requires_grad", False) else value)
    array = np.from_dlpack(bits)
    return array.view(ml_dtypes.bfloat16) if bits.was_bfloat else array


def type_code(capsule: Any) -> ctypes.c_uint8:
    """The field itself, so that it can be changed."""
    name = _name_of(capsule)
    return ctypes.c_uint8.from_address(_address_of(capsule, name) + _CODE_OFFSETS[name])


class _AsBits:
    """Exports a tensor as it is, except bfloat16, which it exports as uint16."""

    def __init__(self, tensor: Any) -> None:
        self._export = tensor.__dlpack__
        self.was_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._export(**options)
        code = type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.was_bfloat = _UINT, True
        return capsule
