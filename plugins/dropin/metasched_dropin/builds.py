"""A model's kernel: from the cache if that is current, and otherwise built and then cached."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import metasched
from metasched import ArtifactError, Kernel, MetaschedError, StoreError, UsageError, unknown
from metasched.backends import FallbackNode
from metasched.runtime import Artifact, file_digest, host
from metasched.searching import records_stamp

from . import cache, forks

_FORMAT = 2
_NOTE, _ARTIFACT, _WORK = "note.json", "artifact", "work"
_TIMING_SECONDS = 0.02
"""Nobody reads the latency, but the check sees a few more calls."""
_OF_BUILD = ("db", "cluster", "allow_unencrypted")
_NOT_OF_A_KEY = ("on_progress", "threads")
_MAY_PASS = re.compile(r"passed over .*?: (compile|crash|timeout|memory):")
"""A warning that a slower kernel was taken, for which a busy machine may be to blame."""


@dataclass(frozen=True)
class BuildOrder:
    """What is needed only when the cache has nothing."""

    workload: Any
    description: Any = None
    """JSON, to keep with the build."""
    linger_s: float = 0.0
    """For how long afterwards another build is likely."""


@dataclass
class Note:
    """What is kept beside an artifact."""

    description: Any = None
    error: str | None = None
    """Why there is no artifact. Such a note is never kept, since the cause may pass."""
    fallbacks: list[FallbackNode] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    """Their keys."""
    task_names: list[str] = field(default_factory=list)
    records: str = ""
    is_final: bool = True
    """If not, the next start builds it once more."""
    is_cached: bool = False
    """Whether this process only loaded it."""
    build_s: float = 0.0
    """How long this process waited for it."""


Build = tuple[Kernel | None, Note]


class ModelFiles:
    """A model that keeps files of its own beside its artifact."""

    def build_order(self, work: Path, entry: Path) -> BuildOrder:
        """It may write to both folders, which are private. `work` goes after the build."""
        raise NotImplementedError

    def open(self, entry: Path) -> None:
        """Take hold of those files. Raises `OSError` or `ArtifactError` if they are damaged."""


def kernel_for(
    identity: object, build_order: Callable[[], BuildOrder] | ModelFiles, options: Mapping[str, Any]
) -> Build:
    """`identity` stands for all of the model's content, and `options` are those of `tune`."""
    started = time.monotonic()
    job = _Job(
        identity,
        build_order if isinstance(build_order, ModelFiles) else _InMemory(build_order),
        options,
    )
    kernel, note = job.cached() or job.built()
    note.build_s = time.monotonic() - started
    return kernel, note


@dataclass(frozen=True)
class _InMemory(ModelFiles):
    make: Callable[[], BuildOrder]

    def build_order(self, work: Path, entry: Path) -> BuildOrder:
        return self.make()


class _Job:
    def __init__(self, identity: object, files: ModelFiles, options: Mapping[str, Any]) -> None:
        self._identity, self._files, self._options = identity, files, options
        self._key = _key(identity, options)
        self._place = cache.place(self._key)
        self._kernels: Path | None = None

    def cached(self, *, may_be_stale: bool = False) -> Build | None:
        """It takes no lock and writes nothing. Any artifact under this key gives right results."""
        note = _read(self._place)
        if note and (may_be_stale or self._is_current(note)):
            with contextlib.suppress(OSError, ArtifactError):  # It is damaged, or was just evicted.
                return self._loaded(self._place), note
        return None

    def built(self) -> Build:
        with forks.one_build_at_a_time():
            try:
                self._kernels = _kernel_cache(self._options)
                with cache.entry(self._key) as folder:
                    kernel, note = self.cached() or self._built_in(folder)
            except (OSError, ArtifactError) as error:
                kernel, note = self._built_elsewhere(error)
        return (kernel is None and self.cached(may_be_stale=True)) or (kernel, note)

    def _built_elsewhere(self, obstacle: Exception) -> Build:
        try:
            with tempfile.TemporaryDirectory() as folder:
                kernel, note = self._built_in(Path(folder))
        except (OSError, ArtifactError) as error:
            return None, Note(error=f"there is no place to build it in: {error}")
        note.warnings.append(
            f"the cache {self._place.parents[1]} cannot keep this build, so every start repeats "
            f"it. Set METASCHED_CACHE to a folder with room that this user may write to. {obstacle}"
        )
        return kernel, note

    def _built_in(self, folder: Path) -> Build:
        old, work = _read(self._place), folder / _WORK
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        try:
            note = self._attempt(self._files.build_order(work, folder), folder, old)
            if note.error:
                return None, note
            note.is_final = bool(old) or not any(map(_MAY_PASS.match, note.warnings))
            kernel = self._loaded(folder)
            if _key(self._identity, self._options) == self._key:  # No option's file has changed.
                (work / _NOTE).write_text(json.dumps(asdict(note)))
                (work / _NOTE).replace(folder / _NOTE)
            else:
                (folder / _NOTE).unlink(missing_ok=True)
            return kernel, note
        finally:
            shutil.rmtree(work, ignore_errors=True)
            if not (folder / _NOTE).exists():
                shutil.rmtree(folder / _ARTIFACT, ignore_errors=True)
                for path in folder.glob("[!.]*"):
                    path.unlink()

    def _attempt(self, build_order: BuildOrder, folder: Path, old: Note | None) -> Note:
        was_tuned = bool(old and old.tasks)
        options = {"kernel_cache": self._kernels, **self._options}
        job = functools.partial(_built, folder, build_order, options, was_tuned=was_tuned)
        try:
            return forks.with_sound_compiler(job)
        except (OSError, ArtifactError):  # Another folder may do.
            raise
        except Exception as error:
            kind = "" if isinstance(error, MetaschedError) else f"{type(error).__name__}: "
            return Note(build_order.description, f"{kind}{error}")

    def _is_current(self, note: Note) -> bool:
        try:
            records = records_stamp(self._options.get("db"), note.tasks)
        except StoreError as error:
            note.warnings.append(f"newer records than this build's would go unseen: {error}")
            return True
        return note.is_final and note.records == records

    def _loaded(self, folder: Path) -> Kernel:
        self._files.open(folder)
        threads = self._options.get("threads")  # Not those of the process that built it.
        return metasched.load(
            folder / _ARTIFACT, threads=host.threads() if threads is None else threads
        )


