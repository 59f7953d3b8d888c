"""Pickling a job for a worker. Large arrays go by way of a file, which the worker maps."""

import io
import mmap
import uuid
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
        self._file = _ArrayFile(scratch)
        self.dump(job)
        self.content = stream.getvalue()
        self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        is_large = type(value) is np.ndarray and value.nbytes >= _LARGE_BYTES
        if not is_large or not value.flags.c_contiguous:
            return super().reducer_override(value)
        return _view, (self._file, self._file.place(value), value.dtype, value.shape)

    def close(self) -> None:
        self._file.close()


class _ArrayFile:
    """One for all the arrays, since each mapping takes a descriptor. It unpickles as its bytes."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"arrays-{uuid.uuid4().hex}"
        self._offsets: dict[tuple[int, int], int] = {}

    def place(self, array: Array) -> int:
        if (memory := (array.ctypes.data, array.nbytes)) not in self._offsets:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % mmap.PAGESIZE))
                self._offsets[memory] = file.tell()
                file.write(array.reshape(-1).view(np.uint8).data)
        return self._offsets[memory]

    def close(self) -> None:
        if self._offsets:
            self._path.unlink(missing_ok=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.memmap, (self._path, np.uint8, "r")


def _view(content: Array, offset: int, dtype: Any, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, content, offset)
