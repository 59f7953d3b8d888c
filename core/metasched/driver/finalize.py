"""What follows a search: the final and the export, and how much time to leave for them."""

import math
from dataclasses import replace
from pathlib import Path

from metasched.driver.export import TIMING_SECONDS, Exported, export
from metasched.driver.picks import Pick, picks
from metasched.driver.records import Records
from metasched.driver.session import Session
from metasched.errors import MetaschedError
from metasched.ir.program import Task
from metasched.language.trial import Candidate, Failure
from metasched.measure.measurer import Measurer
from metasched.search.final import Final
from metasched.search.loop import Search

_SENT_BYTES_A_SECOND = 5e7


class Finalizer:
    def __init__(self, session: Session, measurer: Measurer, time: float | None) -> None:
        """`time` is the budget of the whole run."""
        self._session = session
        self._measurer = measurer
        self._final = Final(session.program, measurer, time)

    def duration(self, search: Search) -> float:
        """How long `finalize` will take, on the generous side."""
        session, final, executor = self._session, self._final, self._session.executor
        latency = sum(t.task.weight * t.best for t in search.tasks if math.isfinite(t.best))
        seconds = final.duration(latency)
        seconds += session.assembly.duration(latency, TIMING_SECONDS, final.finalists)

        compiles = [session.bench.compile_seconds(t.task.workload) for t in search.tasks]
        # The machine that holds a cluster's final has built few of the finalists.
        if executor.is_remote or not session.program.has_one_call:
            for task, each in zip(search.tasks, compiles, strict=True):
                finalists = min(final.finalists, 1 + len(task.state.trials))
                seconds += 1.5 * each * finalists / executor.compilers

        # The weights go to a cluster twice, and come back packed.
        sent = 3 * session.program.weight_bytes * executor.is_remote
        return seconds + sent / _SENT_BYTES_A_SECOND

    def finalize(self, search: Search, output: Path | None) -> tuple[Exported, float | None]:
        """What was exported, and the untuned program's latency if that was measured."""
        contenders = list(map(self._final.contenders, search.tasks))
        rankings, records = self._final.hold(contenders, self._default), []
        for task, ranking in zip(search.tasks, rankings, strict=True):
            ranking.record(task.study)
            history = [*ranking.failed, *task.state.trials]
            records.append(Records(ranking.best, history.copy, task.study))
        exported = export(self._session, records, output, self._measurer)
        if exported.latency is None and self._session.program.has_one_call:
            latencies = map(self._latency, self._session.program.tasks, exported.kernels)
            exported = replace(exported, latency=sum(latencies))
        untuned = [ranking.untuned_latency or 0 for ranking in rankings]
        return exported, sum(untuned) if all(untuned) else None

    def _default(self, task: int) -> Candidate:
        workload = self._session.program.tasks[task].workload
        return next(picks(self._session.proposer(workload), Records(), [])).candidate

    def _latency(self, task: Task, kernel: Pick) -> float:
        """For the one that took the place of finalists that all failed their export."""
        (outcome,) = self._measurer.race(task.workload, [kernel.candidate], self._final.seconds)
        if isinstance(outcome, Failure):
            raise MetaschedError(f"{task.workload.name} could not be timed. {outcome}")
        return outcome
