"""Running a built library. This needs TVM's small runtime, and none of its compiler."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from tvm_ffi import libinfo

from metasched.cpu import host
from metasched.errors import ArtifactError
from metasched.ir.arrays import aligned, empty
from metasched.ir.signature import Array, Signature
from metasched.plugins.backend import Executable

LIBRARY = "kernel.so"

_THREADS = "TVM_NUM_THREADS"
_user_chose_threads = _THREADS in os.environ
_DLPACK_BFLOAT = 4
_DTYPE_CODE_OFFSET = 20  # In a DLTensor: after the data pointer, the device and the rank.


class CpuExecutable(Executable):
    def __init__(
        self, files: Mapping[str, Path], signature: Signature, target: Mapping[str, Any]
    ) -> None:
        if reason := host.obstacle(target["machine"], target["arch"], target["features"]):
            raise ArtifactError(
                f"this kernel cannot run here: {reason}. Tune or build it again on this machine."
            )
        _load_runtime()
        _ask_for_threads(target["threads"])
        self._signature = signature
        self._module = tvm_ffi.load_module(files[LIBRARY].resolve(), keep_module_alive=False)

    def prepare(self, constants: Sequence[Array]) -> Callable[..., object]:
        signature = self._signature
        packed = [_tensor(empty(argument.shape, argument.dtype)) for argument in signature.packed]
        if packed:
            self._module["prepare"](*map(_tensor, constants), *packed)
        kept = [_tensor(aligned(constants[position])) for position in signature.kept]
        return functools.partial(
            self._module["guarded_run"], len(signature.outputs), *kept, *packed
        )

    def adapt(self, array: Array) -> Any:
        return _tensor(array)


def _tensor(array: Array) -> tvm_ffi.Tensor:
    if not array.flags.writeable:  # DLPack would not export it. Nothing writes to an input.
        array = np.asarray(_Writable(array)).view(array.dtype)
    if array.dtype.name != "bfloat16":
        return tvm_ffi.from_dlpack(array)
    capsule = array.view(np.uint16).__dlpack__()  # NumPy cannot export bfloat16 by itself.
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_uint8.from_address(address + _DTYPE_CODE_OFFSET).value = _DLPACK_BFLOAT
    return tvm_ffi.from_dlpack(capsule)


class _Writable:
    """The memory of a read-only array, described as writable."""

    def __init__(self, array: Array) -> None:
        self._owner = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


@functools.cache
def _load_runtime() -> ctypes.CDLL:
    spec = importlib.util.find_spec("tvm")  # Finds the package without importing it.
    assert spec is not None and spec.origin is not None
    os.environ.setdefault("TVM_BIND_THREADS", "0")  # Else the pool overrides the caller's affinity.
    # A forked child has none of the pool's threads, and would wait on them for ever.
    os.register_at_fork(after_in_child=lambda: os.environ.update({_THREADS: "1"}))
    folders = [Path(spec.origin).with_name("lib")]
    return libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL", folders)


def _ask_for_threads(threads: int) -> None:
    """Size the process's one thread pool, which TVM starts at the first parallel loop."""
    if not _user_chose_threads:
        wanted = min(threads, host.cores())
        os.environ[_THREADS] = str(max(wanted, int(os.environ.get(_THREADS, "1"))))
