"""`load`, which opens an artifact."""

import functools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metasched_runtime import cpu, host
from metasched_runtime.artifact import Artifact
from metasched_runtime.decoder import Decoder
from metasched_runtime.errors import ArtifactError, UsageError
from metasched_runtime.executable import WEIGHTS, Executable
from metasched_runtime.kernel import Kernel
from metasched_runtime.parts import PLAN, Parts
from metasched_runtime.state import STATE
from metasched_runtime.tensors import GIVES_TENSORS, GivingTensors
from metasched_runtime.variants import Variants

OPENERS = "metasched_runtime.openers"
"""Entry points for other devices. Each takes an `Artifact`, and gives its executables or None."""


def load(
    path: str | os.PathLike[str],
    constants: Mapping[str, Any] | None = None,
    *,
    threads: int | None = None,
) -> Kernel:
    """Open the artifact in the folder `path`. `constants` are copied and packed once, here.

    On a processor, a call runs on up to `threads` threads. The default is any `--threads` that the
    artifact was made with, or else one for each physical core, as far as the process may use them.
    `TVM_NUM_THREADS` overrides the default.

    An artifact is native code: load only those whose maker you trust.
    """
    if not isinstance(constants, Mapping | None):
        raise UsageError("give the constants by name, as in constants={'w': w}.")
    return kernel_of(Artifact.read(Path(path)), constants, threads)


def kernel_of(
    artifact: Artifact, constants: Mapping[str, Any] | None = None, threads: int | None = None
) -> Kernel:
    if threads is not None and not (isinstance(threads, numbers.Integral) and threads >= 1):
        raise UsageError(f"threads must be a whole number of 1 or more, not {threads!r}.")
    pairs = list(zip(_open(artifact, threads), artifact.signatures, strict=True))
    first, arguments = pairs[0][0], artifact.signatures[0].state
    state = (
        first.state(arguments, np.fromfile(artifact.files[STATE], np.uint8)) if arguments else None
    )
    kinds = [Decoder if any(a.extends for a in x.outputs) else Kernel for x in artifact.signatures]

    def joined(numbers: Iterable[int], bound: Mapping[str, Any]) -> Kernel:
        kernels = [kinds[n](artifact.name, *pairs[n], bound, state) for n in numbers]
        return kernels[0] if len(kernels) == 1 else Variants(kernels)

    def served(numbers: Iterable[int], given: Mapping[str, Any] | None = None) -> Kernel:
        return first.serve(functools.partial(joined, numbers), given or {})

    if PLAN in artifact.files:
        threads = threads or host.threads(cpu.thread_limit(artifact.target))
        kernel: Kernel = Parts(artifact, served, constants, threads)
    else:
        kernel = served(range(len(pairs)), constants)
    kernel = GivingTensors(kernel) if GIVES_TENSORS in artifact.files else kernel
    kernel.notes = artifact.notes
    return kernel


def _open(artifact: Artifact, threads: int | None) -> Sequence[Executable]:
    files, signatures, target = artifact.files, artifact.signatures, artifact.target
    if target.get("kind") != "cpu":
        return _open_through_plugin(artifact)
    if WEIGHTS in files:
        return cpu.open_linked(files, signatures, target, threads)
    return [cpu.CpuExecutable(files, signatures[0], target, threads)]


def _open_through_plugin(artifact: Artifact) -> Sequence[Executable]:
    from importlib import metadata  # It is slow to import.

    for opener in metadata.entry_points(group=OPENERS):
        if executables := opener.load()(artifact):
            return executables
    raise ArtifactError(
        f"{artifact.folder} is for {artifact.target.get('kind')}, and metasched-runtime alone runs "
        "only artifacts for a processor. Install metasched, with the plugin for that device."
    )
