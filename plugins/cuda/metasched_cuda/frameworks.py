"""What a call needs from the library that owns its arrays.

Neither library is imported here: a caller who has its arrays has imported it.
"""

import functools
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metasched import Array, UsageError
from metasched.runtime import as_array

_CUDA = 2  # DLPack's number.


class Description(NamedTuple):
    dtype: np.dtype[Any]
    strides: Sequence[int]
    """In bytes."""
    is_plain: bool
    """Whether its memory holds just its values, in order."""
    device: int


class Framework(ABC):
    owns_captured_memory = False
    """Whether what it allocates during a capture is then kept for the graph."""

    def __init__(self, module: Any) -> None:
        self._module = module

    @abstractmethod
    def is_on_gpu(self, array: Any) -> bool: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def form(self, array: Any) -> Hashable:
        """Quickly: equal for arrays that differ only in their addresses and their values."""

    @abstractmethod
    def describe(self, array: Any) -> Description: ...

    @abstractmethod
    def stream(self, device: int) -> int:
        """The handle of its current stream."""

    @abstractmethod
    def is_capturing(self, device: int) -> bool: ...

    @abstractmethod
    def wait(self, device: int) -> None:
        """For its current stream."""

    @abstractmethod
    def allocator(self, shape: Sequence[int], dtype: str, device: int) -> Callable[[], Any]:
        """Its own, which orders the reuse of memory on the current stream."""

    @abstractmethod
    def to_host(self, array: Any) -> Array: ...

    @abstractmethod
    def permuted(self, array: Any, order: Sequence[int]) -> Any: ...

    def detached(self, array: Any) -> Any:
        """The same memory, as something that can be written."""
        return array


class _PyTorch(Framework):
    owns_captured_memory = True

    def is_on_gpu(self, array: Any) -> bool:
        return bool(array.is_cuda)

    address = operator.methodcaller("data_ptr")  # type: ignore[assignment]

    def form(self, array: Any) -> Hashable:
        is_plain = array.is_contiguous() and not array.is_neg()
        return array.shape, array.dtype, array.device, is_plain

    def describe(self, array: Any) -> Description:
        dtype = _numpy_type(array.dtype)
        strides = [stride * dtype.itemsize for stride in array.stride()]
        is_plain = array.is_contiguous() and not array.is_neg()
        return Description(dtype, strides, is_plain, array.get_device())

    def stream(self, device: int) -> int:
        return self._module._C._cuda_getCurrentRawStream(device)  # The public call takes 3 us.

    def is_capturing(self, device: int) -> bool:
        return self._module.cuda.is_current_stream_capturing()

    def wait(self, device: int) -> None:
        self._module.cuda.current_stream(device).synchronize()

    def allocator(self, shape: Sequence[int], dtype: str, device: int) -> Callable[[], Any]:
        torch = self._module
        place = torch.device("cuda", device)
        return functools.partial(torch.empty, shape, dtype=getattr(torch, dtype), device=place)

    def to_host(self, array: Any) -> Array:
        return as_array(array.resolve_neg().cpu())

    def permuted(self, array: Any, order: Sequence[int]) -> Any:
        return array.permute(order)

    def detached(self, array: Any) -> Any:
        return array.detach() if array.requires_grad else array


class _CuPy(Framework):
    def is_on_gpu(self, array: Any) -> bool:
        return True

    address = operator.attrgetter("data.ptr")  # type: ignore[assignment]
    form = operator.attrgetter("shape", "dtype", "strides", "data.device_id")  # type: ignore[assignment]

    def describe(self, array: Any) -> Description:
        return Description(
            array.dtype, array.strides, array.flags.c_contiguous, array.data.device_id
        )

    def stream(self, device: int) -> int:
        return self._module.cuda.get_current_stream(device).ptr

    def is_capturing(self, device: int) -> bool:
        return self._module.cuda.get_current_stream(device).is_capturing()

    def wait(self, device: int) -> None:
        self._module.cuda.get_current_stream(device).synchronize()

    def allocator(self, shape: Sequence[int], dtype: str, device: int) -> Callable[[], Any]:
        cupy, element = self._module, np.dtype(dtype)

        def allocate() -> Any:
            with cupy.cuda.Device(device):
                return cupy.empty(shape, element)

        return allocate

    def to_host(self, array: Any) -> Array:
        return array.get()

    def permuted(self, array: Any, order: Sequence[int]) -> Any:
        return array.transpose(order)


FRAMEWORKS: dict[tuple[str, str], type[Framework]] = {
    ("torch", "Tensor"): _PyTorch,
    ("cupy", "ndarray"): _CuPy,
}


@functools.cache
def owner_of(kind: Any) -> Framework | None:
    for (name, array), framework in FRAMEWORKS.items():
        if issubclass(kind, getattr(sys.modules.get(name), array, ())):
            return _instance(framework, name)
    return None


def framework_of(value: Any) -> Framework | None:
    """None unless it is an array on a GPU."""
    if framework := owner_of(value.__class__):
        return framework if framework.is_on_gpu(value) else None
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA:
        raise UsageError(
            f"an array on the GPU must be PyTorch's or CuPy's, not a {type(value).__name__}. "
            "Convert it with torch.from_dlpack or cupy.from_dlpack, which do not copy it."
        )
    return None


@functools.cache
def _instance(framework: type[Framework], module: str) -> Framework:
    return framework(sys.modules[module])


@functools.cache
def _numpy_type(dtype: Any) -> np.dtype[Any]:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise UsageError(f"no kernel takes an array of {dtype}.") from None
