"""A model's weights in memory. Models in one process share those that they have packed alike."""

import contextlib
import json
import mmap
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from metasched_runtime.signature import Array

_MADV_HUGEPAGE, _MADV_COLLAPSE, _MADV_POPULATE_READ = 14, 25, 22
_ADVICE = (_MADV_HUGEPAGE, _MADV_COLLAPSE, _MADV_POPULATE_READ) if sys.platform == "linux" else ()
_WORTH_SHARING = 64 << 10

_loaded: "weakref.WeakValueDictionary[str, Array]" = weakref.WeakValueDictionary()


class _Holding(np.ndarray[Any, Any]):
    weights: list[Array]


def open_weights(path: Path, index: Path | None) -> Array:
    """For the compiled code: the address of each weight, or with no `index` the file's bytes.

    All processes share the one copy of the file in the page cache.
    """
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    content, weights, needed = np.frombuffer(memory, np.uint8), [], list[list[int]]()
    if index is None:
        _make_resident(memory, 0, len(memory))
        return content
    for start, size, digest in json.loads(index.read_bytes()):
        own = content[start : start + size]
        weights.append(_loaded.setdefault(digest, own) if size >= _WORTH_SHARING else own)
        if weights[-1] is own and needed and 0 <= start - needed[-1][1] < mmap.PAGESIZE:
            needed[-1][1] = start + size
        elif weights[-1] is own:
            needed.append([start, start + size])
    for start, end in needed:
        _make_resident(memory, start, min(len(memory), end + mmap.PAGESIZE))
    argument = np.array([x.ctypes.data for x in weights or [content]], np.int64).view(_Holding)
    argument.weights = weights
    return argument


def _make_resident(memory: mmap.mmap, start: int, end: int) -> None:
    """Weights stream faster from huge pages, and the first call should meet no page faults."""
    start += -start % mmap.PAGESIZE
    for advice in _ADVICE if start < end else ():
        with contextlib.suppress(OSError):  # Not every kernel and file system takes each.
            memory.madvise(advice, start, end - start)
