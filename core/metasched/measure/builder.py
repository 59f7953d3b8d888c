"""Turning a trace into files that can be run, and calling those on a full set of arguments."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tvm import tirx

from metasched.ir.staging import Lowering, Staged, stage
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.primitives import Intrinsics, replay
from metasched.language.trial import Candidate
from metasched.measure.backend import Backend, Executable
from metasched_runtime.signature import Array, Signature


@dataclass(frozen=True)
class Built:
    """What a back end has built, in a folder."""

    folder: Path
    signature: Signature
    error: float = 0.0
    """The relative error that the program's rewrites declared."""
    seconds: float = 0.0
    """How long the back end took."""

    @property
    def files(self) -> dict[str, Path]:
        return files_in(self.folder)

    def digest(self) -> bytes:
        """Equal for builds that are the same code."""
        return hashlib.sha256(b"".join(path.read_bytes() for path in self.files.values())).digest()


@dataclass(frozen=True)
class Builder:
    """A back end and a target. Its methods can crash or hang, so they belong in workers."""

    backend: Backend
    target: Target
    intrinsics: Intrinsics = field(default_factory=dict)
    lowerings: tuple[Lowering, ...] = ()

    def stage(self, workload: Workload, candidate: Candidate) -> Staged:
        return self._staged(workload, replay(workload.func, candidate.trace, self.intrinsics))

    def _staged(self, workload: Workload, func: tirx.PrimFunc) -> Staged:
        return replace(stage(workload, func), lowerings=self.lowerings)

    def source(self, workload: Workload, candidate: Candidate) -> str:
        return self.backend.source(self.stage(workload, candidate), self.target)

    def build(self, workload: Workload, candidate: Candidate, folder: Path) -> Built:
        """For a trial, whose arguments are metasched's own."""
        trace = candidate.trace  # It is decoded anew each time.
        staged = self._staged(workload, replay(workload.func, trace, self.intrinsics))
        return self._write(replace(staged, is_trusting=True), folder, trace.error)

    def compile(self, workload: Workload, func: tirx.PrimFunc, folder: Path) -> Built:
        return self._write(self._staged(workload, func), folder)

    def _write(self, staged: Staged, folder: Path, error: float = 0.0) -> Built:
        folder.mkdir(parents=True)
        start = time.monotonic()
        self.backend.build(staged, self.target, folder)
        return Built(folder, staged.signature, error, time.monotonic() - start)

    def open(self, built: Built) -> Executable:
        return self.backend.open(built.files, built.signature, asdict(self.target))


def files_in(folder: Path) -> dict[str, Path]:
    """By their names."""
    return {path.name: path for path in sorted(folder.iterdir())}


def bind(
    executable: Executable, signature: Signature, values: Sequence[Array]
) -> tuple[Callable[..., object], list[Any]]:
    """Prepare the constants among `values`. Returns `run`, and the others as it takes them."""
    pairs = list(zip(signature.arguments, values, strict=True))
    run = executable.prepare_for_check([value for a, value in pairs if a.kind == "constant"])
    return run, [
        value.item() if argument.is_scalar else executable.adapt(value)
        for kind in ("input", "output")
        for argument, value in pairs
        if argument.kind == kind
    ]
