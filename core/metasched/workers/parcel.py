"""Pickling a job for a worker. Large arrays go by way of files, which the worker maps."""

import io
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from metasched_runtime.signature import Array

_LARGE_BYTES = 1 << 18


class Parcel(cloudpickle.Pickler):  # type: ignore[misc]
    """The arrays arrive read-only, and views of the same memory still share it."""

    def __init__(self, job: object, scratch: Path) -> None:
        super().__init__(stream := io.BytesIO())
        self._scratch = scratch
        self._files: dict[tuple[int, int], Any] = {}
        self.dump(job)
        self.content = stream.getvalue()
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        is_large = type(value) is np.ndarray and value.nbytes >= _LARGE_BYTES
        if not is_large or not value.flags.c_contiguous:
            return super().reducer_override(value)
        if (memory := (value.ctypes.data, value.nbytes)) not in self._files:
            file = self._files[memory] = tempfile.NamedTemporaryFile(dir=self._scratch)  # noqa: SIM115
            file.write(value.reshape(-1).view(np.uint8))
            file.flush()
        return _mapped, (self._files[memory].name, value.dtype, value.shape)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def _mapped(path: str, dtype: Any, shape: tuple[int, ...]) -> Array:
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))
