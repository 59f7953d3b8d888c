"""One artifact from several, each of which is the same program for another processor."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from metasched.ir.calls import ALIGNMENT
from metasched_runtime.artifact import Artifact
from metasched_runtime.executable import WEIGHTS, WEIGHTS_INDEX, WEIGHTS_PLACES


def with_shared_weights(builds: Sequence[Artifact], scratch: Path) -> list[Artifact]:
    """Their weights move to one file, in which those that are packed alike lie once."""
    if WEIGHTS_INDEX not in builds[0].files:
        return list(builds)
    shared, starts, results = scratch / WEIGHTS, dict[str, int](), []
    with shared.open("wb") as file:
        for number, build in enumerate(builds):
            own = np.memmap(build.files[WEIGHTS], mode="r")
            index = []
            for start, size, digest in json.loads(build.files[WEIGHTS_INDEX].read_bytes()):
                if digest not in starts:
                    starts[digest] = file.tell()
                    file.write(own[start : start + size].data)
                    file.write(bytes(-size % ALIGNMENT))
                index.append((starts[digest], size, digest))
            places = np.array([start for start, _, _ in index] or [0], np.int64)
            files = {name: scratch / f"{number}-{name}" for name in (WEIGHTS_INDEX, WEIGHTS_PLACES)}
            files[WEIGHTS_INDEX].write_text(json.dumps(index))
            places.tofile(files[WEIGHTS_PLACES])
            results.append(replace(build, files={**build.files, **files, WEIGHTS: shared}))
        file.write(bytes(ALIGNMENT))  # A file cannot be mapped if it is empty.
    return results
