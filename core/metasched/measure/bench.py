"""This machine as a place to build, check and time kernels."""

import contextlib
import dataclasses
import itertools
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from metasched.errors import UsageError
from metasched.ir.program import Program
from metasched.ir.workload import Workload
from metasched.language.trial import Candidate, Failure, all_or_failure
from metasched.measure import jobs
from metasched.measure.backend import Backend
from metasched.measure.builder import Builder, Built
from metasched.measure.kernel_cache import KernelCache
from metasched.measure.reference import STYLES, Case, make_cases
from metasched.workers.deadline import Deadline
from metasched.workers.executor import Executor
from metasched.workers.forkserver import ForkServer
from metasched.workers.pool import Limits, Pool
from metasched_runtime.host import memory

T = TypeVar("T")

_log = logging.getLogger(__name__)

MAX_WORKERS = 8
COMPILING = Limits(seconds=30, on_error="compile")
"""The limits for a job that compiles, to pass to `Bench.workers.map`."""
RUN_SECONDS = 3.0
"""What any run is allowed, beyond what its size calls for."""

_USUAL_COMPILE_SECONDS = 0.2
_SLOWEST_FLOPS = 5e7
_SLOWEST_BYTES = 2e7
_DEVICE_FLOPS = 3e10
_COPIES = 16
"""Of a workload's tensors, that its check may hold."""


