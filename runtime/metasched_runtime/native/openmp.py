"""Running kernels on another library's OpenMP threads."""

import ctypes

from metasched_runtime import native

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num")


class OpenMp:
    """Within it, this thread's kernels use the OpenMP that the library at `path` uses, if any."""

    def __init__(self, path: str) -> None:
        try:
            theirs = [getattr(ctypes.CDLL(path), name) for name in _FUNCTIONS]
            self._borrow = native.library().metasched_native_borrow
        except AttributeError:
            theirs = []
        addresses = [ctypes.cast(function, ctypes.c_void_p) for function in theirs]
        self._functions = (ctypes.c_void_p * len(addresses))(*addresses)

    def __enter__(self) -> None:
        if self._functions:
            self._borrow(self._functions)

    def __exit__(self, *error: object) -> None:
        if self._functions:
            self._borrow(None)
