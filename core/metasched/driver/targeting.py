"""From `--target` and `--space` to a builder and a space."""

from metasched.driver.settings import Settings
from metasched.errors import UsageError
from metasched.ir.target import Target
from metasched.manifests.default import default_space
from metasched.manifests.resolve import load_space, target_kind
from metasched.measure.backend import Backend
from metasched.measure.builder import Builder
from metasched.plugins.registry import Registry
from metasched.space.space import Space


def resolve_target(registry: Registry, target: str | None, threads: int | None = None) -> Target:
    """What `--target` and `--threads` stand for. Raises `UsageError`."""
    return make_builder(registry, target, threads).target


def make_builder(registry: Registry, target: str | None, threads: int | None) -> Builder:
    """What compiles for `--target` and `--threads`, in this process. Raises `UsageError`."""
    backend, arch = backend_and_arch(registry, target, threads)
    return builder_of(registry, backend, backend.target(arch, threads))


def builder_of(registry: Registry, backend: Backend, target: Target) -> Builder:
    """With the plugins' intrinsics and lowering passes."""
    lowerings = tuple(lowering for _, lowering in sorted(registry.all("lowering").items()))
    return Builder(backend, target, registry.all("intrinsic"), lowerings)


def is_several(target: str | None) -> bool:
    """A device's name, after `@`, may have commas of its own."""
    return "," in str(target).partition("@")[0]


def backend_and_arch(
    registry: Registry, target: str | None, threads: int | None
) -> tuple[Backend, str | None]:
    if is_several(target):
        raise UsageError(
            f"--target: only 'build' takes several. Tune for each, and then build for {target}."
        )
    kind, _, arch = str("host" if target is None else target).partition(":")
    kind = target_kind(kind, registry)
    if kind not in registry.all("back end"):
        forms = ", ".join(f"{name}:ARCH" for name in registry.all("back end"))
        raise UsageError(f"--target: unknown target '{target}'. Write one of: host, {forms}.")
    if threads is not None and threads < 1:
        raise UsageError(f"--threads must be 1 or more, not {threads}.")
    return registry.get("back end", kind), arch.strip() or None


def space_and_target(registry: Registry, settings: Settings) -> tuple[Space, str | None]:
    """Where only one of the two is given, the other follows it."""
    chosen, target = settings.get("space"), settings.get("target")
    if chosen is None or callable(chosen):
        kind = backend_and_arch(registry, target, None)[0].name
        space = load_space(chosen, registry, kind) if chosen else default_space(kind, registry)
        return space, target
    space = load_space(chosen, registry)
    target = target or space.target
    if space.target != backend_and_arch(registry, target, None)[0].name:
        raise UsageError(
            f"the space '{space.name}' is for {space.target} targets, and the target is "
            f"{target}. Change --space or --target."
        )
    return space, target
