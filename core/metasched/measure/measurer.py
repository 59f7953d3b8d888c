"""What a measurer provides, and the one that uses this machine."""

import math
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from metasched.errors import UsageError
from metasched.ir.program import Program
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.trial import Candidate, Failure
from metasched.measure.bench import Bench
from metasched.measure.builder import Built
from metasched.workers.deadline import Deadline

_KEPT_BUILDS = 8


@dataclass(frozen=True, eq=False)
class Request:
    """A candidate that the search asks a measurer to check and time."""

    workload: Workload
    candidate: Candidate
    rival: float = math.inf
    """The best latency so far. A clear loser to it need not be timed with care."""
    seconds: float | None = None
    """How long its check and timing may take, where that is not left to the measurer."""


@dataclass(frozen=True)
class Measurement:
    """What came of a request: a latency in seconds, or a failure."""

    outcome: float | Failure
    code: bytes | None = None
    """Equal for candidates that compiled to the same. None for one that did not compile."""
    compile_seconds: float | None = None


@dataclass(frozen=True)
class Verdict:
    """How a linked model compares with its source framework, and how fast it is."""

    error: float
    """The largest difference from the source framework, as a share of the output's range."""
    cosine: float
    """The least cosine similarity of an output to the source framework's."""
    latencies: list[float]
    """Of each shipped variant. Empty if it was not timed."""
    doubts: Sequence[Any] = ()
    """The model has passed only once `Assembly.review` has accepted these."""


class Measurer(ABC):
    """Gives a candidate's latency, and only once its output has passed the result check.

    Requests are submitted and collected apart, so a remote measurer can work while the search does.
    """

    target: Target
    """What is measured. Records are stored under it."""

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many requests to keep submitted."""

    @abstractmethod
    def submit(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def collect(self, deadline: Deadline) -> Iterator[tuple[Request, float | Failure]]:
        """Outcomes as they come, until it is time for more requests: at least one.

        Once the deadline has passed, it gives those that are ready and drops the rest.
        """

    @abstractmethod
    def race(
        self, workload: Workload, finalists: Sequence[Candidate], seconds: float
    ) -> list[float | Failure]:
        """Time `finalists` again, in turns on one device, for about `seconds`."""

    def race_tasks(
        self, program: Program, finalists: Sequence[Sequence[Candidate]], seconds: float
    ) -> list[list[float | Failure]] | Failure:
        """The final: time each task's finalists, for about `seconds` in all.

        A task that was not timed gets an empty list. A `Failure` of the whole names no kernel.
        A model's kernels are best timed inside it. By default, each task with a choice races alone.
        """
        raced = [
            n
            for n, own in enumerate(finalists)
            if len(own) > 1 or program.has_one_call or len(finalists) == 1
        ]
        outcomes: list[list[float | Failure]] = [[] for _ in finalists]
        for n in raced:
            outcomes[n] += self.race(program.tasks[n].workload, finalists[n], seconds / len(raced))
        return outcomes

    def measure_linked(
        self, program: Program, files: Mapping[str, Path], seconds: float
    ) -> Verdict | Failure | None:
        """Check the files of a linked model on its examples, and time them for about `seconds`.

        None leaves this to the tuner's own machine.
        """
        return None

    def code_of(self, request: Request) -> bytes | None:
        """For one that has been collected: equal for those that compiled to the same, if known."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the measurer holds."""


MeasurerFactory = Callable[[Bench], Measurer]
"""Gets the local bench, which knows the target that was asked for. Raises `UsageError`."""


