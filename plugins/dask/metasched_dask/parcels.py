"""Sending a result back together with the files that it names."""

import io
import pickle
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle


def pack(value: object) -> bytes:
    stream = io.BytesIO()
    _Packer(stream).dump(value)
    return stream.getvalue()


def unpack(parcel: bytes, folder: Path | None = None) -> Any:
    """Any files are written under `folder`."""
    return _Unpacker(parcel, folder).load()


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> tuple[str, bytes] | None:
        return (value.name, value.read_bytes()) if isinstance(value, Path) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: bytes, folder: Path | None) -> None:
        super().__init__(io.BytesIO(parcel))
        self._folder = folder

    def persistent_load(self, file: tuple[str, bytes]) -> Path:
        assert self._folder is not None
        name, content = file
        self._folder.mkdir(exist_ok=True)
        path = Path(tempfile.mkdtemp(dir=self._folder), name)
        path.write_bytes(content)
        return path
