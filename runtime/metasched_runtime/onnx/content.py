"""What an ONNX model and the files of its weights hold, by their digests."""

import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

from metasched_runtime.artifact import bytes_digest, file_digest

_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
"""How protobuf writes the key that names a tensor's file, and then the length of the name."""
_LONGEST_ENTRY = 1 << 15
_BLOCK = 1 << 20


class Changed(Exception):
    """A file no longer holds what it did."""


class Content:
    """A model and its weights, as they were when this was made. `identity` stands for them."""

    def __init__(self, model: Path | bytes, data_folder: str | None) -> None:
        """Without a `data_folder`, weights lie beside the model, or here. Raises `OSError`."""
        self._model = model
        if isinstance(model, Path):
            self.name, self._digest = f"{model.stem}.onnx", file_digest(model)
            folders, blocks = [model.parent, model.resolve().parent], _blocks(model)
        else:
            self.name, self._digest = "model.onnx", bytes_digest(model)
            folders, blocks = [Path()], iter([model])
        folders = [Path(data_folder)] if data_folder else folders
        names = sorted({name for block in blocks for name in _locations(block)})
        self._files = {name: folders[0] / name for name in names if _is_within(name, folders)}
        self._digests = {name: file_digest(path) for name, path in self._files.items()}
        self.identity = self._digest, self._digests

    def copy_to(self, folder: Path) -> Path:
        """Gives the copy of the model. Raises `Changed`."""
        copy = folder / self.name
        folder.mkdir()
        if isinstance(self._model, Path):
            _copy(self._model, copy, self._digest)
        else:
            copy.write_bytes(self._model)
        for name, path in self._files.items():
            _copy(path, folder / name, self._digests[name])
        return copy

    def archive(self, folder: Path, path: Path) -> None:
        """Write the copy that is in `folder` to one file, with the model first."""
        with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
            for name in (self.name, *self._files):
                archive.write(folder / name, name)


def _blocks(path: Path) -> Iterator[bytes]:
    """They overlap. Mapping the file instead would crash if someone truncated it."""
    with path.open("rb") as file:
        for offset in range(0, os.fstat(file.fileno()).st_size, _BLOCK):
            yield os.pread(file.fileno(), _BLOCK + _LONGEST_ENTRY, offset)


def _locations(block: bytes) -> Iterator[str]:
    """Found without parsing, which a start from the cache has no time for.

    A false find costs a copy. A missed one is not in the copy, so that nothing is built.
    """
    for found in _LOCATION.finditer(block):
        length = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(found[1]))
        yield os.fsdecode(block[found.end() : found.end() + length])


def _is_within(name: str, folders: list[Path]) -> bool:
    """A model may not read just any file. A link may lead to where the model's own link does."""
    path = folders[0] / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not os.path.isfile(path):  # noqa: PTH113
        return False
    return any(path.resolve().is_relative_to(folder.resolve()) for folder in folders)


def _copy(source: Path, destination: Path, digest: str) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if not source.exists() or file_digest(shutil.copyfile(source, destination)) != digest:
        raise Changed(source)
