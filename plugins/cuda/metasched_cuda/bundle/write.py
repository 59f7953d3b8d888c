"""Writing a bundle: candidates as .cu files, and what measure.py needs to check and time them."""

import dataclasses
import json
import random
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from metasched import Settings, UsageError
from metasched.rules import Space
from metasched.searching import (
    Candidate,
    Deadline,
    Failure,
    Recipe,
    Session,
    open_session,
)

from .. import library
from ..architecture import CudaTarget
from ..binding import PLAIN
from . import cublas, measure


def write_bundle(
    workload: str, folder: Path, n: int, seed: int, **settings: Unpack[Settings]
) -> int:
    """Write the space's default and `n - 1` draws, less any repeats. Returns how many there are."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder. Choose a new one for the bundle.")
    with open_session(workload, settings, compiles=False) as session:
        if names := session.program.tasks[0].workload.size_names:
            raise UsageError(
                f"a bundle holds an operator of fixed sizes, and {session.program.name} leaves "
                f"{', '.join(names)} open. Give numbers, or use tune on the machine with the GPU."
            )
        if not isinstance(session.target, CudaTarget) or len(session.program.tasks) != 1:
            raise UsageError("a bundle holds one operator, for a target such as cuda:sm_90.")
        rng, subject = random.Random(seed), session.program.tasks[0].workload
        recipes = [Recipe(), *(Recipe(rng.getrandbits(32), explore=1.0) for _ in range(n - 1))]
        drawn = _draw(session, session.space, recipes)
        (reference,) = _draw(session, PLAIN, [Recipe()])
        candidates = {f"candidate_{number:03}": c for number, c in enumerate(drawn)}

        programs, sources = {}, {}
        for name, candidate in {measure.REFERENCE: reference, **candidates}.items():
            staged = session.stage(subject, candidate)
            sources[name] = session.source(staged)
            programs[name] = _describe(candidate) | {
                "packed": [argument.nbytes for argument in staged.signature.packed],
                "kept": staged.signature.kept,
            }
        if source := cublas.source(subject, session.target.arch):
            sources[measure.CUBLAS] = source
            constants = [a for a in subject.arguments if a.kind == "constant"]
            programs[measure.CUBLAS] = {"packed": [], "kept": [*range(len(constants))], "error": 0}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, source in sources.items():
                (folder / f"{name}.cu").write_text(source)
            for module in (library, measure):
                shutil.copy(str(module.__file__), folder)
            errors = {0.0, *(float(candidate.trace.error) for candidate in drawn)}
            cases = _write_cases(session, errors, folder / measure.CASES)
            manifest = _manifest(session) | {"programs": programs, "cases": cases}
            (folder / measure.MANIFEST).write_text(json.dumps(manifest))
        except OSError as error:
            problem = f"cannot write to {folder}: {error.strerror}. Choose another."
            raise UsageError(problem) from None
    return len(candidates)


def _draw(session: Session, space: Space, recipes: list[Recipe]) -> list[Candidate]:
    workload = session.program.tasks[0].workload
    outcomes = session.proposer(workload, space).attempt(recipes, Deadline())
    distinct = {c.fingerprint: c for c in outcomes.values() if not isinstance(c, Failure)}
    if not distinct:
        raise UsageError(f"the space '{space.name}' gave no valid program. {outcomes[0]}")
    return list(distinct.values())


def _describe(candidate: Candidate) -> dict[str, Any]:
    return {
        "fingerprint": candidate.fingerprint,
        "trace": candidate.packed_trace.hex(),
        "features": candidate.features.tolist(),
        "error": candidate.trace.error,
    }


def _write_cases(session: Session, errors: set[float], path: Path) -> list[list[Any]]:
    """The inputs of the result check, and the limits that it sets for each declared error.

    For each case and argument it gives a number's value, or the type of an output's limits.
    """
    workload, cases = session.program.tasks[0].workload, []
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number, case in enumerate(session.bench.cases(workload)):
            values = case.load(workload.arguments)
            expected, notes = case.expectations(workload, values), list[Any]()
            for n, (argument, value) in enumerate(zip(workload.arguments, values, strict=True)):
                notes.append(value.item() if argument.is_scalar else None)
                if n not in expected:
                    archive.writestr(f"{number}/{n}", value.tobytes())
                    continue
                for error in errors:
                    limits = np.stack(expected[n].limits(error))
                    archive.writestr(f"{number}/{n}/{error}", limits.tobytes())
                    notes[n] = limits.dtype.name
            cases.append(notes)
    return cases


def _manifest(session: Session) -> dict[str, Any]:
    workload = session.program.tasks[0].workload
    return {
        "format": measure.FORMAT,
        "arch": session.target.arch,
        "space": session.space.key,
        "workload": workload.to_json(),
        "arguments": [dataclasses.asdict(a) | {"nbytes": a.nbytes} for a in workload.arguments],
    }
