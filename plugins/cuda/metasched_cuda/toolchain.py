"""Run a compiler, and turn its failures into exceptions."""

import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

DEFAULT_TIMEOUT_S = 300.0


class CompilerNotFoundError(RuntimeError):
    """A compiler that is needed is not installed."""


class CompileError(RuntimeError):
    """A compiler refused the source or ran out of time."""


def run_compiler(
    command: Sequence[str | Path], directory: Path, timeout_s: float = DEFAULT_TIMEOUT_S
) -> str:
    """Run `command` in `directory`, which also takes its temporary files, and return its output."""
    name = Path(command[0]).name
    with subprocess.Popen(
        command,
        cwd=directory,
        env={**os.environ, "TMPDIR": str(directory)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            raise CompileError(f"{name} did not finish in {timeout_s:g} s") from None
        finally:
            # A compiler driver does its work in children, which would outlive it.
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != 0:
        raise CompileError(f"{name} failed:\n{output}")
    return output
