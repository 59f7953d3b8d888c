"""Writing a command's result to the file that `-o` names."""

import os
from pathlib import Path

from metasched.errors import UsageError


def write_result(path: Path, text: str) -> None:
    """All of it or nothing, and never over a store."""
    from metasched.store.exchange import is_database

    content = text.encode(errors="backslashreplace")
    try:
        if path.exists() and not path.is_file():  # A pipe, or /dev/stdout.
            path.write_bytes(content)
        elif is_database(path):
            raise UsageError(f"{path} is a database. Give -o another file.")
        else:
            _replace(path.resolve(), content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
