"""Checking a job's settings, all before any time is spent, and starting its workers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from metasched.driver.reading import read_program
from metasched.driver.settings import Settings, WorkloadLike, discover
from metasched.driver.targeting import backend_and_arch, builder_of, make_builder, space_and_target
from metasched.driver.versions import versions
from metasched.errors import UsageError, unknown
from metasched.ir.program import Program
from metasched.ir.staging import Staged
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.trial import Candidate
from metasched.link.assembly import Assembly
from metasched.link.operator import OperatorAssembly
from metasched.manifests.default import default_space
from metasched.measure.backend import Backend
from metasched.measure.bench import Bench, time_limit
from metasched.measure.cluster import Cluster, ClusterAddress, WorkerSpec
from metasched.measure.kernel_cache import KernelCache
from metasched.plugins.registry import Registry
from metasched.search.proposer import Proposer
from metasched.space.space import Space
from metasched.workers.executor import Executor
from metasched.workers.forkserver import ForkServer
from metasched_runtime import host

T = TypeVar("T")

_COPIES_IN_A_CHECK = 6


@dataclass(frozen=True)
class Session:
    """An open job: a program, a space, a target and running workers. `open_session` makes one."""

    registry: Registry
    program: Program
    space: Space
    bench: Bench
    assembly: Assembly
    cluster: Cluster | None = None

    @property
    def target(self) -> Target:
        return self.bench.builder.target

    @property
    def executor(self) -> Executor[Bench]:
        """What runs jobs on a machine that has the target."""
        return self.cluster or self.bench

    @property
    def checked_on(self) -> Target:
        """Where an export is checked: on the target, or else on its check target here."""
        return self.target if self.cluster else self.bench.checker.target

    def proposer(self, workload: Workload, space: Space | None = None) -> Proposer:
        """What draws candidates for `workload`, by default from the session's space."""
        return Proposer(space or self.space, workload, self.target, self.bench.workers)

    def stage(self, workload: Workload, candidate: Candidate) -> Staged:
        """The scheduled program, as a back end takes it."""
        return self.bench.builder.stage(workload, candidate)

    def source(self, staged: Staged) -> str:
        """Its generated code. Unlike a build, this happens in the calling process."""
        return self.bench.builder.backend.source(staged, self.target)

    def with_assembly(self, job: Callable[[Assembly], T]) -> T:
        """Run `job` on the program's assembly, on a machine that has the target."""
        program = self.program
        return self.executor.call(partial(_on_assembly, job, program), time_limit(program))


def _assembly(bench: Bench, program: Program) -> Assembly:
    return (program.model.assembly if program.model else OperatorAssembly)(bench, program)


def _on_assembly(job: Callable[[Assembly], T], program: Program, bench: Bench) -> T:
    return job(_assembly(bench, program))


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
            builder = builder_of(registry, backend, remote.target)
        program = read_program(workload, settings, registry)
        if program.has_one_call and type(builder.backend).link is Backend.link:
            program = replace(program, tasks=program.tasks[-1:])  # That one serves every size.
        if settings.get("space") is None:
            dtypes = {x.dtype for task in program.tasks for x in task.workload.arguments}
            space = default_space(space.target, registry, dtypes)
        folder, is_model = settings.get("kernel_cache"), not program.has_one_call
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
        yield Session(registry, program, space, bench, _assembly(bench, program), remote)


def _connect(registry: Registry, address: ClusterAddress, spec: WorkerSpec) -> Cluster:
    scheme = address.url.rpartition("://")[0] or "tcp"
    return registry.get("cluster", scheme)(address, spec)


def require_memory(workload: Workload) -> None:
    needed, installed = _COPIES_IN_A_CHECK * workload.nbytes, host.memory()
    if needed > installed:
        raise UsageError(
            f"{workload.name} has {workload.nbytes / 2**30:.1f} GiB of tensors. Checking it needs "
            f"{_COPIES_IN_A_CHECK} times that, and this process may use "
            f"{installed / 2**30:.1f} GiB. Tune a smaller shape."
        )
