"""A lowered CUDA program: kernel source, and the launches that make up each function."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parameter:
    """A buffer of `nbytes` bytes, or a scalar if `shape` is None."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None
    nbytes: int


@dataclass(frozen=True)
class Workspace:
    """A global buffer through which one kernel hands results to the next."""

    name: str
    nbytes: int


@dataclass(frozen=True)
class Launch:
    """One kernel launch. `arguments` index the function's parameters, workspaces and views."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Function:
    """Launches that run in order on one stream."""

    name: str
    parameters: tuple[Parameter, ...]
    workspaces: tuple[Workspace, ...]
    launches: tuple[Launch, ...]
    calls: tuple[str, ...] = ()
    """C++ statements that enqueue more work after the launches, such as a library's."""
    views: tuple[tuple[int, int], ...] = ()
    """Each is a parameter or a workspace, indexed as in a launch, and an offset in bytes."""


@dataclass(frozen=True)
class Program:
    """Everything needed to build and call a scheduled module without TVM."""

    arch: str
    kernel_source: str
    functions: tuple[Function, ...]
