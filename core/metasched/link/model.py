"""The linker for a model: one library for all its kernels, and one file for its packed weights."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from metasched.ir.limits import size_requirements
from metasched.ir.model import Variant
from metasched.language.trial import Candidate, Failure, all_or_failure
from metasched.link import packing
from metasched.link.linker import Linked, Linker
from metasched.measure import probes, whole
from metasched.measure.bench import COMPILING
from metasched.measure.builder import Builder
from metasched.measure.measurer import LocalMeasurer, Measurer
from metasched.measure.model_bench import ModelBench
from metasched.measure.weights import PACKED_BYTES_A_SECOND
from metasched.plugins.backend import WEIGHTS
from metasched.workers.pool import Limits
from metasched_runtime.executable import WEIGHTS_INDEX
from metasched_runtime.signature import Signature
from metasched_runtime.sizes import value_of

_log = logging.getLogger(__name__)


class ModelLinker(ModelBench, Linker):
    is_one_kernel = False

    def link(
        self, winners: Sequence[Candidate], seconds: float, measurer: Measurer | None = None
    ) -> Linked | Failure:
        libraries = self._libraries(winners)
        if isinstance(libraries, Failure):
            return libraries
        files, bench = libraries[0], self._bench
        verdict = measurer.measure_linked(self._program, files, seconds) if measurer else None
        if verdict is None and bench.checker is bench.builder:
            local = LocalMeasurer(bench, may_share_cores=True)
            verdict = local.measure_linked(self._program, files, seconds)
        elif verdict is None:
            verdict = self.examine(libraries[-1], 0)
        if isinstance(verdict, Failure):
            return verdict
        return Linked(files, list(map(self._signature, self._model.shipped)), verdict)

    def review(self, linked: Linked) -> list[str]:
        assert linked.verdict is not None
        return whole.settle(self._source, linked.verdict.doubts)

    def suspects(self, winners: Sequence[Candidate]) -> list[int]:
        """Those that fail alone. If none does, those that declare the most rounding."""
        failed = self._bench.failing(list(zip(self._workloads, winners, strict=True)))
        errors = [winner.trace.error for winner in winners]
        return failed or [n for n, error in enumerate(errors) if error > max(errors) / 2]

    def duration(self, latency: float, seconds: float) -> float:
        compiling = sum(map(self._bench.compile_seconds, self._workloads))
        copying = 5 * self.weight_bytes / PACKED_BYTES_A_SECOND
        return 2 + compiling + copying + seconds + 10 * latency

    def _signature(self, variant: Variant) -> Signature:
        needs = size_requirements(
            [value_of(extent, call.sizes) for extent in tensor.extents]
            for call in variant.calls
            for tensor in self._workloads[call.task].tensors
        )
        return dataclasses.replace(variant.signature, requirements=variant.requirements + needs)

    def _libraries(self, winners: Sequence[Candidate]) -> list[Mapping[str, Path]] | Failure:
        """The files for each of the bench's builders."""
        bench, work = self._bench, list(zip(self._workloads, winners, strict=True))
        kernels = all_or_failure(bench.build_once(work))
        if isinstance(kernels, Failure):
            return kernels
        _log.info("packing the weights and linking")
        weights, index = bench.new_folder(), bench.new_folder()
        variants = probes.entries(self._model)
        pack = partial(packing.pack_weights, bench.checker, variants, kernels, self._weights)
        entries = self._alone(partial(pack, weights, index))
        if isinstance(entries, Failure):
            return entries

        def job(builder: Builder) -> Callable[[], dict[str, Path]]:
            is_checker = builder == bench.checker
            own = [
                packing.Kernel(builder, *item, built, None if is_checker else bench.new_folder())
                for item, built in zip(work, kernels, strict=True)
            ]
            return partial(packing.link, builder, own, entries, bench.new_folder())

        limits = Limits(COMPILING.seconds * (1 + len(work)), 4 * COMPILING.memory, "compile")
        libraries = all_or_failure(bench.workers.map(list(map(job, bench.builders)), limits))
        if isinstance(libraries, Failure):
            return libraries
        return [files | {WEIGHTS: weights, WEIGHTS_INDEX: index} for files in libraries]
