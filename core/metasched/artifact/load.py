"""`metasched.load`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metasched.artifact.folder import Artifact
from metasched.artifact.kernel import Kernel
from metasched.cpu.runtime import CpuExecutable
from metasched.errors import UsageError
from metasched.plugins.backend import Executable
from metasched.plugins.registry import Registry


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
    # Discovering plugins imports the compiler, which takes seconds that a CPU kernel can save.
    opener = CpuExecutable if kind == "cpu" else Registry.discover().get("back end", kind).open
    return opener(artifact.files, artifact.signature, artifact.target)
