"""Workloads from the user's own Python file, such as `ops.py:my_op`."""

import contextlib
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tvm import ir, tirx

from metasched import UsageError, Workload, unknown
from metasched.backends import Program, Reader

_FORM = re.compile(r"(.+\.py)(?::(\w*))?")


class ScriptReader(Reader):
    name = "script"
    example = "ops.py:my_op"
    is_fallback = True

    def accepts(self, spec: str) -> bool:
        return _FORM.fullmatch(spec) is not None

    def read(self, spec: str, constants: tuple[str, ...]) -> Program:
        with _running(spec) as definition:
            if callable(definition) and not isinstance(definition, tirx.PrimFunc | ir.IRModule):
                definition = _called(definition, spec)
        return Program.of(Workload.of(definition, name=spec, constants=constants))

    def model_of(self, spec: str) -> object:
        with _running(spec) as definition:
            return definition


@contextlib.contextmanager
def _running(spec: str) -> Iterator[Any]:
    """Gives the definition. What the user's code raises meanwhile names its line."""
    match = _FORM.fullmatch(spec)
    assert match is not None
    path, name = Path(match[1]), match[2]
    if not path.is_file():
        raise UsageError(f"there is no file {path}.")
    if not name:
        raise UsageError(f"say which definition in {path} to tune: {path}:NAME")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Results alone go to stdout.
            namespace = runpy.run_path(str(path), run_name="__metasched_workload__")
            if name not in namespace:
                public = [key for key in namespace if not key.startswith("_")]
                raise UsageError(f"{path}: {unknown('definition', name, public)}")
            yield namespace[name]
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{_origin(path, error)}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def _called(maker: Callable[..., Any], spec: str) -> Any:
    try:
        inspect.signature(getattr(maker, "forward", maker)).bind()
    except TypeError as error:
        raise UsageError(
            f"{spec} is {error}. For a PyTorch function, give --sample-inputs. "
            "One that makes TE tensors takes no arguments."
        ) from None
    return maker()


def _origin(path: Path, error: BaseException) -> str:
    """The last line of the user's file that was running."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}"
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    return f"{path}:{lines[-1]}" if lines else str(path)
