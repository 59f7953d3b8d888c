"""Whether a worker's rules are the tuner's. Versions cannot tell: an edit leaves them as they were.

The processes that run rules import this module, so it must not import Dask.
"""

import functools
import hashlib
import importlib.util
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from metasched.rules import Space

T = TypeVar("T")


@dataclass(frozen=True)
class Unlike:
    packages: list[str]
    """Those that are missing, or have other source."""


def digests_of(space: Space) -> dict[str, str] | None:
    """Of each package that has code in `space`. None if some of its code is in no package."""
    finder = _PackageFinder()
    try:
        finder.dump(space)
    except (pickle.PicklingError, AttributeError, TypeError):  # A lambda, or a local class.
        return None
    digests = {name: _digest(name) for name in finder.packages - sys.stdlib_module_names}
    return digests if all(digests.values()) else None


def run_if_alike(digests: Mapping[str, str], job: Callable[[], T]) -> T | Unlike:
    unlike = sorted(name for name in digests if _digest_as_imported(name) != digests[name])
    return Unlike(unlike) if unlike else job()


class _PackageFinder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.packages = {"metasched_runtime"}  # The core works out sizes with it.

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType):
            for each in getattr(value, "__mro__", [value]):
                self.packages.add(each.__module__.partition(".")[0])
        return NotImplemented


def _digest(package: str) -> str:
    """Empty if there is no such source. Nothing is imported."""
    try:
        spec = None if package == "__main__" else importlib.util.find_spec(package)
    except ValueError:  # The module was made at run time.
        return ""
    if spec is None:
        return ""
    folders = map(Path, spec.submodule_search_locations or ())
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    sources = [file.read_bytes() for file in files or [Path(spec.origin or "")] if file.is_file()]
    return hashlib.sha256(b"\0".join(sources)).hexdigest() if sources else ""


_digest_as_imported = functools.cache(_digest)  # A process keeps its code when the files change.
