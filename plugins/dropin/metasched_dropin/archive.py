"""The cache's copy of a model, for the day that ONNX Runtime has to take a call.

A build reads a private copy, which is checked against the digests in the cache's key, and then
kept. So it does not matter what becomes of the user's files.
"""

import contextlib
import mmap
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metasched import ArtifactError


class Archive:
    """It is mapped and unread, so it costs no memory, and outlives its file."""

    def __init__(self, path: Path) -> None:
        """Raises `OSError` or `ArtifactError`."""
        with path.open("rb") as file, _damage_explained():
            self._zip = zipfile.ZipFile(_Mapped(file.fileno(), 0, prot=mmap.PROT_READ))  # type: ignore[call-overload]

    @contextlib.contextmanager
    def model(self) -> Iterator[Path | bytes]:
        """In a form that ONNX Runtime opens."""
        name, *others = self._zip.namelist()
        with contextlib.ExitStack() as stack:
            with _damage_explained():
                if others:
                    folder = stack.enter_context(tempfile.TemporaryDirectory())
                    self._zip.extractall(folder)
                model = Path(folder, name) if others else self._zip.read(name)
            yield model


class _Mapped(mmap.mmap):
    def seekable(self) -> Any:
        return True


@contextlib.contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, ValueError) as error:
        raise ArtifactError(
            f"the cache's copy of the model is damaged ({error}). Delete the cache."
        ) from None
