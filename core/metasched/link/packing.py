"""Packing a model's weights and linking its kernels. All of this runs in workers."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from metasched.ir.linkage import ALIGNMENT, Entry, lay_out, padded
from metasched.ir.model import Call, Variant
from metasched.ir.staging import Lowering
from metasched.ir.workload import Workload
from metasched.language.trial import Candidate
from metasched.measure.builder import Builder, Built
from metasched.measure.weights import WeightFiles
from metasched_runtime.signature import Array, Signature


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


@dataclass(frozen=True)
class Kernel:
    """A `Compiled`, whose forms are made only if the back end asks for them."""

    builder: Builder
    workload: Workload
    candidate: Candidate
    checked: Built
    """By the builder whose code runs here, which may be another."""
    folder: Path | None
    """If so, where to build it again."""

    @property
    def signature(self) -> Signature:
        return self.checked.signature

    @cached_property
    def files(self) -> Mapping[str, Path]:
        if self.folder is None:
            return self.checked.files
        return self.builder.build(self.workload, self.candidate, self.folder).files

    @cached_property
    def module(self) -> Any:
        return self.builder.stage(self.workload, self.candidate).module

    @property
    def lowerings(self) -> tuple[Lowering, ...]:
        return self.builder.lowerings


def link(
    builder: Builder, kernels: Sequence[Kernel], entries: Sequence[Entry], folder: Path
) -> dict[str, Path]:
    """The files that the back end makes of them."""
    folder.mkdir()
    builder.backend.link(kernels, entries, builder.target, folder)
    return {path.name: path for path in sorted(folder.iterdir())}
