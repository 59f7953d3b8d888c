"""What the linker asks of a program: how its kernels are called, and whether the whole is right."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metasched.ir.calls import Entry
from metasched.ir.program import Program
from metasched.language.trial import Candidate, Failure
from metasched.measure.bench import Bench
from metasched.measure.measurer import Measurer, Verdict
from metasched_runtime.signature import Signature


@dataclass(frozen=True)
class Layout:
    """How one kernel for each task makes up an artifact."""

    kernels: Sequence[Signature]
    entries: Sequence[Entry]
    signatures: Sequence[Signature]
    """The artifact's."""
    files: Mapping[str, Path] = field(default_factory=dict)
    """Those that the entries need besides their code, such as packed weights."""
    labels: Sequence[str] = ()
    """For people: what each of a verdict's latencies is for."""


class Assembly(ABC):
    """A program on a bench. `lay_out`, `check` and `suspects` run where the device is."""

    def __init__(self, bench: Bench, program: Program) -> None:
        self.bench, self.program = bench, program
        self.workloads = [task.workload for task in program.tasks]

    @abstractmethod
    def lay_out(self, winners: Sequence[Candidate]) -> Layout | Failure: ...

    @abstractmethod
    def check(
        self,
        winners: Sequence[Candidate],
        layout: Layout,
        folders: Sequence[Path],
        seconds: float,
        measurer: Measurer | None,
    ) -> Verdict | Failure | None:
        """`folders` has what each of the bench's builders has linked.

        A whole of several calls is also timed for `seconds`, by `measurer` if that can.
        """

    def review(self, verdict: Verdict) -> list[str]:
        """The last part of the check, in the process that read the program. Gives its warnings.

        Raises `WrongResult`.
        """
        return []

    @abstractmethod
    def suspects(self, winners: Sequence[Candidate]) -> list[int]:
        """After a failure: the tasks for which another kernel might pass."""

    @abstractmethod
    def duration(self, latency: float, seconds: float, finalists: int) -> float:
        """How long it takes to link and check, on the generous side, if one run takes `latency`."""

    def replacements(
        self,
        session: Any,
        records: Sequence[Any],
        picks: Sequence[Any],
        measurer: Measurer | None,
        warnings: list[str],
    ) -> Mapping[int, Any]:
        """Another `Pick` for each task whose own does not suit the others'.

        It gets the `Session`, and each task's `Records` and `Pick`.
        """
        return {}

    def further_files(self) -> Mapping[str, bytes]:
        """Those of the artifact that do not depend on the kernels."""
        return {}
