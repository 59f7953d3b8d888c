"""The native library, which holds the thread pool. native.h describes it."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_longlong, c_void_p

from metasched_runtime.native.build import NAME, NATIVE_LIBRARY


@functools.cache
def own_copy() -> ctypes.CDLL:
    """For questions about the host, some of which an older copy does not know."""
    own = ctypes.CDLL(str(NATIVE_LIBRARY))
    own.metasched_native_memory.restype = c_longlong
    return own


@functools.cache
def library() -> ctypes.CDLL:
    own_copy()
    first = ctypes.CDLL(NAME)  # C code in this process may have loaded an artifact's copy before.
    first.metasched_native_bind.argtypes = (c_void_p, c_char_p, c_int, c_int, c_void_p)
    first.metasched_native_bind.restype = c_void_p
    first.metasched_native_unbind.argtypes = (c_void_p,)
    return first


def let_pool_sleep() -> None:
    """Have the pool's idle threads sleep now, and not spin first."""
    library().metasched_native_rest()