class LocalMeasurer(Measurer):
    """Compiles a batch on all cores, then times it in quiet."""

    def __init__(self, bench: Bench, *, may_share_cores: bool = False) -> None:
        """With more threads than cores, timings can be reported but are no use to a search."""
        self.target = target = bench.builder.target
        if reason := bench.builder.backend.why_cannot_run(target):
            raise UsageError(
                f"cannot tune for {target} here: {reason}. "
                "'metasched sample' and 'metasched build' work without the device."
            )
        if target.threads > bench.cores and not may_share_cores:
            raise UsageError(
                f"--threads {target.threads}: this process may use only {bench.cores} cores."
            )
        self._bench = bench
        self._pending: list[Request] = []
        self._latencies: dict[tuple[str, bytes], float] = {}
        """By workload and code. Different schedules often compile to the same."""
        self._codes: WeakKeyDictionary[Request, bytes] = WeakKeyDictionary()
        self._kept: defaultdict[str, dict[bytes, float]] = defaultdict(dict)
        """By workload and trace, the latencies of the builds that are kept for a final."""

    @property
    def capacity(self) -> int:
        return max(8, 2 * self._bench.workers.size)

    def submit(self, requests: Sequence[Request]) -> None:
        self._pending += requests

    def collect(self, deadline: Deadline) -> Iterator[tuple[Request, float | Failure]]:
        requests, self._pending = self._pending, []
        for position, measurement in self.measure(requests, deadline):
            yield requests[position], measurement.outcome

    def code_of(self, request: Request) -> bytes | None:
        return self._codes.get(request)

    def measure(
        self, requests: Sequence[Request], deadline: Deadline
    ) -> Iterator[tuple[int, Measurement]]:
        """Each one's position and result as it finishes. At the deadline the rest are dropped."""
        builds = self._bench.build([(r.workload, r.candidate) for r in requests], deadline)
        for position, built in builds.items():
            if isinstance(built, Failure):
                yield position, Measurement(built)
                continue
            digest = self._codes[requests[position]] = built.digest()
            if (outcome := self._try(requests[position], built, digest, deadline)) is not None:
                yield position, Measurement(outcome, digest, built.seconds)

    def _try(
        self, request: Request, built: Built, digest: bytes, deadline: Deadline
    ) -> float | Failure | None:
        workload, rival = request.workload, request.rival
        code = workload.key, digest
        if code in self._latencies:
            shutil.rmtree(built.folder)
            return self._latencies[code]
        seconds = request.seconds or self._bench.patience(workload, rival)
        outcome = self._bench.trial(workload, built, rival, seconds, deadline)
        if not isinstance(outcome, float):
            shutil.rmtree(built.folder)
            return outcome
        self._latencies[code] = outcome
        self._keep(request, built, outcome)
        return outcome

    def _keep(self, request: Request, built: Built, latency: float) -> None:
        key, trace = request.workload.key, request.candidate.packed_trace
        kept = self._kept[key]
        kept[trace], self._bench.kept[key, trace] = latency, built
        if len(kept) > _KEPT_BUILDS:
            del kept[slowest := max(kept, key=kept.__getitem__)]
            if isinstance(dropped := self._bench.kept.pop((key, slowest), None), Built):
                shutil.rmtree(dropped.folder)

    def race_tasks(
        self, program: Program, finalists: Sequence[Sequence[Candidate]], seconds: float
    ) -> list[list[float | Failure]] | Failure:
        if program.model is None:
            return super().race_tasks(program, finalists, seconds)
        return program.model.race(self._bench, program, finalists, seconds)

    def race(
        self, workload: Workload, finalists: Sequence[Candidate], seconds: float
    ) -> list[float | Failure]:
        builds = self._bench.build_once([(workload, candidate) for candidate in finalists])
        runnable = [built for built in builds if isinstance(built, Built)]
        times = iter(self._race(workload, runnable, seconds))
        return [built if isinstance(built, Failure) else next(times) for built in builds]

    def _race(
        self, workload: Workload, builds: list[Built], seconds: float
    ) -> Sequence[float | Failure]:
        outcome = self._bench.race(workload, builds, seconds) if builds else []
        if not isinstance(outcome, Failure):
            return outcome
        if len(builds) == 1:
            return [outcome]
        share = seconds / len(builds)  # One crashed or hung. Alone, each shows whether it was.
        return [self._race(workload, [built], share)[0] for built in builds]
