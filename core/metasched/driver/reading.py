"""From the WORKLOAD argument to a program."""

import dataclasses
import logging
import os

from metasched.driver.model_options import model_options
from metasched.driver.settings import Settings, WorkloadLike
from metasched.driver.targeting import backend_and_arch, space_and_target
from metasched.errors import UsageError
from metasched.ir.program import Program
from metasched.ir.workload import Workload
from metasched.plugins.reader import ModelOptions, ModelReader, Reader
from metasched.plugins.registry import Registry

_log = logging.getLogger(__name__)


def read_program(workload: WorkloadLike, settings: Settings, registry: Registry) -> Program:
    """The program that any form of workload stands for. Raises `UsageError`."""
    constants = settings.get("constants", ())
    names = (constants,) if isinstance(constants, str) else tuple(constants)
    shapes, samples = settings.get("inputs") or {}, settings.get("sample_inputs")
    precision, dims = settings.get("precision", "fp32"), settings.get("dims") or {}
    options = model_options(shapes, samples, precision, dims, settings.get("weights"))
    options = dataclasses.replace(
        options,
        fallback=settings.get("fallback", True),
        example_inputs=settings.get("example_inputs"),
        operators=registry.all("operator"),
    )

    def for_model() -> ModelOptions:
        backend, _ = backend_and_arch(registry, space_and_target(registry, settings)[1], None)
        return dataclasses.replace(
            options,
            multiplies_halves=backend.multiplies_halves,
            saves_launches=backend.saves_launches,
            extends_caches=backend.extends_caches,
            offset_multiple=backend.offset_multiple,
        )

    if isinstance(workload, os.PathLike):
        workload = os.fspath(workload)
    reader = _reader(workload, registry) if isinstance(workload, str) else None
    has_example = samples is not None or options.example_inputs is not None
    model = reader.model_of(str(workload)) if reader and has_example else workload
    for each in registry.all("reader").values():
        if isinstance(each, ModelReader) and each.accepts_object(model):
            if names:
                raise UsageError("constants are for operators. A model's weights are constant.")
            return each.read_object(model, for_model())
    if options.example_inputs is not None:
        raise UsageError(
            "example_inputs is for a PyTorch module or function. Give sample_inputs by name."
        )
    if isinstance(reader, ModelReader) and not names:
        _log.info("reading %s", workload)
        return reader.read_model(str(workload), for_model())
    if reader is not None:
        program = reader.read(str(workload), names)
    elif isinstance(workload, Program):
        program = workload
    elif isinstance(workload, Workload):
        program = Program.of(workload.with_constants(names))
    else:
        program = Program.of(Workload.of(workload, constants=names))
    if shapes or samples is not None:
        raise UsageError(f"--input and --sample-inputs are for model files, not {program.name}.")
    if options.precision != "fp32" or options.weights:
        flag = "--weights" if options.weights else "--precision"
        raise UsageError(
            f"{flag} is for model files, not {program.name}. An operator's types are its "
            "own, as in matmul:m=1024,n=1024,k=1024,dtype=bfloat16."
        )
    if options.ranges and program.has_one_call:
        operator = dataclasses.replace(program.tasks[0].workload, name=program.name)
        return Program.of(operator, {**program.ranges, **options.ranges})
    return program


def _reader(spec: str, registry: Registry) -> Reader:
    readers: list[Reader] = sorted(registry.all("reader").values(), key=lambda r: r.is_fallback)
    for reader in readers:
        if reader.accepts(spec):
            return reader
    forms = ", ".join(reader.example for reader in readers)
    problem = f"cannot read the workload '{spec}'."
    raise UsageError(" ".join([problem, *registry.absences, f"Write it like one of: {forms}"]))
