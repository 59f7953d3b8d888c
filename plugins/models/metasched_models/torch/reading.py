"""From each form of a PyTorch model to a program of tasks."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch

from metasched.backends import ModelOptions, Program
from metasched.runtime import as_tensor

from ..parts.partition import in_parts
from ..pipeline import to_program
from ..ranges import range_around
from ..source import Refusal
from .exports import export, functional, load, silenced
from .parts import AtenParts
from .program import AtenProgram
from .source import AtenSource


def read_file(path: Path, options: ModelOptions) -> Program:
    return _read(functional(path, load(path)), options)


def read_object(model: Any, options: ModelOptions) -> Program:
    path = Path(getattr(model, "__name__", type(model).__name__))
    if isinstance(model, torch.export.ExportedProgram):
        with silenced():
            return _read(functional(path, copy.deepcopy(model)), options)
    example = options.example_inputs
    if example is None and options.samples is not None:
        example = {name: as_tensor(value) for name, value in options.samples.items()}
    program = functional(path, export(path, model, example))
    return _read(program, dataclasses.replace(options, samples=options.samples or program.samples))


def is_traced(model: Any) -> bool:
    """Whether it is a pure graph of ATen's operators, with `example_inputs` in its `meta`."""
    return isinstance(model, torch.fx.GraphModule) and "example_inputs" in model.meta


def read_traced(model: Any, options: ModelOptions) -> Program:
    """It is tuned for sizes near those of its example, and its outputs extend no input."""
    program = AtenProgram.traced(model)
    sizes = AtenSource.whole(program).hints
    ranges = {name: range_around(size) for name, size in sizes.items()}
    options = dataclasses.replace(options, samples=program.samples, extends_caches=False)
    return _read(program, dataclasses.replace(options, ranges=ranges))


def _read(program: AtenProgram, options: ModelOptions) -> Program:
    program = dataclasses.replace(program, operators=options.operators)
    try:
        return to_program(AtenSource.whole(program), options)
    except Refusal as refusal:
        return in_parts(lambda: AtenParts(program, options), refusal, options)
