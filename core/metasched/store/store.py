"""The store: every trial ever made, by workload, target and space."""

import contextlib
import json
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from metasched.errors import StoreError
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.trace import Trace
from metasched.language.trial import UNTUNED, Candidate, Cause, Failure, Trial
from metasched.store import kinship

FORMAT = 1
_APPLICATION_ID = 0x4D534348  # "MSCH"

_SCHEMA = """
CREATE TABLE studies (
    id INTEGER PRIMARY KEY,
    workload TEXT NOT NULL,    -- Workload.key
    target TEXT NOT NULL,      -- Target.key
    space TEXT NOT NULL,       -- Space.key
    name TEXT NOT NULL,
    definition BLOB NOT NULL,  -- The workload, as compressed JSON.
    used REAL NOT NULL,
    family TEXT,               -- With the extents, as JSON, what `kinship.classify` gives.
    extents TEXT,
    UNIQUE (workload, target, space)
);
CREATE INDEX families ON studies (family, target, used);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY,
    study INTEGER NOT NULL REFERENCES studies,
    fingerprint TEXT,
    trace BLOB,                -- Compressed JSON. NULL where the rules themselves failed.
    features BLOB,
    latency REAL,
    cause TEXT,
    detail TEXT,
    standing REAL,             -- The latency that it competes with. NULL once it has lost a final.
    created REAL NOT NULL,
    UNIQUE (study, fingerprint)
);
CREATE INDEX standings ON trials (study, standing) WHERE standing IS NOT NULL
"""
_CANDIDATE = "fingerprint, trace, features"
_RECENT_RELATIVES = 1000


def default_path() -> Path:
    if chosen := os.environ.get("METASCHED_DB"):
        return Path(chosen)
    return platformdirs.user_data_path("metasched") / "records.db"


class Store:
    """Each write is committed before it returns, so a killed process loses no finished trial."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = default_path() if path is None else Path(path)
        with self.explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self.path, timeout=60, isolation_level=None)
        try:
            self._initialise()
        except StoreError:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def study(self, workload: Workload, target: Target, space_key: str) -> "Study":
        definition = zlib.compress(json.dumps(workload.to_json()).encode())
        key = (workload.key, target.key, space_key)
        family, extents = kinship.classify(workload)
        with self.transaction():
            self.execute(
                "INSERT INTO studies VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT "
                "(workload, target, space) DO UPDATE SET used = excluded.used",
                (*key, workload.name, definition, time.time(), family, json.dumps(extents)),
            )
            rows = self.execute(
                "SELECT id FROM studies WHERE (workload, target, space) = (?, ?, ?)", key
            )
        return Study(self, rows[0][0])

    def best(self, workload: Workload, target: Target, limit: int = 1) -> list[Trial]:
        """The fastest records for this workload and target, from any space."""
        rows = self.execute(
            f"SELECT {_CANDIDATE}, standing FROM trials JOIN studies ON study = studies.id "
            "WHERE workload = ? AND target = ? AND standing IS NOT NULL ORDER BY standing LIMIT ?",
            (workload.key, target.key, limit),
        )
        return [Trial(self.candidate(*row[:3]), row[3]) for row in rows]

    def outcome(
        self, workload: Workload, target: Target, candidate: Candidate
    ) -> float | Failure | None:
        """What first came of measuring this very program, in any space."""
        rows = self.execute(
            "SELECT latency, cause, detail FROM studies CROSS JOIN trials ON study = studies.id "
            "WHERE workload = ? AND target = ? AND fingerprint = ? ORDER BY trials.id LIMIT 1",
            (workload.key, target.key, candidate.fingerprint),
        )
        return _outcome(*rows[0]) if rows else None

    def latest_workload(self, target: Target) -> Workload | None:
        """The workload that was last tuned for `target`."""
        rows = self.execute(
            "SELECT id FROM studies WHERE target = ? ORDER BY used DESC LIMIT 1", (target.key,)
        )
        return Study(self, rows[0][0]).workload() if rows else None

    def candidate(self, fingerprint: str, trace: bytes, features: bytes) -> Candidate:
        with self.explained():
            decisions = Trace.decisions_in(zlib.decompress(trace).decode())
            return Candidate(fingerprint, trace, decisions, np.frombuffer(features, "<f4"))

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self.explained():
            return self._db.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self.explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _initialise(self) -> None:
        if not self.execute("SELECT 1 FROM sqlite_master"):
            with self.transaction():
                if not self.execute("SELECT 1 FROM sqlite_master"):  # Another may have been first.
                    for statement in _SCHEMA.split(";\n"):
                        self.execute(statement)
                    self.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                    self.execute(f"PRAGMA user_version = {FORMAT}")
        if self.execute("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise StoreError(f"{self.path} is another program's database. Choose another --db.")
        [(found,)] = self.execute("PRAGMA user_version")
        if found != FORMAT:
            raise StoreError(
                f"{self.path} has store format {found}, and this metasched reads format {FORMAT}. "
                "Upgrade metasched, or choose another --db."
            )
        self.execute("PRAGMA synchronous = NORMAL")

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn what a damaged or unwritable store raises into a `StoreError`."""
        try:
            yield
        except (sqlite3.Error, OSError, zlib.error, json.JSONDecodeError) as error:
            raise StoreError(
                f"cannot use the store {self.path}: {error}. Mend that, or choose another --db."
            ) from error