class Bench(Executor["Bench"]):
    """A pool that compiles on every core, and a worker that runs kernels while that is idle."""

    def __init__(
        self,
        server: ForkServer,
        builder: Builder,
        *,
        host: Backend,
        is_for_model: bool = False,
        cache: KernelCache | None = None,
    ) -> None:
        """`host` is the back end for this machine's processor, which computes expected outputs."""
        self.builder = builder
        self.is_for_model = is_for_model
        self._cache = cache
        self._host = host
        self.cores = self._host.cores()
        self.compilers = min(self.cores, MAX_WORKERS)
        self.workers = Pool(server, self.compilers)
        self.kept: dict[tuple[str, bytes], Built | Failure] = {}
        """By workload and trace, what `build_once` need not compile."""
        self._checks: dict[Built, Failure | None] = {}
        self._compile_seconds: dict[str, float] = {}
        self._runner = Pool(server, 1)
        self._last_run: Workload | None = None
        self._scratch = Path(tempfile.mkdtemp(dir=server.scratch))
        self._folders = (self._scratch / str(number) for number in itertools.count())
        self._cases: dict[str, list[list[Case]] | Failure] = {}
        self._workspace_bytes = 0

    def close(self) -> None:
        self.end_workers()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def end_workers(self) -> None:
        """Let go of the device, which may admit one process at a time. Later jobs start anew."""
        self.workers.close()
        self._runner.close()

    def call(self, job: Callable[["Bench"], T], seconds: float) -> T:
        return job(self)

    @property
    def checker(self) -> Builder:
        """What checks are built with: the target if it runs here, or else its check target."""
        backend, target = self.builder.backend, self.builder.target
        if backend.why_cannot_run(target) is None:
            return self.builder
        return dataclasses.replace(self.builder, target=backend.check_target(target))

    @property
    def builders(self) -> list[Builder]:
        """The target's, and after it the checker if that is another."""
        checker = self.checker
        return [self.builder] if checker is self.builder else [self.builder, checker]

    def new_folder(self) -> Path:
        """A path never used before: the dynamic loader remembers libraries by their paths."""
        return next(self._folders)

    def build(
        self,
        work: Sequence[tuple[Workload, Candidate]],
        deadline: Deadline,
        builder: Builder | None = None,
    ) -> dict[int, Built | Failure]:
        """By position, those that were compiled before the deadline."""
        build = (builder or self.builder).build
        builds = [partial(build, *item, self.new_folder()) for item in work]
        results = dict(sorted(self.workers.completed(builds, COMPILING, deadline)))
        for position, built in results.items():
            if isinstance(built, Built):
                self.note_compile(work[position][0], built.seconds)
        return results

    def build_once(self, work: Sequence[tuple[Workload, Candidate]]) -> list[Built | Failure]:
        """Kernels that run here, which are kept for the rest of the run."""
        keys = [(workload.key, candidate.packed_trace) for workload, candidate in work]
        for key, item in zip(keys, work, strict=True):
            if self._cache and key not in self.kept:
                target, copy = self.checker.target, self.new_folder()
                if built := self._cache.get(*item, target, copy):
                    self.kept[key] = built
        if new := {key: item for key, item in zip(keys, work, strict=True) if key not in self.kept}:
            if len(new) > 1:
                _log.info("compiling %d kernels", len(new))
            builds = self.build(list(new.values()), Deadline(), self.checker)
            self.kept.update(zip(new, builds.values(), strict=True))
        return [self.kept[key] for key in keys]

    def remember(self, work: Sequence[tuple[Workload, Candidate]]) -> None:
        """Put what `build_once` made of them in the cache, now that they have passed a check."""
        for workload, candidate in work:
            built = self.kept.get((workload.key, candidate.packed_trace))
            if self._cache and isinstance(built, Built):
                self._cache.put(workload, candidate, self.checker.target, built)

    def note_compile(self, workload: Workload, seconds: float) -> None:
        mean = self._compile_seconds.get(workload.key, seconds)
        self._compile_seconds[workload.key] = mean + (seconds - mean) / 4

    def compile_seconds(self, workload: Workload) -> float:
        """A running mean of how long one of its candidates takes to build."""
        return self._compile_seconds.get(workload.key, _USUAL_COMPILE_SECONDS)

    def check(self, workload: Workload, built: Built) -> Failure | None:
        """Check what `checker` built against the unscheduled program."""
        job = partial(jobs.check, self.checker, workload, self.cases(workload), built)
        limits = self._limits(workload, 20 * self.patience(workload))
        return self._runner_for(workload).run(job, limits)

    def check_once(self, workload: Workload, built: Built) -> Failure | None:
        if built not in self._checks:
            self._checks[built] = self.check(workload, built)
        return self._checks[built]

    def failing(self, work: Sequence[tuple[Workload, Candidate]]) -> list[int]:
        """The positions of those that do not compile, or else of those that are wrong alone."""
        if self.checker is not self.builder:
            builds = self.build(work, Deadline())
            if failed := [n for n, built in builds.items() if isinstance(built, Failure)]:
                return failed
        failed = []
        for n, built in enumerate(self.build_once(work)):
            _log.info("looking for the fault: kernel %d of %d", n + 1, len(work))
            with contextlib.suppress(UsageError):  # One that gives only NaN has no check alone.
                if isinstance(built, Failure) or self.check_once(work[n][0], built):
                    failed.append(n)
        return failed

    def trial(
        self, workload: Workload, built: Built, rival: float, seconds: float, deadline: Deadline
    ) -> float | Failure | None:
        """Check and time one kernel. None if the deadline came first."""
        try:
            job = partial(jobs.trial, self.builder, workload, self.cases(workload), built, rival)
        except UsageError as error:
            if not self.is_for_model:
                raise
            return Failure("rejected", str(error))  # It keeps its default, checked in the whole.
        limits = self._limits(workload, seconds)
        return dict(self._runner_for(workload).completed([job], limits, deadline)).get(0)

    def race(
        self, workload: Workload, finalists: Sequence[Built], seconds: float
    ) -> list[float | Failure] | Failure:
        job = partial(jobs.race, self.builder, workload, self.cases(workload), finalists, seconds)
        patience = seconds + len(finalists) * self.patience(workload)
        return self._runner_for(workload).run(job, self._limits(workload, patience))

    def patience(self, workload: Workload, rival: float = math.inf) -> float:
        """How long a kernel may take over its check and timing before it counts as hung."""
        return _patience(workload, rival)

    def longest(self, workload: Workload) -> float:
        """What the limits of one trial come to, with those of the reference that it may need."""
        startup = self.builder.backend.startup_seconds
        return 3 * (COMPILING.seconds + startup) + 9 * self.patience(workload)

    def runtime_bytes(self, *workloads: Workload) -> int:
        """What running kernels may take, besides their tensors.

        Each thread may pack operands into a workspace of its own, and keeps that for later kernels.
        """
        self._workspace_bytes = max([self._workspace_bytes, *(w.nbytes for w in workloads)])
        workspaces = self.builder.target.threads * self._workspace_bytes
        return self.builder.backend.runtime_bytes + min(workspaces, memory())

    def cases(self, workload: Workload) -> tuple[Case, ...]:
        """Inputs and expected outputs, computed at first use."""
        if workload.key not in self._cases:
            self._cases[workload.key] = self._make_cases(workload)
        found = self._cases[workload.key]
        if isinstance(found, Failure):
            raise UsageError(f"{workload.name} fails before any tuning: {_explain(found)}")
        return tuple(itertools.chain.from_iterable(found))

    def _make_cases(self, workload: Workload) -> list[list[Case]] | Failure:
        builder, pool = Builder(self._host, self._host.target(None, None)), self.workers
        if self._is_for_device(workload):
            builder, pool = self.builder, self._runner_for(workload)
        draws = [
            partial(make_cases, workload, builder, n, self.new_folder()) for n in range(len(STYLES))
        ]
        limits = self._limits(workload, COMPILING.seconds + 4 * self.patience(workload))
        return all_or_failure(pool.map(draws, Limits(limits.seconds, limits.memory, "compile")))

    def _is_for_device(self, workload: Workload) -> bool:
        """The processor is preferred, since it shares no compiler with the device's kernels."""
        backend, target = self.builder.backend, self.builder.target
        is_heavy = workload.flops > _DEVICE_FLOPS and self.checker is self.builder
        return is_heavy and backend.plain_program(workload, target) is not None

    def _runner_for(self, workload: Workload) -> Pool:
        """A runner keeps the last workload's arrays, which count against the next one's limit."""
        last, self._last_run = self._last_run, workload
        if last and last.key != workload.key and _COPIES * last.nbytes > Limits.memory // 2:
            self._runner.close()
        return self._runner

    def _limits(self, workload: Workload, seconds: float) -> Limits:
        memory = Limits.memory + _COPIES * workload.nbytes + self.runtime_bytes(workload)
        return Limits(seconds + self.builder.backend.startup_seconds, memory, is_alone=True)


def time_limit(program: Program) -> float:
    """How long a job on the whole program may take on another machine, before it counts as hung."""
    return 4 * sum(
        t.weight * (5 * COMPILING.seconds + 9 * _patience(t.workload)) for t in program.tasks
    )


def _patience(workload: Workload, rival: float = math.inf) -> float:
    computing = min(workload.flops / _SLOWEST_FLOPS, 60 * rival)
    cases = len(workload.timed_on) + len(workload.checked_on)
    return RUN_SECONDS + cases * (computing + workload.nbytes / _SLOWEST_BYTES)


def _explain(failure: Failure) -> str:
    if "SIGSEGV" in failure.detail:
        return "it reads or writes outside a tensor. Check the range of each index."
    return failure.detail
