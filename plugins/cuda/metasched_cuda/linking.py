"""A whole model as one CUDA program: every kernel once, and a function for each entry."""

import dataclasses
import math
import operator
from collections.abc import Sequence

import numpy as np

from metasched.backends import Argument, Compiled, Entry, Step
from metasched_runtime.sizes import Extent, maximum, value_of

from .lowering import lower_functions
from .program import Function, Launch, Parameter, Program, Workspace

_WEIGHTS = 0


def entry_name(number: int) -> str:
    return f"entry{number}"


def link(kernels: Sequence[Compiled], entries: Sequence[Entry], arch: str) -> Program:
    """Each function takes the weights, the open sizes, the inputs and the outputs."""
    runs = {f"task{number}": staged.module["run"] for number, staged in enumerate(kernels)}
    tasks = lower_functions(runs, arch)
    functions = (
        _function(entry_name(number), entry, tasks.functions)
        for number, entry in enumerate(entries)
    )
    return dataclasses.replace(tasks, functions=tuple(functions))


def _function(name: str, entry: Entry, tasks: Sequence[Function]) -> Function:
    parameters = [Parameter("weights", "uint8", (entry.weight_bytes,), entry.weight_bytes)]
    parameters += map(_parameter, entry.signature.arguments)
    # A task's workspaces last only for its step, so all steps share them.
    most = max((len(tasks[step.kernel].workspaces) for step in entry.steps), default=0)
    needs: list[Extent] = [0] * most
    scratch = len(parameters)
    first_view = scratch + 1 + len(needs)
    pools = {"weights": _WEIGHTS, "scratch": scratch, "size": None}

    views: dict[tuple[int | None, Extent], int] = {}
    launches: list[Launch] = []
    for step in entry.steps:
        task = tasks[step.kernel]
        operands = [
            1 + operator.index(place.at)
            if place.pool == "argument"
            else views.setdefault((pools[place.pool], place.at), first_view + len(views))
            for place in step.places
        ]
        for number, workspace in enumerate(task.workspaces):
            needs[number] = maximum(needs[number], value_of(workspace.nbytes, step.sizes))
            operands.append(scratch + 1 + number)
        launches += (_in_step(launch, step, operands) for launch in task.launches)
    workspaces = (
        Workspace("scratch", entry.scratch_bytes),
        *(Workspace("temporary", nbytes) for nbytes in needs),
    )
    return Function(name, tuple(parameters), workspaces, tuple(launches), views=tuple(views))


def _parameter(argument: Argument) -> Parameter:
    nbytes = math.prod(argument.extents) * np.dtype(argument.dtype).itemsize
    shape = None if argument.is_size else argument.extents
    return Parameter(argument.name, argument.dtype, shape, nbytes, argument.is_size)


def _in_step(launch: Launch, step: Step, operands: Sequence[int]) -> Launch:
    """A task's launch, in terms of the model's buffers and dimensions."""
    x, y, z = (value_of(extent, step.sizes) for extent in launch.grid)
    arguments = tuple(operands[n] for n in launch.arguments)
    maps = tuple(
        dataclasses.replace(each, shape=tuple(value_of(n, step.sizes) for n in each.shape))
        for each in launch.tensor_maps
    )
    return dataclasses.replace(launch, grid=(x, y, z), arguments=arguments, tensor_maps=maps)
