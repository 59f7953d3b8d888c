"""An operator's assembly. A call takes one step, that of the kernel for its sub-range."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import tvm_ffi

from metasched.ir.calls import Entry, Place, Step
from metasched.ir.limits import size_requirements
from metasched.ir.program import Task
from metasched.ir.staging import Staged
from metasched.language.trial import Candidate, Failure
from metasched.link.assembly import Assembly, Layout
from metasched.measure.bench import COMPILING
from metasched.measure.builder import Builder, Built
from metasched.measure.measurer import Measurer
from metasched_runtime.signature import Argument, Signature
from metasched_runtime.sizes import Extent, minimum

_CHECKED_BYTES_A_SECOND = 3e7


class OperatorAssembly(Assembly):
    def lay_out(self, winners: Sequence[Candidate]) -> Layout | Failure:
        job = partial(_lay_out, self.bench.builder, self.program.tasks, winners)
        return self.bench.workers.run(job, COMPILING)

    def check(
        self,
        winners: Sequence[Candidate],
        layout: Layout,
        folders: Sequence[Path],
        seconds: float,
        measurer: Measurer | None,
    ) -> Failure | None:
        built = Built(folders[-1], layout.signatures[0], max(x.trace.error for x in winners))
        return next(filter(None, (self.bench.check(each, built) for each in self.workloads)), None)

    def suspects(self, winners: Sequence[Candidate]) -> list[int]:
        work = list(zip(self.workloads, winners, strict=True))
        return (self.bench.failing(work) if work[1:] else []) or list(range(len(work)))

    def duration(self, latency: float, seconds: float, finalists: int) -> float:
        compiling = 3.5 * sum(map(self.bench.compile_seconds, self.workloads))
        return 0.6 + compiling + sum(x.nbytes for x in self.workloads) / _CHECKED_BYTES_A_SECOND


def _lay_out(builder: Builder, tasks: Sequence[Task], winners: Sequence[Candidate]) -> Layout:
    kernels = list(map(builder.stage, (task.workload for task in tasks), winners))
    signatures = [kernel.signature for kernel in kernels]
    packed, shares, preparing = _packings(kernels)
    kept = sorted({n for each in signatures for n in each.kept})
    needs = size_requirements(tensor.extents for tensor in tasks[0].workload.tensors)
    whole = replace(signatures[0], packed=tuple(packed), kept=tuple(kept), requirements=needs)

    varying, steps = range(len(kept) + len(packed), len(whole.parameters)), []
    is_unserved: Extent = 0
    for n, task in enumerate(tasks):
        own = *map(kept.index, signatures[n].kept), *(len(kept) + at for at in shares[n])
        serves = 0 if task.serves is None else task.serves
        steps.append(Step(n, _arguments([*own, *varying]), when=minimum(is_unserved, serves)))
        is_unserved = minimum(is_unserved, -1 - serves)

    entries = [Entry(Signature(whole.parameters), tuple(steps))]
    if preparing:
        parameters = Signature((*whole.constants, *packed))
        entries.append(Entry(parameters, tuple(preparing), function="prepare"))
    return Layout(signatures, entries, [whole])


def _packings(kernels: Sequence[Staged]) -> tuple[list[Argument], list[range], list[Step]]:
    """What they pack, each one's share of that, and the steps. Equal packings are made once."""
    packed, shares, steps = list[Argument](), list[range](), list[Step]()
    for n, kernel in enumerate(kernels):
        own, count = kernel.signature.packed, len(kernel.signature.constants)
        alike = (x.kernel for x in steps if own and _pack_alike(kernels[x.kernel], kernel))
        if (earlier := next(alike, None)) is not None:
            shares.append(shares[earlier])
            continue
        shares.append(range(len(packed), len(packed) + len(own)))
        packed += own
        if own:
            steps.append(Step(n, _arguments([*range(count), *(count + at for at in shares[n])])))
    return packed, shares, steps


def _pack_alike(a: Staged, b: Staged) -> bool:
    return tvm_ffi.structural_equal(a.module["prepare"], b.module["prepare"])


def _arguments(positions: Iterable[int]) -> tuple[Place, ...]:
    return tuple(Place("argument", position) for position in positions)
