"""The store: every trial ever made, by workload, target and space."""

import json
import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.trial import UNTUNED, Candidate, Failure, Trial
from metasched.store import kinship, untrusted
from metasched.store.database import Database

_CANDIDATE = "fingerprint, trace, features"
_CODE = "coalesce(detail, trace)"
"""Equal for timed trials that are known to compile to the same."""
_RECENT_RELATIVES = 1000
_OLDER_FEATURES, _FEATURES = (139, 149), 653
"""The lengths that vectors had, and the one that they have."""


class Store(Database):
    """A SQLite file of every trial made, grouped into studies."""

    def study(self, workload: Workload, target: Target, space_key: str) -> "Study":
        """It is made if need be, and counts as the one tuned last."""
        with self.transaction():
            return self.enter(workload, target.key, space_key, time.time())

    def enter(self, workload: Workload, target_key: str, space_key: str, used: float) -> "Study":
        """As `study`, inside a transaction, for one that was tuned at the time `used`."""
        definition = zlib.compress(json.dumps(workload.to_json()).encode())
        key = (workload.key, target_key, space_key)
        family, extents = kinship.classify(workload)
        where = "WHERE (workload, target, space) = (?, ?, ?)"
        self.execute(
            "INSERT INTO studies SELECT NULL, ?, ?, ?, ?, ?, ?, ?, ? "
            f"WHERE NOT EXISTS (SELECT 1 FROM studies {where})",
            (*key, workload.name, definition, used, family, json.dumps(extents), *key),
        )
        self.execute(f"UPDATE studies SET used = max(used, ?) {where}", (used, *key))
        return Study(self, self.execute(f"SELECT id FROM studies {where}", key)[0][0])

    def studies(self, workload: Workload, target: Target) -> list["Study"]:
        """One for each space in which this workload was tuned for this target."""
        rows = self.execute(
            "SELECT id FROM studies WHERE workload = ? AND target = ?", (workload.key, target.key)
        )
        return [Study(self, study) for (study,) in rows]

    def relatives(self, workload: Workload, target: Target, limit: int) -> list["Study"]:
        """The studies of its family that have a good record, the nearest first."""
        return self._of_family(*kinship.classify(workload), target.key)[:limit]

    def _of_family(self, family: str, extents: Sequence[int], target_key: str) -> list["Study"]:
        rows = self.execute(
            "SELECT id, extents FROM studies WHERE family = ? AND target = ? AND EXISTS "
            "(SELECT 1 FROM trials WHERE study = studies.id AND standing IS NOT NULL) "
            "ORDER BY used DESC LIMIT ?",
            (family, target_key, _RECENT_RELATIVES),
        )
        with self.decoding():
            rows.sort(key=lambda row: kinship.distance(json.loads(row[1]), extents))
        return [Study(self, row[0]) for row in rows]

    def best(self, workload: Workload, target: Target, limit: int = 1) -> list[Trial]:
        """The fastest records for this workload and target, from any space."""
        records = [r for study in self.studies(workload, target) for r in study.best(limit)]
        return sorted(records, key=lambda record: record.latency)[:limit]

    def outcome(
        self, workload: Workload, target: Target, candidate: Candidate
    ) -> float | Failure | None:
        """What first came of measuring this very program, in any space."""
        rows = self._first_measured(workload, target, candidate)
        with self.decoding():
            return _outcome(*rows[0]) if rows else None

    def code(self, workload: Workload, target: Target, candidate: Candidate) -> bytes | None:
        """The digest of what it then compiled to."""
        rows = self._first_measured(workload, target, candidate)
        with self.decoding():
            return _code(*rows[0]) if rows else None

    def _first_measured(
        self, workload: Workload, target: Target, candidate: Candidate
    ) -> list[Any]:
        return self.execute(
            "SELECT latency, cause, detail FROM studies CROSS JOIN trials ON study = studies.id "
            "WHERE workload = ? AND target = ? AND fingerprint = ? ORDER BY trials.id LIMIT 1",
            (workload.key, target.key, candidate.fingerprint),
        )

    def latest_workload(self, target: Target) -> Workload | None:
        """The workload that was last tuned for `target`."""
        rows = self.execute(
            "SELECT id FROM studies WHERE target = ? ORDER BY used DESC LIMIT 1", (target.key,)
        )
        return Study(self, rows[0][0]).workload() if rows else None

    def trial(self, fingerprint: str, trace: bytes | None, features: bytes, *outcome: Any) -> Trial:
        """From a row. `outcome` is a latency, and perhaps a failure's cause and detail."""
        with self.decoding():
            result = _outcome(*outcome)
            if trace is None and isinstance(result, Failure):
                return Trial(None, result)
            if not (isinstance(trace, bytes) and isinstance(fingerprint, str)):
                raise ValueError("a timed trial lacks its program")
            decisions = untrusted.decisions_in(trace)
            vector = np.frombuffer(features, "<f4")
            if vector.size in _OLDER_FEATURES:  # A cost model needs all of one length.
                vector = np.pad(vector, (0, _FEATURES - vector.size))
            return Trial(Candidate(fingerprint, trace, decisions, vector), result, _code(*outcome))


