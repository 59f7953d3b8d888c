"""How the runtime reaches the tuner's back ends, for the devices that it does not know."""

from collections.abc import Sequence

from metasched.measure.backend import WEIGHTS, Backend, Executable
from metasched.plugins.registry import Registry
from metasched_runtime.artifact import Artifact


def open_with_backend(artifact: Artifact) -> Sequence[Executable]:
    files, signatures, target = artifact.files, artifact.signatures, artifact.target
    backend: Backend = Registry.discover().get("back end", target.get("kind", ""))
    if WEIGHTS in files:
        return backend.open_linked(files, signatures, target)
    return [backend.open(files, signatures[0], target)]
