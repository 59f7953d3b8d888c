"""Making a kernel's stray memory accesses show, where they might otherwise pass unnoticed."""

import contextlib
import ctypes
import mmap

import numpy as np

from metasched_runtime.signature import Array

_M_PERTURB = -6
_PROT_NONE = 0
_MADV_HUGEPAGE = 14


def fenced(array: Array) -> Array:
    """A copy that ends at an inaccessible page, and starts within a page of another."""
    return _copy_before_a_fence(array, 0)


def misaligned(array: Array) -> Array:
    """A copy that starts one element past a vector's boundary."""
    return _copy_before_a_fence(array, -(array.size + 1) % 64 * array.itemsize)


def _copy_before_a_fence(array: Array, gap: int) -> Array:
    page = mmap.PAGESIZE
    inner = -(-(array.nbytes + gap) // page) * page
    memory = mmap.mmap(-1, inner + 2 * page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # Faults of small pages take longer than the copying.
        memory.madvise(_MADV_HUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset in (0, page + inner):
        ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(start + offset), ctypes.c_size_t(page), _PROT_NONE
        )
    copy: Array = np.ndarray(array.shape, array.dtype, memory, page + inner - gap - array.nbytes)
    copy[...] = array
    return copy


def poisoned(array: Array, byte: int) -> Array:
    """The array, filled with a byte that shows which elements a kernel has not written."""
    array.reshape(-1).view(np.uint8).fill(byte if array.dtype.kind != "b" else byte & 1)
    return array


def bits(array: Array) -> Array:
    return array.reshape(-1).view(f"u{array.itemsize}")


def snapshot(array: Array) -> bytearray:
    return bytearray(bits(array).data)


def is_as(before: bytearray, array: Array) -> bool:
    """Whether it has the bits of that snapshot. This takes a fraction of NumPy's time."""
    return before == bits(array).data


def perturb_heap() -> None:
    """Have glibc fill new memory with garbage. Fresh pages are zero, which hides a missing init."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_PERTURB, 65)
