"""A winning schedule, as Python, as a loop nest, or as generated code."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, Literal

from metasched import Settings, Trace, UsageError, Workload, as_python, replay
from metasched.backends import Builder, stage
from metasched.commands import (
    Registry,
    discover,
    load_space,
    make_builder,
    read_program,
    schedules_of,
)
from metasched.rules import Reject
from metasched.runtime import MANIFEST, Artifact
from metasched.searching import Store

Form = Literal["python", "loops", "asm"]


def show(what: str | None, form: Form, db: Path | None, settings: Settings) -> str:
    """`what` is an artifact's folder or a workload. None is the workload that was tuned last."""
    registry = discover(settings.get("disable_plugins", ()), settings.get("plugins", ()))
    if what is not None and (Path(what).is_dir() or Path(what).name == MANIFEST):
        artifact = Artifact.read(Path(what) if Path(what).is_dir() else Path(what).parent)
        builder = _builder_of(artifact, registry)
        winners = schedules_of(artifact)
    else:
        space = settings.get("space")
        kind = load_space(str(space), registry).target if space else None
        builder = make_builder(registry, settings.get("target") or kind, settings.get("threads"))
        with contextlib.closing(Store(db, is_read_only=True)) as store:
            winners = _from_store(what, store, builder, registry, settings)
    return "\n".join(_render(workload, trace, form, builder) for workload, trace in winners)


def _builder_of(artifact: Artifact, registry: Registry) -> Builder:
    """For the target as it was recorded: a virtual machine can mask what the name implies."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in artifact.target.items()
    }
    named = make_builder(registry, f"{fields['kind']}:{fields['arch']}", fields["threads"])
    return dataclasses.replace(named, target=dataclasses.replace(named.target, **fields))


def _from_store(
    what: str | None, store: Store, builder: Builder, registry: Registry, settings: Settings
) -> list[tuple[Workload, Trace]]:
    target = builder.target
    if what is not None:
        program = read_program(what, settings, registry)
        workloads = [task.workload for task in program.tasks]
    else:
        workloads = list(filter(None, [store.latest_workload(target)]))
    winners = [
        (workload, record.candidate.trace)
        for workload in workloads
        for record in store.best(workload, target)
        if record.candidate
    ]
    if not winners:
        raise UsageError(
            f"{store.path} has no record of {what or 'any workload'} for {target} with "
            f"{target.threads} threads. Tune it first, with the same --const, --target and "
            "--threads, or show an artifact's folder."
        )
    return winners


def _render(workload: Workload, trace: Trace, form: Form, builder: Builder) -> str:
    heading = f"# {workload.name} on {builder.target}\n"
    if form == "python":
        return heading + as_python(trace)
    try:
        staged = stage(workload, replay(workload.func, trace, builder.intrinsics))
    except (Reject, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"the schedule of {workload.name} does not replay: {error}") from error
    if form == "loops":
        return f"{heading}{staged.module.script()}\n"
    staged = dataclasses.replace(staged, lowerings=builder.lowerings)
    return builder.backend.source(staged, builder.target)
