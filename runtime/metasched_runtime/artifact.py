"""The artifact on disk: a manifest, and the files that it names.

Files carry their checksum in their names. So a process that loads a folder twice never gets the
library that the dynamic loader remembers under an old name.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metasched_runtime import host
from metasched_runtime.errors import ArtifactError
from metasched_runtime.signature import Signature

FORMAT = 3
"""Format 2 adds updates in place and libraries that need nothing of TVM's, and 3 `alternatives`."""
MANIFEST = "metasched.json"
"""The file in an artifact's folder that names and describes the others."""

NAMED_DIGITS = 12
UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError)
_CHUNK = 16 << 20
_BLOCK = 64 << 10  # Each larger read would get fresh pages, which cost more than the hashing.


@dataclass(frozen=True)
class Artifact:
    """An artifact's folder, as its manifest describes it."""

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
        """The best of its builds that runs here, or else the last, with its files checked."""
        try:
            data = json.loads((folder / MANIFEST).read_bytes())
            require_known_format(folder, data)
            if data["checksum"] != checksum(data):
                raise _damaged(folder, f"{MANIFEST} has been changed")
            *better, last = builds_in(data)
            data = next((build for build in better if _runs_here(build["target"])), last)
            files = {name: folder / stored_name(name, d) for name, d in data["files"].items()}
            for name, path in files.items():
                if not path.is_file() or file_digest(path) != data["files"][name]:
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
        except UNREADABLE as error:
            raise _damaged(folder, f"{MANIFEST} cannot be read ({error!r})") from None


def builds_in(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each processor, the best first."""
    return [manifest, *manifest.get("alternatives", ())]


def require_known_format(folder: Path, manifest: Any) -> None:
    if int(manifest["format"]) > FORMAT:
        raise ArtifactError(
            f"{folder} has artifact format {manifest['format']}, and this metasched reads "
            f"formats up to {FORMAT}. Upgrade metasched, or use another folder."
        )


def checksum(manifest: dict[str, Any]) -> str:
    """Of all that loading depends on. A changed bound or shape could make a kernel misbehave."""
    parts = [manifest[key] for key in ("format", "signatures", "target", "files")]
    parts += [{**build, "notes": None} for build in builds_in(manifest)[1:]]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def stored_name(name: str, digest: str) -> str:
    path = Path(name)
    return Path(f"{path.stem}-{digest[:NAMED_DIGITS]}{path.suffix}").name


def file_digest(path: Path) -> str:
    """The SHA-256 of its chunks' SHA-256s, which lets all cores share a model's weights."""

    def of_chunk(offset: int) -> bytes:
        digest = hashlib.sha256()
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while file.tell() < offset + _CHUNK and (block := file.read(_BLOCK)):
                digest.update(block)
        return digest.digest()

    offsets = range(0, path.stat().st_size, _CHUNK)
    with ThreadPoolExecutor(host.parallelism()) as threads:
        chunks = (threads.map if len(offsets) > 1 else map)(of_chunk, offsets)
        return hashlib.sha256(b"".join(chunks)).hexdigest()


def bytes_digest(content: bytes) -> str:
    """That of a file which holds them."""
    view, offsets = memoryview(content), range(0, len(content), _CHUNK)
    chunks = (hashlib.sha256(view[offset : offset + _CHUNK]).digest() for offset in offsets)
    return hashlib.sha256(b"".join(chunks)).hexdigest()


def _runs_here(target: dict[str, Any]) -> bool:
    return host.obstacle(target["machine"], target["arch"], target["features"]) is None


def _damaged(folder: Path, what: str) -> ArtifactError:
    return ArtifactError(f"the artifact {folder} is damaged: {what}. Tune or build it again.")
