"""A lowered CUDA program: kernel source, and the launches that make up each function.

An extent here may be a `Size`, in terms of those of its function's parameters that are open sizes.
"""

from dataclasses import dataclass

from metasched_runtime.sizes import Extent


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
    """One kernel launch. `arguments` index the function's parameters, workspaces and views."""

    kernel: str
    grid: tuple[Extent, Extent, Extent]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int
    arguments: tuple[int, ...]
    condition: Extent = 0
    """A call makes it only where this is 0 or more, and the grid is not empty."""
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
    views: tuple[tuple[int | None, Extent], ...] = ()
    """Each is a parameter or a workspace, indexed as in a launch, and an offset in bytes.

    With None in place of a buffer, it is just the number: an open size for a kernel.
    """


@dataclass(frozen=True)
class Program:
    """Everything needed to build and call a scheduled module without TVM."""

    arch: str
    kernel_source: str
    functions: tuple[Function, ...]
    overlaps_launches: bool = False
    """Each kernel may start before the last has ended, and waits for that one itself."""
