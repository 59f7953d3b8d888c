"""A model on a bench: laying out its kernels and weights, and checking and timing them together."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from metasched.backends import (
    WEIGHTS,
    Assembly,
    Built,
    Layout,
    Program,
    Signature,
    files_in,
    size_requirements,
)
from metasched.runtime import STATE, WEIGHTS_INDEX, serialised
from metasched.searching import (
    Bench,
    Candidate,
    Failure,
    Limits,
    Measurer,
    Pick,
    Records,
    Session,
    Verdict,
    all_or_failure,
)
from metasched.sizes import value_of

from ..check import linked, probes
from ..variants import ModelData, Variant
from . import stepwise
from .layouts import agreeing_kernels, leaders_of
from .weights import WeightFiles, pack_weights

T = TypeVar("T")

_log = logging.getLogger("metasched.models")

_GROWTH = 4  # Packing can enlarge a weight, as Winograd's transform does.
_PACKED_BYTES_A_SECOND = 3e8


class ModelAssembly(Assembly):
    """It holds no state of its own: builds and weight files stay with the bench."""

    def __init__(self, bench: Bench, program: Program, model: ModelData) -> None:
        super().__init__(bench, program)
        self._model = model

    def lay_out(self, winners: Sequence[Candidate]) -> Layout | Failure:
        bench, shipped = self.bench, self._model.shipped
        kernels = all_or_failure(bench.build_once(list(zip(self.workloads, winners, strict=True))))
        if isinstance(kernels, Failure):
            return kernels
        _log.info("packing the weights and linking")
        files = {WEIGHTS: bench.new_folder(), WEIGHTS_INDEX: bench.new_folder()}
        variants = probes.entries(self._model)
        pack = partial(pack_weights, bench.checker, variants, kernels, self._weights)
        entries = self._alone(partial(pack, *files.values()))
        if isinstance(entries, Failure):
            return entries
        signatures, labels = list(map(self._signature, shipped)), [x.label for x in shipped]
        return Layout([x.signature for x in kernels], entries, signatures, files, labels)

    def check(
        self,
        winners: Sequence[Candidate],
        layout: Layout,
        folders: Sequence[Path],
        seconds: float,
        measurer: Measurer | None,
    ) -> Verdict | Failure:
        files = [{**files_in(folder), **layout.files} for folder in folders]
        if measurer and (verdict := measurer.measure_linked(self.program, files[0], seconds)):
            return verdict
        _log.info("checking the linked model against %s", self._model.framework)
        bench, model = self.bench, dataclasses.replace(self._model, weights={}, files={})
        timed = seconds if bench.checker is bench.builder else 0
        return self._alone(partial(linked.examine, bench.checker, model, files[-1], timed))

    def review(self, verdict: Verdict) -> list[str]:
        return linked.settle(self._model, verdict.doubts)

    def suspects(self, winners: Sequence[Candidate]) -> list[int]:
        """Those that fail alone. If none does, those that declare the most rounding."""
        failed = self.bench.failing(list(zip(self.workloads, winners, strict=True)))
        errors = [winner.trace.error for winner in winners]
        return failed or [n for n, error in enumerate(errors) if error > max(errors) / 2]

    def duration(self, latency: float, seconds: float, finalists: int) -> float:
        followers = [self.workloads[n] for n in self._followers]
        compiling = sum(map(self.bench.compile_seconds, [*self.workloads, *2 * followers]))
        copying = (5 + finalists) * self._model.weight_bytes / _PACKED_BYTES_A_SECOND
        return 2 + compiling + copying + seconds + 10 * latency

    def replacements(
        self,
        session: Session,
        records: Sequence[Records],
        picks: Sequence[Pick],
        measurer: Measurer | None,
        warnings: list[str],
    ) -> Mapping[int, Pick]:
        return agreeing_kernels(self._model, session, records, picks, measurer, warnings)

    def further_files(self) -> Mapping[str, bytes]:
        model, arguments = self._model, self._model.shipped[0].signature.state
        state = {STATE: serialised(arguments, model.state).tobytes()} if model.state else {}
        return {**state, **model.files}

    def race(
        self, finalists: Sequence[Sequence[Candidate]], seconds: float
    ) -> list[list[float | Failure]] | Failure:
        """As `Measurer.race_tasks`. Lineup k has each task's finalist k, or an earlier one."""
        count, size = max(map(len, finalists)), len(finalists)
        pairs = list(zip(self.workloads, finalists, strict=True))
        work = [(workload, own[k % len(own)]) for k in range(count) for workload, own in pairs]
        builds = all_or_failure(self.bench.build_once(work))
        if isinstance(builds, Failure):
            return builds
        times = self._time_tasks([builds[k * size : (k + 1) * size] for k in range(count)], seconds)
        if isinstance(times, Failure):
            return times
        return [
            # A reader may list a task that never runs.
            [row[n] / task.weight for row in times[: len(own)]] if times[0][n] else []
            for n, (task, own) in enumerate(zip(self.program.tasks, finalists, strict=True))
        ]

    def _time_tasks(
        self, lineups: Sequence[Sequence[Built]], seconds: float
    ) -> list[list[float]] | Failure:
        """For each lineup, the seconds that each task takes within the model, over all calls."""
        _log.info("timing the kernels inside the model")
        totals = [[0.0] * len(self.workloads) for _ in lineups]
        share = seconds / len(self._model.shipped)
        for variant in self._model.shipped:
            job = partial(stepwise.time_lineups, self.bench.builder, variant, lineups)
            times = self._alone(partial(job, self._weights, share), len(lineups))
            if isinstance(times, Failure):
                return times
            for total, row in zip(totals, times, strict=True):
                total[:] = map(sum, zip(total, row, strict=True))
        return totals

    def _signature(self, variant: Variant) -> Signature:
        needs = size_requirements(
            [value_of(extent, call.sizes) for extent in tensor.extents]
            for call in variant.calls
            for tensor in self.workloads[call.task].tensors
        )
        return dataclasses.replace(variant.signature, requirements=variant.requirements + needs)

    @cached_property
    def _followers(self) -> list[int]:
        return list(leaders_of(self._model, self.workloads))

    @property
    def _weights(self) -> WeightFiles:
        return WeightFiles.on(self.bench, self._model)

    def _alone(self, job: Callable[[], T], copies: int = 1) -> T | Failure:
        """Run in a fresh worker, whose threads are the target's and whose memory goes with it."""
        bench, tasks = self.bench, self.program.tasks
        nbytes = sum(task.weight * task.workload.nbytes for task in tasks)
        patience = sum(task.weight * bench.patience(task.workload) for task in tasks)
        memory = Limits.memory + _GROWTH * copies * nbytes + bench.runtime_bytes(*self.workloads)
        seconds = 20 * patience + bench.builder.backend.startup_seconds
        bench.end_workers()
        try:
            return bench.workers.run(job, Limits(seconds, memory, is_alone=True))
        finally:
            bench.workers.close()
