"""Importing TVM without the seconds that it spends importing PyTorch, where that is installed."""

import contextlib
import sys
import threading
from collections.abc import Iterator


class _Refusal:
    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError("PyTorch is not needed here.", name=name)


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """Other threads can import PyTorch meanwhile, and this one afterwards."""
    refusal = _Refusal()
    sys.meta_path = [refusal, *sys.meta_path]  # A new list: another thread may be walking the old.
    try:
        yield
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not refusal]
