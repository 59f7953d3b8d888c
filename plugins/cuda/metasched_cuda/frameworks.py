"""What a call needs from the library that owns its arrays, and DLPack does not offer.

Neither library is imported here: a caller who has its arrays has imported it.
"""

import sys
from abc import ABC, abstractmethod
from typing import Any

from metasched import Array, UsageError
from metasched.runtime import as_array


class Framework(ABC):
    @abstractmethod
    def stream(self, device: int) -> int:
        """The handle of its current stream."""

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """From its own allocator, which orders the reuse of memory on that stream."""

    @abstractmethod
    def to_host(self, array: Any) -> Array: ...

    def detached(self, array: Any) -> Any:
        """The same memory, as something that can be exported and written."""
        return array


class _PyTorch(Framework):
    def stream(self, device: int) -> int:
        return sys.modules["torch"].cuda.current_stream(device).cuda_stream

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))

    def to_host(self, array: Any) -> Array:
        return as_array(array.cpu())

    def detached(self, array: Any) -> Any:
        return array.detach() if array.requires_grad else array


class _CuPy(Framework):
    def stream(self, device: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(device).ptr

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return sys.modules["cupy"].empty(shape, dtype)

    def to_host(self, array: Any) -> Array:
        return array.get()


_FRAMEWORKS = {("torch", "Tensor"): _PyTorch(), ("cupy", "ndarray"): _CuPy()}


def framework_of(array: Any) -> Framework:
    for (module, name), framework in _FRAMEWORKS.items():
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return framework
    raise UsageError(
        f"an array on the GPU must be PyTorch's or CuPy's, not a {type(array).__name__}. "
        "Convert it with torch.from_dlpack or cupy.from_dlpack, which do not copy it."
    )
