"""A program: weighted workloads to tune, and the way to link their winners into one artifact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from metasched.ir.staging import Staged
from metasched.ir.workload import Workload


@dataclass(frozen=True)
class Task:
    workload: Workload
    weight: int = 1
    """How many times one run of the program calls it."""


@dataclass(frozen=True)
class Program:
    """What a workload reader gives."""

    tasks: tuple[Task, ...]
    whole: Workload
    """The same computation in one unscheduled function, to check the linked program against."""
    link: Callable[[Sequence[Staged]], Staged]
    """Joins the tasks' kernels, given in the tasks' order. It is pickled and run in a worker."""

    @classmethod
    def of(cls, workload: Workload) -> "Program":
        """An operator: a program of one task."""
        return cls((Task(workload),), workload, _only)

    @property
    def name(self) -> str:
        return self.whole.name


def _only(kernels: Sequence[Staged]) -> Staged:
    (kernel,) = kernels
    return kernel
