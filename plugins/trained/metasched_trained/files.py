"""A folder of timings: a file for each processor, of NumPy arrays compressed with xz."""

import io
import lzma
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metasched import UsageError
from metasched.commands import write_result
from metasched.searching import FEATURES_VERSION

from .samples import Nests, Sample

_SUFFIX = ".npz.xz"
_STEPS, _FINE_STEPS = 4, 128
"""To a doubling, in which features are kept. Cycles and latencies take the fine ones."""


def read_all(folder: Path) -> list[Sample]:
    return [sample for path in sorted(folder.glob(f"*{_SUFFIX}")) for sample in _read(path)]


def add(folder: Path, samples: Sequence[Sample]) -> None:
    """They are all of one processor. Its file is replaced whole, or not at all."""
    path = folder / (re.sub(r"\W+", "-", samples[0].processor).lower() + _SUFFIX)
    folder.mkdir(parents=True, exist_ok=True)
    write_result(path, _dumps([*(_read(path) if path.exists() else []), *samples]))


def _dumps(samples: Sequence[Sample]) -> bytes:
    rows = np.concatenate([sample.nests.rows for sample in samples])
    latencies = np.log2(np.concatenate([sample.latencies for sample in samples]))
    np.savez(
        content := io.BytesIO(),
        version=FEATURES_VERSION,
        names=[(sample.workload, sample.processor) for sample in samples],
        trials=[len(sample.latencies) for sample in samples],
        nests=np.concatenate([np.bincount(sample.nests.owners) for sample in samples]).astype("u1"),
        latencies=np.round(_FINE_STEPS * latencies).astype("i2"),
        cycles=np.round(_FINE_STEPS * rows[:, 0]).astype("i2"),
        features=np.round(_STEPS * rows[:, 1:]).clip(-127, 127).astype("i1"),
    )
    return lzma.compress(content.getvalue())


def _read(path: Path) -> list[Sample]:
    try:
        data = dict(np.load(io.BytesIO(lzma.decompress(path.read_bytes()))))
    except (OSError, ValueError, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read the timings in {path}: {error}") from error
    if data.get("version") != FEATURES_VERSION:
        raise UsageError(f"{path} has the features of another release. Collect it again.")
    rows = np.column_stack([data["cycles"] / _FINE_STEPS, data["features"] / _STEPS]).astype("f")
    programs = np.split(rows, np.cumsum(data["nests"], dtype=int)[:-1])
    ends, latencies = np.cumsum(data["trials"]), np.exp2(data["latencies"] / _FINE_STEPS)
    return [
        Sample(str(name), str(processor), Nests.of(programs[start:end]), latencies[start:end])
        for (name, processor), start, end in zip(data["names"], [0, *ends], ends, strict=False)
    ]
