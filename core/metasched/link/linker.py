"""The linker: from one kernel for each task, the checked files of an artifact."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from metasched.ir.calls import Entry
from metasched.ir.staging import Staged
from metasched.ir.workload import Workload
from metasched.language.trial import Candidate, Failure, all_or_failure
from metasched.link.assembly import Assembly
from metasched.measure.bench import COMPILING
from metasched.measure.builder import Builder, Built, files_in
from metasched.measure.measurer import Measurer, Verdict
from metasched.workers.pool import Limits
from metasched_runtime.signature import Signature


@dataclass(frozen=True)
class Linked:
    files: Mapping[str, Path]
    signatures: Sequence[Signature]
    labels: Sequence[str]
    verdict: Verdict | None


def link(
    winners: Sequence[Candidate], seconds: float, measurer: Measurer | None, assembly: Assembly
) -> Linked | Failure:
    """Build the files that will ship, and check those very files."""
    bench, layout = assembly.bench, assembly.lay_out(winners)
    if isinstance(layout, Failure):
        return layout
    work = list(zip(assembly.workloads, winners, layout.kernels, strict=True))

    def job(builder: Builder) -> Callable[[], Path]:
        kept = bench.kept if builder == bench.checker else {}
        kernels = [
            _Winner(builder, w, c, signature, kept.get((w.key, c.packed_trace)), bench.new_folder())
            for w, c, signature in work
        ]
        return partial(_link, builder, kernels, layout.entries, bench.new_folder())

    limits = Limits(COMPILING.seconds * (1 + len(work)), 4 * COMPILING.memory, "compile")
    folders = all_or_failure(bench.workers.map(list(map(job, bench.builders)), limits))
    if isinstance(folders, Failure):
        return folders
    verdict = assembly.check(winners, layout, folders, seconds, measurer)
    if isinstance(verdict, Failure):
        return verdict
    files = {**files_in(folders[0]), **layout.files}
    return Linked(files, layout.signatures, layout.labels, verdict)


@dataclass(frozen=True)
class _Winner:
    """A `Compiled`, whose forms are made only if the back end asks for them."""

    builder: Builder
    workload: Workload
    candidate: Candidate
    signature: Signature
    kept: Built | Failure | None
    folder: Path

    @cached_property
    def staged(self) -> Staged:
        return self.builder.stage(self.workload, self.candidate)

    @cached_property
    def files(self) -> Mapping[str, Path]:
        if isinstance(self.kept, Built):
            return self.kept.files
        return self.builder.build(self.workload, self.candidate, self.folder).files


def _link(
    builder: Builder, kernels: Sequence[_Winner], entries: Sequence[Entry], folder: Path
) -> Path:
    folder.mkdir()
    builder.backend.link(kernels, entries, builder.target, folder)
    return folder
