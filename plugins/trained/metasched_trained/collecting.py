"""Where timings come from: generated workloads that are surveyed here, and users' stores."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from metasched import UsageError
from metasched.rules import CpuTarget
from metasched.searching import Study, open_session, open_store, study_summaries

from . import files
from .model import TrainedModel
from .samples import Sample
from .survey import survey
from .workloads import FAMILIES, generate

_BUSY_PERCENT = 20
_LOOK_SECONDS = 0.3


def collect(
    folder: Path, seconds: float, target: str | None, threads: int | None
) -> Iterator[Sample]:
    """Survey workloads that the folder does not have, and add each to it as it is done.

    It waits while other programs use the processor, since they would spoil the timings.
    """
    known, end = {sample.workload for sample in files.read_all(folder)}, time.monotonic() + seconds
    wanted = ((family, seed) for seed in itertools.count() for family in FAMILIES)
    workloads = (generate(*each) for each in wanted if "{}/{}".format(*each) not in known)
    while time.monotonic() < end:
        if psutil.cpu_percent(_LOOK_SECONDS) > _BUSY_PERCENT:
            continue
        workload = next(workloads)
        with open_session(workload, {"target": target, "threads": threads}) as session:
            if not isinstance(session.target, CpuTarget):
                raise UsageError(f"the model is for processors, and not for {session.target}.")
            trials = survey(session, workload, TrainedModel())
        if sample := Sample.of(workload.name, _processor(session.target.key), trials):
            files.add(folder, [sample])
            yield sample


def samples_in_store(path: Path) -> list[Sample]:
    """Those of processors. They count as one family."""
    with contextlib.closing(open_store(path)) as store:
        found = [
            Sample.of(f"store/{x.name}", _processor(x.target), Study(store, x.id).trials())
            for x in study_summaries(store)
            if x.target.startswith(f"{CpuTarget.kind}:")
        ]
    return list(filter(None, found))


def _processor(target_key: str) -> str:
    target, device, *_ = target_key.split("|")
    return f"{target.partition(':')[2]} on {device}"
