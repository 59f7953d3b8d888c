"""Writing an artifact. The runtime defines the format, and reads it.

The manifest is replaced last, in one step, so an export that fails leaves the old artifact whole.
"""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from metasched.errors import ArtifactError
from metasched.files import replace_files, sole_writer
from metasched_runtime.artifact import (
    FORMAT,
    MANIFEST,
    NAMED_DIGITS,
    UNREADABLE,
    Artifact,
    builds_in,
    checksum,
    file_digest,
    require_known_format,
    stored_name,
)

Companions = Callable[[Mapping[str, tuple[str, int]]], Mapping[str, bytes]]
"""`Backend.companions`, with all but its last argument given."""

_COMPANIONS_OF_FORMAT_1 = ("metasched.h", "metasched.txt")
"""Its manifest does not list them."""


def require_writable(folder: Path) -> None:
    """Fail now, rather than after the tuning, if no artifact can be written to `folder`."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"A full disk takes an empty file.")
    except OSError as error:
        raise _unwritable(folder, error) from None
    _files_of(folder)


def write(builds: Sequence[tuple[Artifact, Companions]]) -> None:
    """Copy their files into their folder. Files there that are not an older artifact's stay.

    A companion that differs from the first build's has its build's number before its name.
    """
    folder, digest_of = builds[0][0].folder, functools.cache(file_digest)
    described: list[dict[str, Any]] = []
    contents, extras = dict[Path, bytes | Path](), dict[str, bytes]()
    for number, (build, companions) in enumerate(builds, 1):
        digests = {name: digest_of(path) for name, path in build.files.items()}
        stored = {name: stored_name(name, digest) for name, digest in digests.items()}
        contents |= {folder / stored[name]: path for name, path in build.files.items()}
        own = companions({n: (stored[n], path.stat().st_size) for n, path in build.files.items()})
        for name, content in own.items():
            extras[name if extras.get(name, content) == content else f"{number}-{name}"] = content
        signatures = [signature.to_json() for signature in build.signatures]
        fields = {"name": build.name, "signatures": signatures, "target": build.target}
        described.append(fields | {"notes": build.notes, "files": digests})
    first, *others = described
    # Older loaders can open an artifact that needs nothing new.
    manifest = {"format": FORMAT if others else 2, **first, "companions": list(extras)}
    manifest |= {"alternatives": others} if others else {}
    text = json.dumps(manifest | {"checksum": checksum(manifest)}, indent=2)
    contents |= {folder / name: content for name, content in extras.items()}
    try:
        with sole_writer(folder):
            older = _files_of(folder)
            for ruin in _ruins(folder, {name for x in described for name in x["files"]}) - older:
                ruin.unlink()
            replace_files(contents | {folder / MANIFEST: f"{text}\n".encode()})
            for path in older - contents.keys():
                with contextlib.suppress(OSError):
                    path.unlink()
    except OSError as error:
        raise _unwritable(folder, error) from None


def _files_of(folder: Path) -> set[Path]:
    """Those of the artifact that is there now. One of a newer format is not ours to replace."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        require_known_format(folder, manifest)
        names = [stored_name(*pair) for x in builds_in(manifest) for pair in x["files"].items()]
        names += manifest.get("companions", _COMPANIONS_OF_FORMAT_1)
        return {folder / Path(name).name for name in names}
    except ArtifactError:
        raise
    except (OSError, *UNREADABLE):
        return set()


def _ruins(folder: Path, names: Iterable[str]) -> set[Path]:
    """Files that are named as exports name theirs, finished or not."""
    patterns = [stored_name(name, "@").replace("@", "[0-9a-f]" * NAMED_DIGITS) for name in names]
    patterns += [f".{pattern}.*.partial" for pattern in patterns]
    return {path for pattern in patterns for path in folder.glob(pattern)}


def _unwritable(folder: Path, error: OSError) -> ArtifactError:
    return ArtifactError(
        f"cannot write an artifact to {folder}: {error.strerror}. Choose another folder."
    )
