"""`--target a,b`: a build for each of several processors, in one artifact."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from metasched.driver.settings import Settings, discover
from metasched.driver.targeting import make_builder
from metasched.errors import UsageError
from metasched.ir.target import CpuTarget, Target
from metasched.link.combining import with_shared_weights
from metasched.link.folder import Companions, write
from metasched.measure.builder import Builder
from metasched_runtime.artifact import Artifact


@dataclasses.dataclass(frozen=True)
class Share:
    """One target's part of the job."""

    settings: Settings
    folder: Path
    builder: Builder

    @property
    def obstacle(self) -> str | None:
        """Why it cannot run here."""
        return self.builder.backend.why_cannot_run(self.builder.target)

    def companions(self, build: Artifact) -> Companions:
        return partial(self.builder.backend.companions, build.signatures, self.builder.target)


@contextlib.contextmanager
def shares_of(settings: Settings, output: Path, cluster: str | None) -> Iterator[list[Share]]:
    """The best processor comes first. The caller builds each, and then they go to `output`."""
    if cluster is not None:
        raise UsageError("a cluster has one target. Tune on it, and then build for them all here.")
    registry, names = discover(settings), str(settings["target"]).replace(",", " ").split()
    builders = {name: make_builder(registry, name, settings.get("threads")) for name in names}
    distinct = {builder.target: name for name, builder in builders.items()}
    ranked = [distinct[target] for target in sorted(distinct, key=_rank, reverse=True)]
    with tempfile.TemporaryDirectory() as scratch:
        shares = [
            Share({**settings, "target": name}, Path(scratch, str(n)), builders[name])
            for n, name in enumerate(ranked)
        ]
        for share in shares:
            share.builder.backend.require_toolchain(share.builder.target)
        yield shares
        builds = [dataclasses.replace(Artifact.read(x.folder), folder=output) for x in shares]
        pairs = zip(with_shared_weights(builds, Path(scratch)), shares, strict=True)
        write([(build, share.companions(build)) for build, share in pairs])


def _rank(target: Target) -> tuple[int, int]:
    if not isinstance(target, CpuTarget):
        raise UsageError(f"--target: only processors can share an artifact, and {target} is none.")
    return target.vector_bits, len(target.features)