def _read(folder: Path) -> Note | None:
    try:
        note = Note(**json.loads((folder / _NOTE).read_bytes()))
        note.fallbacks = [FallbackNode(**fields) for fields in note.fallbacks]  # type: ignore[arg-type]
    except (OSError, ValueError, TypeError):
        return None
    note.is_cached = True
    return note


def _built(
    folder: Path, build_order: BuildOrder, options: Mapping[str, Any], *, was_tuned: bool
) -> Note:
    from metasched.commands import running_workers

    with running_workers(build_order.linger_s):
        return _built_by_workers(folder, build_order, options, was_tuned=was_tuned)


def _built_by_workers(
    folder: Path, build_order: BuildOrder, options: Mapping[str, Any], *, was_tuned: bool
) -> Note:
    from metasched.commands import schedules_of

    make: Callable[..., Any] = metasched.tune
    given, of_tune = dict(options), metasched.tune.__kwdefaults__ or {}
    known = {*of_tune, *metasched.Settings.__annotations__}
    for name in sorted(given.keys() - known):
        raise UsageError(unknown("keyword", name, known))
    if was_tuned or not (options.get("time") or options.get("trials")):
        make = functools.partial(metasched.build, timing_s=_TIMING_SECONDS)
        given = {key: x for key, x in options.items() if key not in of_tune or key in _OF_BUILD}
    result = make(build_order.workload, output=folder / _ARTIFACT, **given)
    note = Note(build_order.description, fallbacks=result.fallbacks, warnings=list(result.warnings))
    for task, _ in schedules_of(Artifact.read(result.artifact)):
        note.tasks.append(task.key)
        note.task_names.append(task.name)
    note.records = records_stamp(options.get("db"), note.tasks)
    return note


def _kernel_cache(options: Mapping[str, Any]) -> Path:
    """An entry that all builds with the same plugins share. They need no lock on it."""
    with cache.entry(_key("kernels", {"plugins": options.get("plugins")})) as folder:
        (folder / "kernels").mkdir(exist_ok=True)
    return folder / "kernels"


def _key(identity: object, options: Mapping[str, Any]) -> str:
    plugins = metadata.entry_points(group="metasched")
    versions = sorted((each.name, each.dist.version) for each in plugins if each.dist)
    machine = host.machine(), sorted(host.features())
    chosen = {key: x for key, x in options.items() if key not in _NOT_OF_A_KEY and x is not None}
    store = Path(chosen.pop("db")).absolute() if "db" in chosen else None
    parts = _FORMAT, identity, versions, machine, store, _plain(chosen)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    """With the content of arrays and files, such as sample inputs and manifests."""
    if isinstance(value, Mapping):
        return sorted((key, _plain(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str | os.PathLike) and Path(value).is_file():
        return file_digest(Path(value))
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).hexdigest()
    return value
