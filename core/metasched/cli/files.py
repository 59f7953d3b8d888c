"""Writing a command's result to the file that `-o` names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from metasched.errors import UsageError
from metasched.files import replace_files, sole_writer


def require_place(path: Path) -> None:
    """Fail now, rather than after a long run, if `path` is plainly no place for its result."""
    with _explained(path):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(
                f"-o: cannot write a file at {path}. Name one in a folder that exists."
            )
        _refuse_database(path)


def write_result(path: Path, text: str | bytes) -> None:
    """Write the whole text, or bytes, to `path`, or nothing. It never overwrites a store."""
    content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    with _explained(path):
        _refuse_database(path)
        if path.exists() and not path.is_file():  # A pipe, or /dev/stdout.
            path.write_bytes(content)
        else:
            with sole_writer(path.resolve().parent):
                replace_files({path.resolve(): content})


def _refuse_database(path: Path) -> None:
    from metasched.store.database import is_database

    if is_database(path):
        raise UsageError(f"{path} is a database. Give -o another file.")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
