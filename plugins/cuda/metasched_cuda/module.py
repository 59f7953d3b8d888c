"""Lowered CUDA code: kernel source, and the launches that make up each function.

An extent here may be a `Size`, in terms of those of its function's parameters that are open sizes.
"""

from dataclasses import dataclass

from metasched.backends import Entry, Signature
from metasched.sizes import Extent

INDEX_TYPES = ("int32", "int64")
"""Those whose range is checked on the GPU."""


@dataclass(frozen=True)
class Parameter:
    """A buffer of `nbytes` bytes, or a scalar if `shape` is None."""

    name: str
    dtype: str
    shape: tuple[Extent, ...] | None
    nbytes: Extent
    is_size: bool = False


@dataclass(frozen=True)
class Workspace:
    """A global buffer through which one kernel hands results to the next."""

    name: str
    nbytes: Extent


@dataclass(frozen=True)
class TensorMap:
    """What TMA must know of a tensor, with its dimensions from the innermost."""

    argument: int
    """The position of the tensor among the launch's `arguments`."""
    itemsize: int
    shape: tuple[Extent, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    """One kernel launch. `arguments` index the function's parameters and then its workspaces."""

    kernel: str
    grid: tuple[Extent, Extent, Extent]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int
    arguments: tuple[int, ...]
    tensor_maps: tuple[TensorMap, ...] = ()
    """The kernel takes each in place of its tensor."""


@dataclass(frozen=True)
class Function:
    """Launches that run in order on one stream."""

    name: str
    parameters: tuple[Parameter, ...]
    workspaces: tuple[Workspace, ...]
    launches: tuple[Launch, ...]
    calls: tuple[str, ...] = ()
    """C++ statements that enqueue more work after the launches, such as a library's."""


@dataclass(frozen=True)
class CudaModule:
    """Everything needed to build and call a scheduled module without TVM."""

    arch: str
    kernel_source: str
    functions: tuple[Function, ...]
    overlaps_launches: bool = False
    """Each kernel may start before the last has ended, and waits for that one itself."""
    kernels: tuple[Signature, ...] = ()
    entries: tuple[Entry, ...] = ()
    """With any, it offers these, and its functions are their kernels, named by `task_name`."""


def task_name(kernel: int, function: str) -> str:
    return f"task{kernel}_{function}"


def entry_name(number: int) -> str:
    """For a model."""
    return f"entry{number}"
