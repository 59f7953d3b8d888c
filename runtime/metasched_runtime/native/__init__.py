"""The native library, which holds the thread pool. native.h describes it."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_void_p

from metasched_runtime.native.build import NAME, NATIVE_LIBRARY


@functools.cache
def library() -> ctypes.CDLL:
    ctypes.CDLL(str(NATIVE_LIBRARY))
    first = ctypes.CDLL(NAME)  # C code in this process may have loaded an artifact's copy before.
    first.metasched_native_bind.argtypes = (c_void_p, c_char_p, c_int, c_int, c_void_p)
    first.metasched_native_bind.restype = c_void_p
    first.metasched_native_unbind.argtypes = (c_void_p,)
    first.metasched_native_quota.argtypes = (c_char_p,)
    first.metasched_native_has_feature.argtypes = (c_char_p,)
    return first


def let_pool_sleep() -> None:
    """Have the pool's idle threads sleep now, and not spin first."""
    library().metasched_native_rest()
