"""The artifact on disk: a manifest, and the files that it names.

Files carry their checksum in their names and the manifest is replaced last, in one step. So an
export that fails leaves the old artifact whole, and a process that loads a folder twice never
gets the library that the dynamic loader remembers under an old name.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metasched.errors import ArtifactError
from metasched.ir.signature import Signature

FORMAT = 1
MANIFEST = "metasched.json"


@dataclass(frozen=True)
class Artifact:
    folder: Path
    name: str
    signature: Signature
    target: dict[str, Any]
    files: dict[str, Path]
    notes: dict[str, Any]
    """How it was made. Loading does not depend on these."""

    @classmethod
    def read(cls, folder: Path) -> "Artifact":
        """Read the manifest, and check every file against its checksum."""
        try:
            data = json.loads((folder / MANIFEST).read_bytes())
            if data["format"] != FORMAT:
                raise ArtifactError(
                    f"{folder} has artifact format {data['format']}, and this metasched reads "
                    f"format {FORMAT}. Upgrade metasched."
                )
            files = {name: folder / _stored_name(name, d) for name, d in data["files"].items()}
            for name, path in files.items():
                if not path.is_file() or _digest(path.read_bytes()) != data["files"][name]:
                    raise _damaged(folder, f"{path.name} is missing or changed")
            signature = Signature.from_json(data["signature"])
            return cls(folder, data["name"], signature, dict(data["target"]), files, data["notes"])
        except ArtifactError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise ArtifactError(
                f"{folder} is not an artifact: it has no {MANIFEST}. "
                f"Make one with: metasched tune WORKLOAD -o {folder}"
            ) from None
        except OSError as error:
            raise ArtifactError(f"cannot read {folder}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(folder, f"{MANIFEST} cannot be read ({error!r})") from None


def require_writable(folder: Path) -> None:
    """Fail now, rather than after the tuning, if no artifact can be written to `folder`."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _unwritable(folder, error) from None


def write(folder: Path, description: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Put an artifact in `folder`. Files there that are not an older artifact's stay."""
    digests = {name: _digest(content) for name, content in files.items()}
    manifest = json.dumps({"format": FORMAT, **description, "files": digests}, indent=2)
    current = {name: _stored_name(name, digest) for name, digest in digests.items()}
    outdated = _files_of(folder).difference(current.values())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            _write_atomically(folder / current[name], content)
        _write_atomically(folder / MANIFEST, f"{manifest}\n".encode())
        for name in outdated:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None


def _files_of(folder: Path) -> set[str]:
    try:
        return {path.name for path in Artifact.read(folder).files.values()}
    except ArtifactError:
        return set()


def _write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _stored_name(name: str, digest: str) -> str:
    path = Path(name)
    return Path(f"{path.stem}-{digest[:12]}{path.suffix}").name


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _damaged(folder: Path, what: str) -> ArtifactError:
    return ArtifactError(f"the artifact {folder} is damaged: {what}. Tune or build it again.")


def _unwritable(folder: Path, error: OSError) -> ArtifactError:
    return ArtifactError(
        f"cannot write an artifact to {folder}: {error.strerror}. Choose another folder."
    )
