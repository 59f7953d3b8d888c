"""`metasched.load`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metasched.artifact.folder import Artifact
from metasched.artifact.kernel import Kernel
from metasched.cpu.runtime import CpuExecutable
from metasched.errors import UsageError
from metasched.plugins.backend import Backend, Executable


def load(path: str | os.PathLike[str], constants: Mapping[str, Any] | None = None) -> Kernel:
    """Open the artifact in the folder `path`. `constants` are copied and packed once, here.

    An artifact is native code: load only those whose maker you trust.
    """
    if not isinstance(constants, Mapping | None):
        raise UsageError("give the constants by name, as in constants={'w': w}.")
    artifact = Artifact.read(Path(path))
    return Kernel(artifact.name, _open(artifact), artifact.signature, constants or {})


def _open(artifact: Artifact) -> Executable:
    kind = artifact.target.get("kind", "")
    if kind == "cpu":
        return CpuExecutable(artifact.files, artifact.signature, artifact.target)
    from metasched.plugins.registry import Registry  # It imports the compiler, which takes seconds.

    backend: Backend = Registry.discover().get("back end", kind)
    return backend.open(artifact.files, artifact.signature, artifact.target)
