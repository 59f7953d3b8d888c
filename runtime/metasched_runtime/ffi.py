"""tvm-ffi, through which Python calls a kernel. Importing it would import any PyTorch too."""

from metasched_runtime.quick_import import without_torch

with without_torch():
    import tvm_ffi

__all__ = ["tvm_ffi"]