@dataclass(frozen=True)
class Study:
    """The trials of one workload, on one target, in one space."""

    store: Store
    id: int

    def size(self) -> int:
        return int(
            self.store.execute("SELECT count(*) FROM trials WHERE study = ?", (self.id,))[0][0]
        )

    def workload(self) -> Workload:
        rows = self.store.execute("SELECT definition FROM studies WHERE id = ?", (self.id,))
        with self.store.explained():
            return Workload.from_json(json.loads(zlib.decompress(rows[0][0])))

    def relatives(self, limit: int) -> list["Study"]:
        """Other studies of its family and target that have a good record, the nearest first."""
        rows = self.store.execute(
            "SELECT other.id, other.extents, own.extents FROM studies own JOIN studies other "
            "USING (family, target) WHERE own.id = ? AND other.id != own.id AND EXISTS "
            "(SELECT 1 FROM trials WHERE study = other.id AND standing IS NOT NULL) "
            "ORDER BY other.used DESC LIMIT ?",
            (self.id, _RECENT_RELATIVES),
        )
        with self.store.explained():
            rows.sort(key=lambda row: kinship.distance(*map(json.loads, row[1:])))
        return [Study(self.store, row[0]) for row in rows[:limit]]

    def trials(self, limit: int | None = None) -> list[Trial]:
        """In the order in which they were made."""
        rows = self.store.execute(
            f"SELECT {_CANDIDATE}, latency, cause, detail FROM trials "
            "WHERE study = ? AND fingerprint IS NOT ? ORDER BY id LIMIT ?",
            (self.id, UNTUNED.fingerprint, -1 if limit is None else limit),
        )
        return [
            Trial(
                None if trace is None else self.store.candidate(fingerprint, trace, features),
                _outcome(*outcome),
            )
            for fingerprint, trace, features, *outcome in rows
        ]

    def contenders(self, limit: int) -> list[Trial]:
        """The fastest of the last final's kernels and those measured since.

        Programs that compile to the same code share one timing, and only the first of them counts.
        """
        rows = self.store.execute(
            f"SELECT {_CANDIDATE}, standing, min(id) FROM trials WHERE study = ? AND standing "
            "IS NOT NULL AND fingerprint != ? GROUP BY standing ORDER BY standing LIMIT ?",
            (self.id, UNTUNED.fingerprint, limit),
        )
        return [Trial(self.store.candidate(*row[:3]), row[3]) for row in rows]

    def add(self, trial: Trial) -> None:
        candidate, outcome = trial.candidate, trial.outcome
        identity = (
            (
                candidate.fingerprint,
                candidate.packed_trace,
                candidate.features.astype("<f4").tobytes(),
            )
            if candidate
            else (None, None, None)
        )
        result = (
            (None, outcome.cause, outcome.detail, None)
            if isinstance(outcome, Failure)
            else (outcome, None, None, outcome)
        )
        self.store.execute(
            "INSERT OR IGNORE INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (self.id, *identity, *result, time.time()),
        )

    def settle(self, final: Sequence[Trial]) -> None:
        """Record a final. Its careful timings supersede the search's quick ones."""
        with self.store.transaction():
            for trial in final:
                self.add(trial)
            self.store.execute(
                "UPDATE trials SET standing = NULL WHERE study = ? AND standing IS NOT NULL",
                (self.id,),
            )
            self.revise(final)

    def revise(self, trials: Sequence[Trial]) -> None:
        """Record what came of measuring candidates again."""
        for trial in trials:
            assert trial.candidate is not None
            if isinstance(trial.outcome, Failure):
                change = "standing = NULL, latency = NULL, cause = ?, detail = ?"
                values: tuple[object, ...] = (trial.outcome.cause, trial.outcome.detail)
            else:
                change, values = "standing = ?", (trial.outcome,)
            self.store.execute(
                f"UPDATE trials SET {change} WHERE study = ? AND fingerprint = ?",
                (*values, self.id, trial.candidate.fingerprint),
            )


def _outcome(latency: float, cause: Cause | None, detail: str) -> float | Failure:
    return latency if cause is None else Failure(cause, detail)
