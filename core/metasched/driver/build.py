"""`metasched.build`."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from typing_extensions import Unpack

from metasched.driver.advice import advise
from metasched.driver.export import TIMING_SECONDS, export
from metasched.driver.picks import Provenance
from metasched.driver.records import Records
from metasched.driver.session import open_session
from metasched.driver.settings import PathLike, Settings, WorkloadLike
from metasched.driver.several import shares_of
from metasched.driver.targeting import is_several
from metasched.ir.model import FallbackNode
from metasched.language.trace import warnings_of
from metasched.link.folder import require_writable
from metasched.measure.cluster import ClusterAddress
from metasched.store.store import Store


@dataclass(frozen=True)
class BuildResult:
    """What `build` exported, and how it was checked."""

    artifact: Path
    sources: list[Provenance]
    """Where each task's schedule came from."""
    latency_s: float | None
    """An operator's as recorded. A model's as measured, for one run of each of its shapes."""
    shape_latencies_s: dict[str, float]
    """A model's, for each of its shapes."""
    relative_error: float | None
    """How far a model is from its source framework, as a share of an output's range."""
    cosine_similarity: float | None
    """The least of any of a model's outputs to its source framework's."""
    checked_on: str
    """The target itself, or where that cannot run here, the one that the check ran on."""
    warnings: list[str]
    """Why a better source was passed over."""
    fallbacks: list[FallbackNode] = field(default_factory=list)
    """The nodes that run in the model's framework. The latency leaves them out."""


def build(
    workload: WorkloadLike,
    *,
    output: PathLike,
    db: PathLike | None = None,
    cluster: str | None = None,
    allow_unencrypted: bool = False,
    timing_s: float = TIMING_SECONDS,
    **settings: Unpack[Settings],
) -> BuildResult:
    """Export with no search: the best record, or else the space's defaults. It is still checked.

    A default gives way to a favourite of the cost model that beats it in a short race. A model
    is also timed, for `timing_s` seconds. Of several targets, the result describes the best
    that runs here.
    """
    require_writable(Path(output))
    if is_several(settings.get("target")):
        with shares_of(settings, Path(output), cluster) as shares:
            results = [
                build(workload, output=x.folder, db=db, timing_s=timing_s, **x.settings)
                for x in shares
            ]
        here = next((r for r, x in zip(results, shares, strict=True) if not x.obstacle), results[0])
        warnings = list(dict.fromkeys(text for result in results for text in result.warnings))
        return replace(here, artifact=Path(output), warnings=warnings)
    address = ClusterAddress.of(cluster, allow_unencrypted)
    with (
        open_session(workload, settings, cluster=address) as session,
        contextlib.closing(Store(db, is_read_only=True)) as store,
    ):
        workloads = [task.workload for task in session.program.tasks]
        records = [Records.stored(store, each, session.target) for each in workloads]
        proposers = list(map(session.proposer, workloads))
        unrecorded = [n for n, own in enumerate(records) if not own.best]
        for n, advice in advise(session, store, proposers, unrecorded).items():
            records[n] = replace(records[n], advice=advice)
        exported = export(session, records, Path(output), timing_s=timing_s, proposers=proposers)
        traces = [kernel.candidate.trace for kernel in exported.kernels]
        return BuildResult(
            artifact=Path(output),
            sources=[kernel.source for kernel in exported.kernels],
            latency_s=exported.latency,
            shape_latencies_s=exported.latencies,
            relative_error=exported.error,
            cosine_similarity=exported.cosine,
            checked_on=str(session.checked_on),
            warnings=warnings_of(traces) + exported.warnings,
            fallbacks=session.program.fallbacks,
        )
