"""Exporting: link each task's best kernel, replace those that fail, and write the artifact."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from operator import methodcaller
from pathlib import Path

from metasched.driver.picks import Pick, picks
from metasched.driver.records import Records
from metasched.driver.session import Session
from metasched.errors import MetaschedError, WrongResult
from metasched.ir.workload import Workload
from metasched.language.trace import Trace
from metasched.language.trial import Failure, Trial
from metasched.link.folder import write
from metasched.link.linker import Linked, link
from metasched.measure.bench import Bench, time_limit
from metasched.measure.measurer import Measurer
from metasched.search.proposer import Proposer, draw_defaults
from metasched_runtime.artifact import Artifact
from metasched_runtime.signature import Signature

_SCHEDULES = "schedules.json"
TIMING_SECONDS = 1.0

_REMEDY = (
    "A kernel is at fault, and not your input. Try another --space, or --disable-plugin for "
    "plugins of your own, and please report it."
)


@dataclass(frozen=True)
class Exported:
    kernels: list[Pick]
    warnings: list[str]
    latency: float | None
    """A model's is measured on the linked files, and is for one run of each of its shapes."""
    latencies: dict[str, float] = field(default_factory=dict)
    """A model's, for each of its shapes."""
    error: float | None = None
    """How far a model is from its source framework, as a share of an output's range."""
    cosine: float | None = None
    """The least of any of a model's outputs to its source framework's."""


def export(
    session: Session,
    records: Sequence[Records],
    output: Path | None,
    measurer: Measurer | None = None,
    timing_s: float = TIMING_SECONDS,
    proposers: Sequence[Proposer] = (),
) -> Exported:
    """`records` has each task's. A kernel that is suspected of a failure gives way to the next.

    With no `output`, it does only what it takes to know the latency. `proposers` may have the
    tasks' defaults at hand.
    """
    tasks, warnings = session.program.tasks, list[str]()
    proposers = proposers or [session.proposer(task.workload) for task in tasks]
    draw_defaults([p for p, own in zip(proposers, records, strict=True) if not own.best])
    options = [picks(p, own, warnings) for p, own in zip(proposers, records, strict=True)]
    kernels = [next(option) for option in options]
    if output is None and session.program.has_one_call:
        return _summary(session, kernels, None, warnings)
    replacements = session.assembly.replacements(session, records, kernels, measurer, warnings)
    for n, kernel in replacements.items():
        options[n], kernels[n] = itertools.chain([kernels[n]], options[n]), kernel

    while isinstance(linked := _link(session, kernels, measurer, timing_s, warnings), Failure):
        for n in _suspects(session, kernels, linked):
            name = tasks[n].workload.name
            warnings.append(f"passed over the {kernels[n].source} of {name}: {linked}")
            # A compiler that fails now would fail the next one too, and cost every record.
            is_proven = session.program.has_one_call and linked.cause in ("wrong", "crash")
            if is_proven and (study := records[n].study):
                study.revise([Trial(kernels[n].candidate, linked)])
            kernels[n] = next(options[n])

    session.bench.remember([(t.workload, k.candidate) for t, k in zip(tasks, kernels, strict=True)])
    exported = _summary(session, kernels, linked, warnings)
    if output is not None:
        _write(session, linked, exported, output)
    return exported


def schedules_of(artifact: Artifact) -> list[tuple[Workload, Trace]]:
    """Each task of an exported artifact, with the trace of its kernel."""
    entries = json.loads(artifact.files[_SCHEDULES].read_bytes())
    return [(Workload.from_json(e["workload"]), Trace.loads(e["trace"])) for e in entries]


def _link(
    session: Session,
    kernels: Sequence[Pick],
    measurer: Measurer | None,
    seconds: float,
    warnings: list[str],
) -> Linked | Failure:
    winners = [kernel.candidate for kernel in kernels]
    timer = None if session.executor.is_remote else measurer  # That machine has its own.
    linked = session.with_assembly(partial(link, winners, seconds, timer))
    if not isinstance(linked, Failure) and linked.verdict:
        try:
            warnings += session.assembly.review(linked.verdict)
        except WrongResult as error:
            return Failure("wrong", str(error))
    return linked


def _suspects(session: Session, kernels: Sequence[Pick], failure: Failure) -> list[int]:
    """Those that have a kernel left to try. Raises where there are none."""
    winners = [kernel.candidate for kernel in kernels]
    suspects: list[int] = session.with_assembly(methodcaller("suspects", winners))
    if suspects := [n for n in suspects if kernels[n].source != "untuned"]:
        return suspects
    reason = f"{failure.detail}\n{_REMEDY}" if failure.cause == "wrong" else str(failure)
    raise MetaschedError(f"{reason.strip()}\nNothing was exported.")


def _summary(
    session: Session, kernels: list[Pick], linked: Linked | None, warnings: list[str]
) -> Exported:
    program = session.program
    recorded = [t.weight * (k.latency or 0) for t, k in zip(program.tasks, kernels, strict=True)]
    latency = sum(recorded) if all(recorded) else None
    if not (linked and (verdict := linked.verdict)):
        return Exported(kernels, warnings, latency)
    latencies = dict(zip(linked.labels, verdict.latencies, strict=False))
    latency = sum(latencies.values()) or latency
    return Exported(kernels, warnings, latency, latencies, verdict.error, verdict.cosine)


def _write(session: Session, linked: Linked, exported: Exported, output: Path) -> None:
    program, schedules = session.program, session.bench.new_folder()
    name = Path(program.name).name  # An artifact holds no path of this machine.
    names = [task.workload.name.replace(program.name, name) for task in program.tasks]
    entries = [
        {"workload": task.workload.to_json() | {"name": own}, "trace": x.candidate.trace.dumps()}
        for task, own, x in zip(program.tasks, names, exported.kernels, strict=True)
    ]
    schedules.write_text(json.dumps(entries))
    notes = {
        "metasched": metadata.version("metasched"),
        "latency_s": exported.latency,
        "checked_on": str(session.checked_on),
        "tasks": names,
        "fallbacks": list(map(dataclasses.asdict, program.fallbacks)),
    }
    target, files = dataclasses.asdict(session.target), {**linked.files, _SCHEDULES: schedules}
    for own, content in session.assembly.further_files().items():
        files[own] = session.bench.new_folder()
        files[own].write_bytes(content)
    artifact = Artifact(output, name, tuple(linked.signatures), target, files, notes)
    write([(artifact, partial(_companions, session, linked.signatures))])


def _companions(
    session: Session, signatures: Sequence[Signature], files: Mapping[str, tuple[str, int]]
) -> Mapping[str, bytes]:
    """They may take a compiler, so they are made where the kernels were."""
    job = partial(_ask_backend, signatures, files)
    return session.executor.call(job, time_limit(session.program))


def _ask_backend(
    signatures: Sequence[Signature], files: Mapping[str, tuple[str, int]], bench: Bench
) -> Mapping[str, bytes]:
    return bench.builder.backend.companions(signatures, bench.builder.target, files)
