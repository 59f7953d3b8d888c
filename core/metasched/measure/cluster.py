"""What a cluster provides: a measurer whose devices are on other machines."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from metasched.errors import UsageError
from metasched.ir.program import Program
from metasched.language.trial import Candidate, Failure
from metasched.measure.bench import Bench, time_limit
from metasched.measure.measurer import LocalMeasurer, Measurer
from metasched.space.space import Space
from metasched.workers.executor import Executor, Workers


@dataclass(frozen=True)
class ClusterAddress:
    """Where a cluster is, as `--cluster` gives it."""

    url: str
    allow_unencrypted: bool = False
    """Without it, a connection that leaves this machine must be encrypted."""

    @classmethod
    def of(cls, url: str | None, allow_unencrypted: bool) -> "ClusterAddress | None":
        if url is not None and not isinstance(url, str):
            raise UsageError(
                f"the cluster must be an address such as tls://HOST:8786, not {url!r}."
            )
        return None if url is None else cls(url, allow_unencrypted)


@dataclass(frozen=True)
class WorkerSpec:
    """What a tuner asks of a cluster's machines. Each reads it as if it had been typed there."""

    target: str | None
    threads: int | None
    versions: Mapping[str, str]
    """Of all that decides which code a trace becomes. The machines must have the same."""


class Cluster(Measurer, Executor[Bench]):
    """Its target is that of its machines, each of which runs a `RemoteWorker`."""

    is_remote = True
    trials: Counter[str]
    """How many outcomes each worker has given."""

    @property
    @abstractmethod
    def warnings(self) -> list[str]:
        """Of workers that were left out, lost or noisy."""

    @abstractmethod
    def attach(self, bench: Bench) -> None:
        """Called before any work, with the tuner's own bench for the cluster's target."""

    def drawing_workers(self, space: Space) -> Workers | None:
        """What draws a search's candidates, exactly as the tuner's own workers would, or None."""
        return None

    @property
    def large_turn(self) -> int:
        """How many candidates to propose at once, if their draws wait for round trips. Else 0."""
        return 0

    def race_tasks(
        self, program: Program, finalists: Sequence[Sequence[Candidate]], seconds: float
    ) -> list[list[float | Failure]] | Failure:
        if program.has_one_call:
            return super().race_tasks(program, finalists, seconds)
        return self.call(partial(_race_tasks, program, finalists, seconds), time_limit(program))


def _race_tasks(
    program: Program, finalists: Sequence[Sequence[Candidate]], seconds: float, bench: Bench
) -> list[list[float | Failure]] | Failure:
    return LocalMeasurer(bench).race_tasks(program, finalists, seconds)


ClusterFactory = Callable[[ClusterAddress, WorkerSpec], Cluster]
"""Connects. Raises `UsageError` at once unless some machines fit, and all of those are alike."""
