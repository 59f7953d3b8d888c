"""The artifact on disk: a manifest, and the files that it names.

Files carry their checksum in their names and the manifest is replaced last, in one step. So an
export that fails leaves the old artifact whole, and a process that loads a folder twice never
gets the library that the dynamic loader remembers under an old name.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from metasched.artifact.for_c import files_for_c
from metasched.cpu import host
from metasched.errors import ArtifactError
from metasched.ir.signature import Signature

FORMAT = 1
MANIFEST = "metasched.json"

_CHUNK = 16 << 20
_BLOCK = 64 << 10  # Each larger read would get fresh pages, which cost more than the hashing.


@dataclass(frozen=True)
class Artifact:
    folder: Path
    name: str
    signatures: tuple[Signature, ...]
    """An operator has one, and a model one for each shape."""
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
                if not path.is_file() or _digest(path) != data["files"][name]:
                    raise _damaged(folder, f"{path.name} is missing or changed")
            signatures = tuple(map(Signature.from_json, data["signatures"]))
            return cls(folder, data["name"], signatures, dict(data["target"]), files, data["notes"])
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


def write(artifact: Artifact) -> None:
    """Copy its files into its folder. Files there that are not an older artifact's stay."""
    folder = artifact.folder
    digests = {name: _digest(path) for name, path in artifact.files.items()}
    stored = {name: folder / _stored_name(name, digest) for name, digest in digests.items()}
    manifest = {
        "format": FORMAT,
        "name": artifact.name,
        "signatures": list(map(dataclasses.asdict, artifact.signatures)),
        "target": artifact.target,
        "notes": artifact.notes,
        "files": digests,
    }
    older = _files_of(folder)
    unused = set(stored.values()) - older
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, path in artifact.files.items():
            with path.open("rb") as content:
                _write_atomically(stored[name], content)
        text = f"{json.dumps(manifest, indent=2)}\n"
        _write_atomically(folder / MANIFEST, io.BytesIO(text.encode()))
        unused = older - set(stored.values())
        for name, extra in files_for_c(artifact.signatures, artifact.target, stored).items():
            _write_atomically(folder / name, io.BytesIO(extra))
    except OSError as error:
        raise _unwritable(folder, error) from None
    finally:
        for path in unused:
            with contextlib.suppress(OSError):
                path.unlink()


def _files_of(folder: Path) -> set[Path]:
    try:
        files = json.loads((folder / MANIFEST).read_bytes())["files"]
        return {folder / _stored_name(name, digest) for name, digest in files.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return set()


def _write_atomically(path: Path, content: BinaryIO) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _stored_name(name: str, digest: str) -> str:
    path = Path(name)
    return Path(f"{path.stem}-{digest[:12]}{path.suffix}").name


def _digest(path: Path) -> str:
    """The SHA-256 of its chunks' SHA-256s, which lets all cores share a model's weights."""

    def of_chunk(offset: int) -> bytes:
        digest = hashlib.sha256()
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while file.tell() < offset + _CHUNK and (block := file.read(_BLOCK)):
                digest.update(block)
        return digest.digest()

    with ThreadPoolExecutor(host.cores()) as threads:
        chunks = threads.map(of_chunk, range(0, path.stat().st_size, _CHUNK))
        return hashlib.sha256(b"".join(chunks)).hexdigest()


def _damaged(folder: Path, what: str) -> ArtifactError:
    return ArtifactError(f"the artifact {folder} is damaged: {what}. Tune or build it again.")


def _unwritable(folder: Path, error: OSError) -> ArtifactError:
    return ArtifactError(
        f"cannot write an artifact to {folder}: {error.strerror}. Choose another folder."
    )
