"""Which axis of a reduction runs along the vectors."""

import math

from metasched.rules import Access, BlockInfo, Contraction, CpuTarget, Schedule

_WORTH_PACKING = 4  # Uses of each element.
_SCALAR_MOVE = 24  # Multiply-adds that one vector unit does while an element is moved on its own.
_TURNED_MOVE = 10  # The same, where squares of 32-bit elements are turned over in registers.
_STRIDED_LOADS = 0.25
_SHORT_SUM, _TINY_SUM = 128, 32


def vector_axes(
    sch: Schedule, info: BlockInfo, target: CpuTarget, *, transposed: bool
) -> dict[int, float]:
    """The axes that can, each with the share of full speed that it should allow.

    One is contiguous in the result. With `transposed`, others may serve too, as the output
    channels do in a channels-first convolution.
    """
    terms, lanes, found = _terms(info), target.lanes(info.write.dtype), {}
    for axis in info.spatial_axes if terms > 1 else ():
        extent = info.axes[axis].extent
        speed = extent / (math.ceil(extent / lanes) * lanes)
        speed *= math.prod(_reading(sch, info, read, axis) for read in info.reads)
        if info.write.stride(axis) != 1:
            is_shared = any(axis not in read.axes for read in info.reads)
            serves = (
                transposed and is_shared and extent >= lanes and info.write.dim_of(axis) is not None
            )
            speed *= (serves and not info.axes[axis].is_open) * terms / (terms + _SCALAR_MOVE)
        if speed:
            found[axis] = speed
    is_looked_up = any(read.is_gather for read in info.reads)  # As an expert's weights are.
    return found if is_looked_up or any(info.write.stride(axis) == 1 for axis in found) else {}


def most_vectors(info: BlockInfo, axis: int) -> int:
    """Rows that come from memory, to be turned over and used once, arrive best a few at a time."""
    streams = (read.stride(axis) > 1 and info.reuse(read) < _WORTH_PACKING for read in info.reads)
    return 2 if info.axes[axis].is_open and any(streams) else 8


def _terms(info: BlockInfo) -> int:
    return math.prod(info.axes[axis].extent for axis in info.reduction_axes)


def _is_short_product(info: BlockInfo) -> bool:
    is_fixed = not any(info.axes[axis].is_open for axis in info.reduction_axes)
    is_product = len(info.reads) == 2 and Contraction.of(info) is not None
    return is_product and is_fixed and _terms(info) <= _SHORT_SUM


def _reading(sch: Schedule, info: BlockInfo, read: Access, axis: int) -> float:
    if read.is_gather and axis in read.axes and read.stride(axis) != 1:
        return 0.0  # Each lane would look up a row of its own.
    is_packable = read.dim_of(axis) is not None
    if read.stride(axis) in (0, 1) or (is_packable and sch.is_constant(read.buffer)):
        return 1.0
    reuse = info.reuse(read)
    # As in the scores of one query with a cache: turning rows over beats folding each one's lanes.
    is_many = info.axes[axis].is_open or (_terms(info) <= _TINY_SUM <= info.axes[axis].extent)
    has_short_rows = is_packable and is_many and _is_short_product(info)
    if reuse < _WORTH_PACKING and not has_short_rows:
        return 0.0
    if is_packable:
        return reuse / (reuse + (_TURNED_MOVE if read.itemsize == 4 else _SCALAR_MOVE))
    return _STRIDED_LOADS if info.write.stride(axis) == 1 else 0.0
