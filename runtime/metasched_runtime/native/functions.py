"""A kernel library's functions as Python callables, whose parallel loops run on the pool."""

import _ctypes
import ctypes
import functools
import weakref
from collections.abc import Callable
from pathlib import Path

from metasched_runtime import native
from metasched_runtime.errors import ArtifactError
from metasched_runtime.ffi import tvm_ffi

_INT_MAX = 2**31 - 1


class Library:
    """It stays loaded as long as it, or one of its functions, is referred to."""

    def __init__(self, path: Path, tuned_threads: int, threads: int | None) -> None:
        try:
            self._handle = ctypes.CDLL(str(path.resolve()))._handle
        except OSError as error:
            raise ArtifactError(f"cannot load the kernel's library: {error}") from None
        self._threads = tuned_threads, min(int(threads or 0), _INT_MAX)
        _when_collected(self, _ctypes.dlclose, self._handle)

    def function(self, name: str, *arguments: object) -> "functools.partial[object]":
        """The function `name`, with its first arguments given. It releases the GIL."""
        library, symbol = native.library(), f"__tvm_ffi_{name}".encode()
        report = tvm_ffi.LIB.TVMFFIErrorSetRaisedFromCStr
        binding = library.metasched_native_bind(self._handle, symbol, *self._threads, report)
        if not binding:
            raise ArtifactError(f"the kernel's library has no function '{name}'.")
        owner = _Owner(self)
        _when_collected(owner, library.metasched_native_unbind, binding)
        address = ctypes.cast(library.metasched_native_call, ctypes.c_void_p).value
        call = tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=owner)
        call.release_gil = True
        return functools.partial(call, binding, *arguments)


class _Owner:
    """Lives as long as one function."""

    def __init__(self, library: Library) -> None:
        self.library = library


def _when_collected(owner: object, release: Callable[[int], object], address: int) -> None:
    # Not at exit, when a daemon thread may still be in a call.
    weakref.finalize(owner, release, address).atexit = False
