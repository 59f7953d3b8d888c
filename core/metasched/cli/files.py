"""Writing a command's result to the file that `-o` names."""

from pathlib import Path

from metasched.errors import UsageError
from metasched.files import replace_files, sole_writer


def write_result(path: Path, text: str) -> None:
    """All of it or nothing, and never over a store."""
    from metasched.store.database import is_database

    content = text.encode(errors="backslashreplace")
    try:
        if path.exists() and not path.is_file():  # A pipe, or /dev/stdout.
            path.write_bytes(content)
        elif is_database(path):
            raise UsageError(f"{path} is a database. Give -o another file.")
        else:
            with sole_writer(path.resolve().parent):
                replace_files({path.resolve(): content})
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
