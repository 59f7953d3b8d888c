"""Errors that a handler for either library's catches."""

import contextlib
import functools
from collections.abc import Iterator

from metasched_runtime.errors import UsageError


class Unhonoured(UsageError):
    """Only ONNX Runtime can do what was asked for."""


def also_a(kind: type, *args: object) -> Exception:
    """A `UsageError` that is of this class too. It can be pickled."""
    return _class(kind)(*args)


@contextlib.contextmanager
def as_usage_error(preface: str = "") -> Iterator[None]:
    """Around a call of ONNX Runtime, whose errors have no base class of their own."""
    try:
        yield
    except (UsageError, MemoryError, OSError):
        raise
    except Exception as error:
        raise also_a(type(error), f"{preface}{error}") from None


@functools.cache
def _class(kind: type) -> type[Exception]:
    if issubclass(UsageError, kind):
        return UsageError

    def reduce(error: Exception) -> object:
        return also_a, (kind, *error.args), vars(error)

    return type(kind.__name__, (UsageError, kind), {"__reduce__": reduce})
