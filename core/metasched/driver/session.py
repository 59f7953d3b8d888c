"""Checking a job's settings, all before any time is spent, and starting its workers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import psutil

from metasched.driver.reading import read_program
from metasched.driver.settings import Settings, WorkloadLike, discover
from metasched.driver.targeting import backend_and_arch, make_builder, space_and_target
from metasched.driver.versions import versions
from metasched.errors import UsageError, unknown
from metasched.ir.program import Program
from metasched.ir.staging import Staged
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.trial import Candidate
from metasched.link.linker import Linker
from metasched.link.model import ModelLinker
from metasched.link.operator import OperatorLinker
from metasched.measure.bench import Bench, time_limit
from metasched.measure.builder import Builder
from metasched.measure.cluster import Cluster, ClusterAddress, WorkerSpec
from metasched.measure.kernel_cache import KernelCache
from metasched.plugins.registry import Registry
from metasched.search.proposer import Proposer
from metasched.space.default import default_space
from metasched.space.space import Space
from metasched.workers.executor import Executor
from metasched.workers.forkserver import ForkServer
from metasched_runtime.signature import Array

T = TypeVar("T")

_COPIES_IN_A_CHECK = 6


@dataclass(frozen=True)
class Session:
    """An open job: a program, a space, a target and running workers. `open_session` makes one."""

    registry: Registry
    program: Program
    space: Space
    bench: Bench
    cluster: Cluster | None = None

    @property
    def target(self) -> Target:
        return self.bench.builder.target

    @property
    def executor(self) -> Executor[Bench]:
        """What runs jobs on a machine that has the target."""
        return self.cluster or self.bench

    @cached_property
    def linker(self) -> Linker:
        return _linker(self.bench, self.program)

    @property
    def workshop(self) -> Linker:
        """The released name of `linker`."""
        return self.linker

    @property
    def checked_on(self) -> Target:
        """Where an export is checked: on the target, or else on its check target here."""
        return self.target if self.cluster else self.bench.checker.target

    @property
    def compilers(self) -> int:
        """How many programs `on_device` can compile at once."""
        return self.executor.compilers

    def proposer(self, workload: Workload, space: Space | None = None) -> Proposer:
        """What draws candidates for `workload`, by default from the session's space."""
        return Proposer(space or self.space, workload, self.target, self.bench.workers)

    def stage(self, workload: Workload, candidate: Candidate) -> Staged:
        """The scheduled program, as a back end takes it."""
        return self.bench.builder.stage(workload, candidate)

    def source(self, staged: Staged) -> str:
        """Its generated code. Unlike a build, this happens in the calling process."""
        return self.bench.builder.backend.source(staged, self.target)

    def cases(self, workload: Workload) -> list[list[Array]]:
        """For each case of the result check, a value for every argument: outputs as expected."""
        return [case.load(workload.arguments) for case in self.bench.cases(workload)]

    def with_linker(self, job: Callable[[Linker], T]) -> T:
        """Run `job` on the program's linker, on a machine that has the target."""
        return self.executor.call(partial(_on_linker, job, self.program), time_limit(self.program))

    def on_device(self, job: Callable[["Session"], T]) -> T:
        """Run `job` where the target is: here, or with no space on a machine of the cluster."""
        if self.cluster is None:
            return job(self)
        return self.cluster.call(partial(_in_session, job, self.program), time_limit(self.program))


def _linker(bench: Bench, program: Program) -> Linker:
    return (OperatorLinker if program.model is None else ModelLinker)(bench, program)


def _on_linker(job: Callable[[Linker], T], program: Program, bench: Bench) -> T:
    return job(_linker(bench, program))


def _in_session(job: Callable[[Session], T], program: Program, bench: Bench) -> T:
    return job(Session(Registry(), program, Space("none", bench.builder.target.kind, ()), bench))


@contextlib.contextmanager
def open_session(
    workload: WorkloadLike,
    settings: Settings,
    *,
    compiles: bool = True,
    cluster: ClusterAddress | None = None,
) -> Iterator[Session]:
    """Check the settings, read the workload, and start the workers.

    With `compiles`, a missing compiler is reported now and not at the first build.
    With a `cluster`, the target is that of its machines, and this one needs no compiler.
    """
    for key in settings.keys() - Settings.__annotations__.keys():
        raise TypeError(unknown("argument", key, Settings.__annotations__))
    with ForkServer.shared() as server, contextlib.ExitStack() as stack:
        registry = discover(settings)
        (space, target), threads = space_and_target(registry, settings), settings.get("threads")
        remote = None
        if cluster is None:
            builder = make_builder(registry, target, threads)
        else:
            backend, _ = backend_and_arch(registry, target, threads)
            remote = _connect(registry, cluster, WorkerSpec(target, threads, versions(registry)))
            stack.callback(remote.close)
            builder = Builder.of(registry, backend, remote.target)
        program = read_program(workload, settings, registry)
        _require_repeats(program, builder)
        if settings.get("space") is None:
            dtypes = {x.dtype for task in program.tasks for x in task.workload.arguments}
            space = default_space(space.target, registry, dtypes)
        folder, is_model = settings.get("kernel_cache"), program.model is not None
        cache = KernelCache.open(Path(folder), versions(registry)) if folder else None
        bench = Bench(server, builder, is_for_model=is_model, host=registry.host, cache=cache)
        stack.callback(bench.close)
        if remote:
            remote.attach(bench)
        else:
            for task in program.tasks:
                require_memory(task.workload)
            if compiles:
                builder.backend.require_toolchain(builder.target)
        yield Session(registry, program, space, bench, remote)


def _connect(registry: Registry, address: ClusterAddress, spec: WorkerSpec) -> Cluster:
    scheme = address.url.rpartition("://")[0] or "tcp"
    return registry.get("cluster", scheme)(address, spec)


def _require_repeats(program: Program, builder: Builder) -> None:
    calls = (call for v in program.model.variants for call in v.calls) if program.model else ()
    if not builder.backend.repeats_steps and any(call.repeat for call in calls):
        raise UsageError(
            f"{program.name} has a recurrence, as an LSTM or a TopK does, and the "
            f"{builder.backend.name} back end cannot link those."
        )


def require_memory(workload: Workload) -> None:
    needed, installed = _COPIES_IN_A_CHECK * workload.nbytes, psutil.virtual_memory().total
    if needed > installed:
        raise UsageError(
            f"{workload.name} has {workload.nbytes / 2**30:.1f} GiB of tensors. Checking it needs "
            f"{_COPIES_IN_A_CHECK} times that, and this machine has {installed / 2**30:.1f} GiB. "
            "Tune a smaller shape."
        )
