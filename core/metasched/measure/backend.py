"""What a back end provides: for one kind of target, building, running and loading."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from metasched.errors import UsageError
from metasched.ir.target import Target
from metasched_runtime import host
from metasched_runtime.executable import WEIGHTS as WEIGHTS
from metasched_runtime.executable import Executable as Executable
from metasched_runtime.signature import Signature

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

    from metasched.ir.calls import Compiled, Entry
    from metasched.ir.staging import Staged
    from metasched.ir.workload import Workload


class Backend(ABC):
    """Compiles and runs programs for one kind of target.

    It is pickled and sent to workers, so it should hold no state.
    """

    name: ClassVar[str]
    source_suffix: ClassVar[str]
    """The file suffix for what `source` gives."""
    is_host: ClassVar[bool] = False
    """It serves `--target host`: this machine's processor, which computes the expected outputs."""
    startup_seconds: ClassVar[float] = 0.0
    """How long a worker may take to open the device, on top of a kernel's own deadline."""
    runtime_bytes: ClassVar[int] = 0
    """How much memory the device's runtime may map, on top of a kernel's own limit."""
    multiplies_halves: ClassVar[bool] = True
    """Whether float16 products are faster. If not, a model's float16 intermediates are float32."""
    saves_launches: ClassVar[bool] = False
    """Whether a launch is so costly that a model's tasks should take in their neighbours."""
    extends_caches: ClassVar[bool] = False
    """Whether `link` obeys `Argument.extends` and `Place.offset`. If not, caches are copied."""
    offset_multiple: ClassVar[int] = 1
    """What every `Place.offset` has to be a multiple of, in bytes."""

    @abstractmethod
    def target(self, arch: str | None, threads: int | None) -> Target:
        """Describe `arch`, or with None the device in this machine. Raises `UsageError`."""

    @abstractmethod
    def require_toolchain(self, target: Target) -> None:
        """Raise `UsageError`, with the fix, if a tool that `build` needs is missing."""

    def why_cannot_run(self, target: Target) -> str | None:
        """Why this machine cannot run and time `target`'s code; None if it can."""
        return None

    def check_target(self, target: Target) -> Target:
        """For a target that cannot run here: one that can, to check its schedules on."""
        raise UsageError(f"schedules for {target} cannot be checked on this machine.")

    def plain_program(self, workload: Workload, target: Target) -> PrimFunc | None:
        """For a device: the workload with no more of a schedule than it takes to run there.

        It gives the expected outputs of workloads that would take the processor too long.
        """
        return None

    def peak_program(self, target: Target) -> Workload | None:
        """One that is scheduled already, and multiplies and adds as fast as the target can."""
        return None

    def cores(self) -> int:
        """Asked of the host's back end: how many cores this process may use."""
        return len(self.units())

    def units(self) -> list[str]:
        """The parts of this machine that the process's kernels run on: by default, its cores."""
        return [f"core {core}" for core in host.processors()]

    @abstractmethod
    def source(self, staged: Staged, target: Target) -> str:
        """The generated code, for people to read."""

    @abstractmethod
    def build(self, staged: Staged, target: Target, folder: Path) -> None:
        """Compile into files in the empty `folder`. Raises `Reject` for code over a limit."""

    @abstractmethod
    def open(
        self, files: Mapping[str, Path], signature: Signature, target: Mapping[str, Any]
    ) -> Executable:
        """Open what `build` wrote, or `link` for an operator.

        `target` holds the fields of the target that it was given.
        Raises `ArtifactError` if this machine cannot run it.
        """

    def link(
        self, kernels: Sequence[Compiled], entries: Sequence[Entry], target: Target, folder: Path
    ) -> None:
        """Write an artifact's code: the kernels, and the `call_table` of the entries.

        An operator's is opened by `open`, and a model's by `open_linked`. A back end that leaves
        this as it is gets one kernel for each operator, and no models.
        """
        if entries[0].weight_bytes:
            raise UsageError(f"the {self.name} back end builds operators, and not models.")
        self.build(kernels[0].staged, target, folder)

    def open_linked(
        self, files: Mapping[str, Path], signatures: Sequence[Signature], target: Mapping[str, Any]
    ) -> Sequence[Executable]:
        """Open each entry of a linked model, over one copy of the file `WEIGHTS`."""
        raise NotImplementedError

    def companions(
        self, signatures: Sequence[Signature], target: Target, files: Mapping[str, tuple[str, int]]
    ) -> Mapping[str, bytes]:
        """Files to put beside an artifact's own, by name, such as a header for C programs.

        For each file of the artifact, `files` gives the name that it is stored under and its size.
        """
        return {}

    def checks(self) -> Mapping[str, Callable[[], str]]:
        """For `metasched doctor`. Each describes what it found, or raises `MetaschedError`."""
        return {}