@dataclass
class Study:
    """The trials of one workload, on one target, in one space."""

    store: Store
    id: int
    _entries_closed: float = field(default=math.inf, compare=False)
    """When the contenders were last picked. Another tuner's later trials have lost no final."""

    def size(self) -> int:
        return int(
            self.store.execute("SELECT count(*) FROM trials WHERE study = ?", (self.id,))[0][0]
        )

    def workload(self) -> Workload:
        rows = self.store.execute("SELECT definition FROM studies WHERE id = ?", (self.id,))
        with self.store.decoding():
            return untrusted.workload_in(rows[0][0])

    def relatives(self, limit: int) -> list["Study"]:
        """Other studies of its family and target that have a good record, the nearest first."""
        query = "SELECT family, extents, target FROM studies WHERE id = ?"
        with self.store.decoding():
            nearest = [
                study
                for family, extents, target in self.store.execute(query, (self.id,))  # Or pruned.
                for study in self.store._of_family(family, json.loads(extents), target)
            ]
        return [study for study in nearest if study.id != self.id][:limit]

    def trials(self, limit: int | None = None) -> list[Trial]:
        """In the order in which they were made."""
        rows = self.store.execute(
            f"SELECT {_CANDIDATE}, latency, cause, detail FROM trials "
            "WHERE study = ? AND fingerprint IS NOT ? ORDER BY id LIMIT ?",
            (self.id, UNTUNED.fingerprint, -1 if limit is None else limit),
        )
        return [self.store.trial(*row) for row in rows]

    def best(self, limit: int) -> list[Trial]:
        """The fastest, each with the latency that it competes with."""
        rows = self.store.execute(
            f"SELECT {_CANDIDATE}, standing FROM trials WHERE study = ? AND standing IS NOT NULL "
            "ORDER BY standing LIMIT ?",
            (self.id, limit),
        )
        return [self.store.trial(*row) for row in rows]

    def created(self) -> list[float]:
        """When each of `trials` was added, in seconds since the epoch."""
        rows = self.store.execute(
            "SELECT created + 0 FROM trials WHERE study = ? AND fingerprint IS NOT ? ORDER BY id",
            (self.id, UNTUNED.fingerprint),
        )
        return [created for (created,) in rows]

    def contenders(self, limit: int) -> list[Trial]:
        """The fastest of the last final's kernels and those measured since.

        Programs that compile to the same code share one timing, and only the first of them counts.
        """
        self._entries_closed = time.time()
        rows = self.store.execute(
            f"SELECT {_CANDIDATE}, standing, min(id) FROM trials WHERE study = ? AND standing "
            "IS NOT NULL AND cause IS NULL AND fingerprint != ? "
            f"GROUP BY standing, {_CODE} ORDER BY standing, min(id) LIMIT ?",
            (self.id, UNTUNED.fingerprint, limit),
        )
        return [self.store.trial(*row[:4]) for row in rows]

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
            else (outcome, None, trial.code and trial.code.hex(), outcome)
        )
        self.store.execute(
            "INSERT OR IGNORE INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (self.id, *identity, *result, time.time()),
        )

    def add_loser(self, trial: Trial) -> None:
        """Record a trial that came after the final, and must not displace its winner."""
        assert trial.candidate is not None
        with self.store.transaction():
            self.add(trial)
            self.store.execute(
                "UPDATE trials SET standing = NULL WHERE study = ? AND fingerprint = ?",
                (self.id, trial.candidate.fingerprint),
            )

    def settle(self, final: Sequence[Trial]) -> None:
        """Record a final. Its careful timings supersede the search's quick ones."""
        with self.store.transaction():
            for trial in final:
                self.add(trial)
            self.store.execute(
                "UPDATE trials SET standing = NULL WHERE study = ? AND standing IS NOT NULL "
                "AND created NOT BETWEEN ? AND ?",
                (self.id, self._entries_closed, time.time()),
            )
            self.revise(final)

    def retrace(self, candidate: Candidate) -> None:
        """Replace the trace of the trial that is this very program."""
        self.store.execute(
            "UPDATE trials SET trace = ? WHERE study = ? AND fingerprint = ?",
            (candidate.packed_trace, self.id, candidate.fingerprint),
        )

    def revise(self, trials: Sequence[Trial]) -> None:
        """Record what came of measuring candidates again."""
        for trial in trials:
            assert trial.candidate is not None
            rows = "study = ?1 AND fingerprint = ?2"
            if isinstance(trial.outcome, Failure):
                change = "standing = NULL, latency = NULL, cause = ?3, detail = ?4"
                values: tuple[object, ...] = (trial.outcome.cause, trial.outcome.detail)
                if trial.outcome.cause in ("wrong", "crash"):
                    # So are the programs that compile to the same code.
                    code = f"SELECT {_CODE} FROM trials WHERE {rows}"
                    twins = f"cause IS NULL AND {_CODE} = ({code})"
                    rows = f"study = ?1 AND (fingerprint = ?2 OR {twins})"
            else:
                change, values = "standing = ?3", (trial.outcome,)
            self.store.execute(
                f"UPDATE trials SET {change} WHERE {rows}",
                (self.id, trial.candidate.fingerprint, *values),
            )


def _code(latency: Any, cause: Any = None, detail: Any = None) -> bytes | None:
    return bytes.fromhex(detail) if cause is None and detail else None


def _outcome(latency: Any, cause: Any = None, detail: Any = None) -> float | Failure:
    if cause is not None:
        return Failure(cause, str(detail))
    if not (isinstance(latency, float) and 0 < latency < math.inf):
        raise ValueError(f"a latency is not a positive number, but {latency!r:.40}")
    return latency
