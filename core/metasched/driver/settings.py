"""What every command is told: the forms of a workload, and the options that they share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from tvm import te, tirx

from metasched.ir.program import Program
from metasched.ir.workload import Workload
from metasched.manifests.resolve import SpaceLike
from metasched.plugins.reader import Precision, Weights
from metasched.plugins.registry import Registry
from metasched_runtime.signature import Array

PathLike = str | os.PathLike[str]
"""A path, as a string or an object such as `pathlib.Path`."""
WorkloadLike: TypeAlias = PathLike | Program | Workload | tirx.PrimFunc | Sequence[te.Tensor] | Any
"""Any form of workload: text, a file, TE tensors, a PrimFunc, or a model in memory."""


class Settings(TypedDict, total=False):
    """The options that `tune`, `build` and `sample` share."""

    space: SpaceLike | None
    """A name, a manifest, a `Space`, or a function that schedules. By default, the target's."""
    target: str | None
    """`host`, or a back end's name and an architecture, such as `cuda:sm_90`.

    `build` takes several processors, with commas between them.
    """
    threads: int | None
    """By default, the physical cores. If it is given, the artifact is loaded with as many too."""
    constants: Iterable[str]
    """The names of the inputs that are constant, and may be packed ahead of time."""
    inputs: Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
    """For a model's inputs: a shape, or several to build it for."""
    dims: Mapping[str, tuple[int, int]]
    """For open dimensions, by name: the sizes to be fast on. Any other size still works."""
    sample_inputs: PathLike | Mapping[str, Array] | None
    """What to check a model on: arrays by name, or an .npz file of them."""
    example_inputs: Any
    """For a PyTorch module or function: the arguments of one call, as a tuple or by name."""
    fallback: bool
    """Whether what cannot be compiled may run in the model's own framework. By default it may."""
    precision: Precision
    """With `bf16`, a model's contractions take bfloat16 operands. By default `fp32`."""
    weights: Weights | None
    """With `int8` or `int4`, the weights of a model's matmuls are rounded to that, by block."""
    kernel_cache: PathLike | None
    """A folder in which a model's checked kernels are kept, for later builds of any model."""
    plugins: Iterable[PathLike]
    """Python files to load as plugins. With no `space`, their rules join the default one."""
    disable_plugins: Iterable[str]


def discover(settings: Settings) -> Registry:
    return Registry.discover(settings.get("disable_plugins", ()), settings.get("plugins", ()))
