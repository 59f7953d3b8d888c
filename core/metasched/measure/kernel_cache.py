"""A folder of kernels that have passed a model's check, for other models and later runs."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from metasched.errors import UsageError
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.trial import Candidate
from metasched.measure.builder import Built
from metasched_runtime.artifact import UNREADABLE
from metasched_runtime.signature import Signature

_FILES, _NOTE = "files", "note.json"


@dataclass(frozen=True)
class KernelCache:
    """A full or damaged one only costs the compiling."""

    folder: Path
    versions: str
    """Of all that compiles a trace."""

    @classmethod
    def open(cls, folder: Path, versions: object) -> "KernelCache":
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot keep kernels in {folder}: {error.strerror}.") from None
        return cls(folder, repr(versions))

    def get(
        self, workload: Workload, candidate: Candidate, target: Target, copy: Path
    ) -> Built | None:
        place = self._place(workload, candidate, target)
        try:
            note = json.loads((place / _NOTE).read_bytes())
            shutil.copytree(place / _FILES, copy)
            signature = replace(
                Signature.from_json(note["signature"]), arguments=workload.arguments
            )
            built = Built(copy, signature, note["error"])
            if built.digest().hex() == note["digest"]:
                return built
        except (OSError, *UNREADABLE):
            pass
        shutil.rmtree(place, ignore_errors=True)
        return None

    def put(self, workload: Workload, candidate: Candidate, target: Target, built: Built) -> None:
        if (place := self._place(workload, candidate, target)).exists():
            return
        signature, digest = built.signature.to_json(), built.digest().hex()
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.folder) as work:
            shutil.copytree(built.folder, Path(work, "new", _FILES))
            note = {"signature": signature, "error": built.error, "digest": digest}
            Path(work, "new", _NOTE).write_text(json.dumps(note))
            Path(work, "new").rename(place)

    def _place(self, workload: Workload, candidate: Candidate, target: Target) -> Path:
        parts = workload.key, candidate.packed_trace, target, self.versions
        return self.folder / hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
