"""Checking a job's settings, all before any time is spent, and starting its workers."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias, TypedDict, TypeVar

import psutil
from tvm import te, tirx

from metasched.driver.model_options import model_options
from metasched.driver.versions import versions
from metasched.errors import UsageError, unknown
from metasched.ir.program import Program
from metasched.ir.signature import Array
from metasched.ir.staging import Staged
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.trial import Candidate
from metasched.measure.bench import Bench
from metasched.measure.builder import Builder
from metasched.measure.cluster import Cluster, ClusterAddress, Order
from metasched.measure.forkserver import ForkServer
from metasched.measure.workshop import Workshop
from metasched.plugins.backend import Backend
from metasched.plugins.reader import ModelReader, Precision, Reader
from metasched.plugins.registry import Registry
from metasched.search.proposer import Proposer
from metasched.space.resolve import SpaceLike, default_space, load_space
from metasched.space.space import Space

T = TypeVar("T")
PathLike = str | os.PathLike[str]
WorkloadLike: TypeAlias = PathLike | Program | Workload | tirx.PrimFunc | Sequence[te.Tensor]

_COPIES_IN_A_CHECK = 6


class Settings(TypedDict, total=False):
    """The options that `tune`, `build` and `sample` share."""

    space: SpaceLike | None
    """A name, a manifest, a `Space`, or a function that schedules. By default, the target's."""
    target: str | None
    """`host`, `cpu:MCPU`, or a plugin's, such as `cuda:sm_90`."""
    threads: int | None
    """By default, the cores that this process may use."""
    constants: Iterable[str]
    """The names of the inputs that are constant, and may be packed ahead of time."""
    inputs: Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
    """For a model's inputs: a shape, or several to build it for."""
    sample_inputs: PathLike | Mapping[str, Array] | None
    """What to check a model on: arrays by name, or an .npz file of them."""
    precision: Precision
    """With `bf16`, a model's contractions take bfloat16 operands. By default `fp32`."""
    plugins: Iterable[PathLike]
    """Python files to load as plugins. With no `space`, their rules join the default one."""
    disable_plugins: Iterable[str]


@dataclass(frozen=True)
class Session:
    registry: Registry
    program: Program
    space: Space
    bench: Bench
    cluster: Cluster | None = None

    @property
    def target(self) -> Target:
        return self.bench.builder.target

    @cached_property
    def workshop(self) -> Workshop:
        """For a model."""
        return Workshop(self.bench, self.program)

    @property
    def checked_on(self) -> Target:
        """Where an export is checked: on the target, or else on its stand-in here."""
        return self.target if self.cluster else self.bench.checker.target

    @property
    def compilers(self) -> int:
        """How many programs `on_device` can compile at once."""
        return self.cluster.compilers if self.cluster else self.bench.workers.size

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

    def on_device(self, job: Callable[["Session"], T]) -> T:
        """Run `job` where the target is: here, or with no space on a machine of the cluster."""
        if self.cluster is None:
            return job(self)
        seconds = 4 * sum(t.weight * self.bench.longest(t.workload) for t in self.program.tasks)
        return self.cluster.call(partial(_in_session, job, self.program), seconds)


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
    """With `compiles`, a missing compiler is reported now and not at the first build.

    With a `cluster`, the target is that of its machines, and this one needs no compiler.
    """
    for key in settings.keys() - Settings.__annotations__.keys():
        raise TypeError(unknown("argument", key, Settings.__annotations__))
    with ForkServer.shared() as server, contextlib.ExitStack() as stack:
        registry = discover(settings)
        (space, target), threads = _space_and_target(registry, settings), settings.get("threads")
        remote = None
        if cluster is None:
            builder = make_builder(registry, target, threads)
        else:
            backend, _ = _backend_and_arch(registry, target, threads)
            remote = _connect(registry, cluster, Order(target, threads, versions(registry)))
            stack.callback(remote.close)
            builder = Builder(backend, remote.target, registry.all("intrinsic"))
        program = read_program(workload, settings, registry)
        bench = Bench(server, builder, is_for_model=program.model is not None)
        stack.callback(bench.close)
        if remote:
            remote.attach(bench)
        else:
            for task in program.tasks:
                require_memory(task.workload)
            if compiles:
                builder.backend.require_toolchain(builder.target)
        yield Session(registry, program, space, bench, remote)


