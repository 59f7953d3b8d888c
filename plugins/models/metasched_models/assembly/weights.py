"""A model's weights: on disk for the workers, and packed into one file for the artifact."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from weakref import WeakKeyDictionary

import numpy as np

from metasched import Array
from metasched.backends import ALIGNMENT, Builder, Built, Entry, Signature
from metasched.searching import Bench

from ..variants import Call, ModelData, Variant
from .memory import lay_out, padded

_written: "WeakKeyDictionary[Bench, WeakKeyDictionary[ModelData, WeightFiles]]" = (
    WeakKeyDictionary()
)


@dataclass(frozen=True)
class WeightFiles:
    """Every worker can map them."""

    paths: Mapping[str, Path]

    @classmethod
    def on(cls, bench: Bench, model: ModelData) -> "WeightFiles":
        """They are written once, and go with the bench."""
        known = _written.setdefault(bench, WeakKeyDictionary())
        if model not in known:
            (folder := bench.new_folder()).mkdir()
            paths = {name: folder / str(number) for number, name in enumerate(model.weights)}
            for name, path in paths.items():
                model.weights[name].tofile(path)
            known[model] = cls(paths)
        return known[model]

    def constants(self, call: Call, signature: Signature) -> list[Array]:
        return [
            np.memmap(self.paths[name], argument.dtype, "r", shape=argument.shape)
            for name, argument in call.tensors(signature.arguments)
            if argument.kind == "constant"
        ]


def pack_weights(
    builder: Builder,
    variants: Sequence[Variant],
    kernels: Sequence[Built],
    weights: WeightFiles,
    path: Path,
    index: Path,
) -> list[Entry]:
    """Write every constant to `path`, as its kernel wants it. Equal ones are written once."""
    executables = [builder.open(built) if built.signature.packed else None for built in kernels]
    signatures = [built.signature for built in kernels]
    offsets: dict[str, tuple[int, int]] = {}
    done: dict[tuple[int, tuple[str, ...]], list[int]] = {}

    def prepared(call: Call, file: BinaryIO) -> list[int]:
        key = call.task, tuple(name for name in call.operands if name in weights.paths)
        if key not in done:
            signature, executable = signatures[call.task], executables[call.task]
            constants = weights.constants(call, signature)
            packed = executable.pack(constants) if executable else []
            arrays = (*(constants[n] for n in signature.kept), *packed)
            done[key] = [_append(file, array, offsets) for array in arrays]
        return done[key]

    with path.open("wb") as file:
        places = [[prepared(call, file) for call in variant.calls] for variant in variants]
        file.write(bytes(ALIGNMENT))  # A model without weights still needs an address for them.
        size = file.tell()
    index.write_text(json.dumps([(*place, digest) for digest, place in offsets.items()]))
    return [lay_out(v, signatures, row, size) for v, row in zip(variants, places, strict=True)]


def _append(file: BinaryIO, array: Array, offsets: dict[str, tuple[int, int]]) -> int:
    """Even an empty one gets an offset of its own."""
    content = array.reshape(-1).view(np.uint8).data
    digest = hashlib.sha256(content).hexdigest()
    if digest not in offsets:
        offsets[digest] = file.tell(), array.nbytes
        file.write(content)
        file.write(bytes(padded(array.nbytes or 1) - array.nbytes))
    return offsets[digest][0]
