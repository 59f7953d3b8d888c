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
from metasched.language.trial import UNTUNED, Candidate, Failure, Trial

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
    UNIQUE (workload, target, space)
);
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


def default_path() -> Path:
    if chosen := os.environ.get("METASCHED_DB"):
        return Path(chosen)
    return platformdirs.user_data_path("metasched") / "records.db"


class Store:
    """Each write is committed before it returns, so a killed process loses no finished trial."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = default_path() if path is None else Path(path)
        with self._explained():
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
        with self.transaction():
            self.execute(
                "INSERT INTO studies VALUES (NULL, ?, ?, ?, ?, ?, ?) ON CONFLICT "
                "(workload, target, space) DO UPDATE SET used = excluded.used",
                (*key, workload.name, definition, time.time()),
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

    def latest_workload(self, target: Target) -> Workload | None:
        """The workload that was last tuned for `target`."""
        rows = self.execute(
            "SELECT definition FROM studies WHERE target = ? ORDER BY used DESC LIMIT 1",
            (target.key,),
        )
        with self._explained():
            return Workload.from_json(json.loads(zlib.decompress(rows[0][0]))) if rows else None

    def candidate(self, fingerprint: str, trace: bytes, features: bytes) -> Candidate:
        with self._explained():
            decisions = Candidate(fingerprint, trace).trace.decisions
            return Candidate(fingerprint, trace, decisions, np.frombuffer(features, "<f4"))

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self._explained():
            return self._db.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._explained(), self._db:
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
    def _explained(self) -> Iterator[None]:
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

    def trials(self) -> list[Trial]:
        rows = self.store.execute(
            f"SELECT {_CANDIDATE}, latency, cause, detail FROM trials "
            "WHERE study = ? AND fingerprint IS NOT ? ORDER BY id",
            (self.id, UNTUNED.fingerprint),
        )
        return [
            Trial(
                None if trace is None else self.store.candidate(fingerprint, trace, features),
                latency if cause is None else Failure(cause, detail),
            )
            for fingerprint, trace, features, latency, cause, detail in rows
        ]

    def contenders(self, limit: int) -> list[Trial]:
        """The fastest of the last final's kernels and those measured since."""
        rows = self.store.execute(
            f"SELECT {_CANDIDATE}, standing FROM trials WHERE study = ? AND standing IS NOT NULL "
            "AND fingerprint != ? ORDER BY standing LIMIT ?",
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
