"""A folder for each key, which processes share. Those that were used least recently go first."""

import contextlib
import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from metasched import UsageError

_USUAL_GIGABYTES = 10.0
_PRIVATE = 0o700
_LOCKS = "metasched.lock"
"""Each entry has a byte of this file to lock. A forked child does not inherit such locks."""


def place(key: str) -> Path:
    """Where the entry for `key` is, if there is one. This counts as a use of it."""
    root = Path(os.environ.get("METASCHED_CACHE") or platformdirs.user_cache_path("metasched"))
    folder = root.absolute() / "builds" / key
    with contextlib.suppress(OSError):
        os.utime(folder)
    return folder


@contextlib.contextmanager
def entry(key: str) -> Iterator[Path]:
    """The folder for `key`, which no other process writes to meanwhile. Raises `OSError`.

    The locks belong to the process, so only one of its threads may be in here.
    """
    folder, limit = place(key), _limit()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / _LOCKS).open("ab") as locks:
        _lock(locks, folder, fcntl.LOCK_EX)
        folder.mkdir(_PRIVATE, exist_ok=True)
        _mark(folder).touch()
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):
                if list(folder.iterdir()) == [_mark(folder)]:
                    shutil.rmtree(folder)
                _make_room(folder, limit, locks)


def _mark(folder: Path) -> Path:
    """Only a folder that has this file is ever deleted. A copy under another name has not."""
    return folder / f".metasched-entry-{folder.name}"


def _make_room(kept: Path, limit: float, locks: BinaryIO) -> None:
    sizes: dict[Path, tuple[float, int]] = {}
    for folder in kept.parent.iterdir():
        with contextlib.suppress(OSError):  # It is another user's, or is being deleted.
            if not folder.is_symlink() and _mark(folder).is_file():
                files = (path.lstat().st_size for path in folder.rglob("*"))
                sizes[folder] = folder.stat().st_mtime, sum(files)
    excess = sum(size for _, size in sizes.values()) - limit
    for folder in sorted(sizes.keys() - {kept}, key=sizes.__getitem__):
        if excess > 0:
            with contextlib.suppress(OSError):  # Another process is building in it.
                _lock(locks, folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
                excess -= sizes[folder][1]


def _limit() -> float:
    text = os.environ.get("METASCHED_CACHE_GB") or _USUAL_GIGABYTES
    try:
        return float(text) * 1e9
    except ValueError:
        raise UsageError(f"METASCHED_CACHE_GB must be a number, not '{text}'.") from None


def _lock(locks: BinaryIO, folder: Path, how: int) -> None:
    fcntl.lockf(locks, how, 1, zlib.crc32(folder.name.encode()))