def _connect(registry: Registry, address: ClusterAddress, order: Order) -> Cluster:
    scheme = address.url.rpartition("://")[0] or "tcp"
    if not registry.all("cluster"):
        registry.require("dask")
    return registry.get("cluster", scheme)(address, order)


def discover(settings: Settings) -> Registry:
    return Registry.discover(settings.get("disable_plugins", ()), settings.get("plugins", ()))


def read_program(workload: WorkloadLike, settings: Settings, registry: Registry) -> Program:
    constants = settings.get("constants", ())
    names = (constants,) if isinstance(constants, str) else tuple(constants)
    shapes, samples = settings.get("inputs") or {}, settings.get("sample_inputs")
    options = model_options(shapes, samples, settings.get("precision", "fp32"))
    if isinstance(workload, os.PathLike):
        workload = os.fspath(workload)
    reader = _reader(workload, registry) if isinstance(workload, str) else None
    if isinstance(reader, ModelReader) and not names:
        return reader.read_model(str(workload), options)
    if reader is not None:
        program = reader.read(str(workload), names)
    elif isinstance(workload, Program):
        program = workload
    elif isinstance(workload, Workload):
        program = Program.of(workload.with_constants(names))
    else:
        program = Program.of(Workload.of(workload, constants=names))
    if shapes or samples is not None:
        raise UsageError(f"--input and --sample-inputs are for model files, not {program.name}.")
    if options.precision != "fp32":
        raise UsageError(
            f"--precision is for model files, not {program.name}. An operator's types are its "
            "own, as in matmul:m=1024,n=1024,k=1024,dtype=bfloat16."
        )
    return program


def _reader(spec: str, registry: Registry) -> Reader:
    # Plugins come before the built-in readers, of which the catalogue's accepts near misses too.
    plugins = sorted(registry.plugins, key=lambda plugin: plugin.name == "builtin")
    readers: list[Reader] = [r for p in plugins for r in p.provides.get("reader", {}).values()]
    for reader in sorted(readers, key=lambda reader: reader.name == "catalogue"):
        if reader.accepts(spec):
            return reader
    forms = ", ".join(reader.example for reader in readers)
    raise UsageError(f"cannot read the workload '{spec}'. Write it like one of: {forms}")


def make_builder(registry: Registry, target: str | None, threads: int | None) -> Builder:
    backend, arch = _backend_and_arch(registry, target, threads)
    return Builder(backend, backend.target(arch, threads), registry.all("intrinsic"))


def _backend_and_arch(
    registry: Registry, target: str | None, threads: int | None
) -> tuple[Backend, str | None]:
    kind, _, arch = ("cpu" if target in (None, "host") else str(target)).partition(":")
    if kind not in registry.all("back end"):
        forms = ", ".join(f"{name}:ARCH" for name in registry.all("back end"))
        raise UsageError(f"--target: unknown target '{target}'. Write one of: host, {forms}.")
    if threads is not None and threads < 1:
        raise UsageError(f"--threads must be 1 or more, not {threads}.")
    return registry.get("back end", kind), arch or None


def _space_and_target(registry: Registry, settings: Settings) -> tuple[Space, str | None]:
    """Where only one of the two is given, the other follows it."""
    chosen, target = settings.get("space"), settings.get("target")
    if chosen is None or callable(chosen):
        kind = _backend_and_arch(registry, target, None)[0].name
        space = load_space(chosen, registry, kind) if chosen else default_space(kind, registry)
        return space, target
    space = load_space(chosen, registry)
    target = target or space.target
    if space.target != _backend_and_arch(registry, target, None)[0].name:
        raise UsageError(
            f"the space '{space.name}' is for {space.target} targets, and the target is "
            f"{target}. Change --space or --target."
        )
    return space, target


def require_memory(workload: Workload) -> None:
    needed, installed = _COPIES_IN_A_CHECK * workload.nbytes, psutil.virtual_memory().total
    if needed > installed:
        raise UsageError(
            f"{workload.name} has {workload.nbytes / 2**30:.1f} GiB of tensors. Checking it needs "
            f"{_COPIES_IN_A_CHECK} times that, and this machine has {installed / 2**30:.1f} GiB. "
            "Tune a smaller shape."
        )
