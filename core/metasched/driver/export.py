"""Linking the winners, checking the very files that result, and writing them as an artifact."""

import dataclasses
import json
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from pathlib import Path

from metasched.artifact import folder as artifacts
from metasched.driver.session import Session
from metasched.errors import MetaschedError
from metasched.ir.program import Program
from metasched.language.trial import Candidate, Failure
from metasched.measure.bench import COMPILING
from metasched.measure.builder import Builder, Built

SCHEDULES = "schedules.json"


class ExportRefused(MetaschedError):
    """The program did not build, or failed its check. Nothing was written."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(f"nothing was exported, since the kernel failed. {failure}")
        self.failure = failure


def export(
    session: Session, winners: Sequence[Candidate], output: Path, latency: float | None
) -> None:
    bench, program = session.bench, session.program
    builders = [bench.builder] + [bench.checker] * (bench.checker is not bench.builder)
    links = [partial(_link, builder, program, winners, bench.new_folder()) for builder in builders]
    limits = dataclasses.replace(COMPILING, seconds=2 * COMPILING.seconds * len(winners))
    built, *stand_in = map(_passed, bench.workers.map(links, limits))
    if failure := bench.check(program.whole, stand_in[0] if stand_in else built):
        raise ExportRefused(failure)

    schedules = [
        {"workload": task.workload.to_json(), "trace": winner.trace.dumps()}
        for task, winner in zip(program.tasks, winners, strict=True)
    ]
    files = {name: path.read_bytes() for name, path in built.files.items()}
    description = {
        "name": program.name,
        "signature": dataclasses.asdict(built.signature),
        "target": dataclasses.asdict(session.target),
        "notes": {
            "metasched": metadata.version("metasched"),
            "latency_s": latency,
            "checked_on": str(bench.checker.target),
        },
    }
    artifacts.write(output, description, files | {SCHEDULES: json.dumps(schedules).encode()})


def _link(builder: Builder, program: Program, winners: Sequence[Candidate], folder: Path) -> Built:
    pairs = zip(program.tasks, winners, strict=True)
    linked = program.link([builder.stage(task.workload, winner) for task, winner in pairs])
    return builder.write(linked, folder, sum(winner.trace.error for winner in winners))


def _passed(outcome: Built | Failure) -> Built:
    if isinstance(outcome, Failure):
        raise ExportRefused(outcome)
    return outcome
