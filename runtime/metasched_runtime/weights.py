"""A model's weights in memory. Models in one process share those that they have packed alike."""

import contextlib
import json
import mmap
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from metasched_runtime.signature import Array

_MADV_HUGEPAGE, _MADV_COLLAPSE, _MADV_POPULATE_READ = 14, 25, 22
_WORTH_SHARING = 64 << 10

_loaded: "weakref.WeakValueDictionary[str, Array]" = weakref.WeakValueDictionary()


class _Holding(np.ndarray[Any, Any]):
    weights: list[Array]


def open_weights(path: Path, index: Path | None) -> Array:
    """For the compiled code: the file's bytes, or else the address of each weight.

    All processes share the one copy of the file in the page cache.
    """
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    content, weights, needed = np.frombuffer(memory, np.uint8), [], [[0, len(memory)]]
    for start, size, digest in json.loads(index.read_bytes()) if index else ():
        own = content[start : start + size]
        weights.append(_loaded.setdefault(digest, own) if size >= _WORTH_SHARING else own)
        if weights[-1] is not own:
            needed[-1][1] = start
            needed.append([start + size, len(memory)])
    for start, end in needed:
        _make_resident(memory, start, end)
    addresses = np.array([weight.ctypes.data for weight in weights], np.int64)
    argument = (addresses if needed[1:] else content).view(_Holding)
    argument.weights = weights
    return argument


def _make_resident(memory: mmap.mmap, start: int, end: int) -> None:
    """Weights stream faster from huge pages, and the first call should meet no page faults."""
    start += -start % mmap.PAGESIZE
    for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE, _MADV_POPULATE_READ) if start < end else ():
        with contextlib.suppress(OSError):  # Not every kernel and file system takes each.
            memory.madvise(advice, start, end - start)
