"""How large one workload may be."""

import itertools
import math
from collections.abc import Iterable, Sequence

from metasched.errors import UsageError
from metasched_runtime.signature import Argument
from metasched_runtime.sizes import Extent, Requirement, Size, bounds, names_in

_MOST_OPEN_ELEMENTS = 1 << 30
"""Kernels index with 32 bits, and may pad a tensor."""
MAX_ELEMENTS = 2**31 - 1
MAX_BLOCKS = 1024
MAX_TENSOR_BYTES = 64 << 30


def require_few_blocks(count: int, name: str) -> None:
    if count > MAX_BLOCKS:
        raise UsageError(
            f"{name} has more than {MAX_BLOCKS} blocks, which is the limit for one operator. "
            "Tune it in parts, or as a model."
        )


def require_modest_tensors(nbytes: int, name: str) -> None:
    if nbytes > MAX_TENSOR_BYTES:
        raise UsageError(
            f"{name} has {nbytes / 2**30:.1f} GiB of tensors, and the limit for one operator is "
            f"{MAX_TENSOR_BYTES >> 30} GiB. Tune a smaller shape."
        )


def require_indexable(tensors: Iterable[Argument], name: str) -> None:
    for tensor in tensors:
        if (count := math.prod(tensor.shape)) > MAX_ELEMENTS:
            raise UsageError(
                f"{name}: the tensor {tensor} has {count:,} elements. Kernels index with 32 bits, "
                "so the limit is 2^31 - 1. Split it, and call the kernel for each piece."
            )


def size_requirements(extents: Iterable[Sequence[Extent]]) -> tuple[Requirement, ...]:
    """What compiled code assumes of the open sizes, given the shapes of its tensors."""
    shapes = dict.fromkeys(map(tuple, extents))
    names = names_in(*itertools.chain.from_iterable(shapes))
    short = (Requirement(Size.named(name), "an input is too small.") for name in names)
    negative = (
        Requirement(extent, f"a tensor would have the extent {extent}, which is negative.")
        for extent in dict.fromkeys(extent for shape in shapes for extent in shape)
        if isinstance(extent, Size) and bounds(extent)[0] < 0
    )
    counts = [count for count in dict.fromkeys(map(math.prod, shapes)) if isinstance(count, Size)]
    huge = (
        Requirement(room, "a tensor would have over 2^30 elements.")
        for count in counts
        if isinstance(room := _MOST_OPEN_ELEMENTS - count, Size)
        if not any(other != count and bounds(other - count)[0] >= 0 for other in counts)
    )
    return (*short, *negative, *huge)
