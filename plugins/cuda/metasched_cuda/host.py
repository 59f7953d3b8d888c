"""Render a Program as one self-contained .cu file: its kernels, and the C API of host.cu.in.

nvcc compiles that API and the emulator runs it, all but the timing and the streams.
"""

import functools
import json
from importlib import resources
from string import Template

from metasched_runtime.sizes import Extent, as_tree, from_tree, maximum

from .nvcc import architecture_flag
from .program import Function, Launch, Program, TensorMap, Workspace

_IN_CPP = {
    "+": "({} + {})".format,
    "*": "({} * {})".format,
    "//": "quotient({}, {})".format,
    "min": "minimum({}, {})".format,
    "max": "maximum({}, {})".format,
}


def render(program: Program) -> str:
    """Return source that nvcc compiles with no include path, and that `Library` can drive."""
    has_maps = any(launch.tensor_maps for f in program.functions for launch in f.launches)
    signatures = {f.name: list(map(vars, f.parameters)) for f in program.functions}
    return Template(_text("host.cu.in")).substitute(
        arch=program.arch,
        flag=architecture_flag(program.arch),
        overlaps=int(program.overlaps_launches),
        tensor_maps=_text("tensor_maps.cu.in") if has_maps else "",
        kernels=program.kernel_source.strip(),
        workspace_count=max(1, *(len(function.workspaces) for function in program.functions)),
        functions="\n".join(_HostCode(function).text() for function in program.functions),
        table=", ".join(f"&{function.name}::function" for function in program.functions),
        # ASCII JSON, quoted as a JSON string, is also a C string literal.
        signatures=json.dumps(json.dumps(signatures, default=str)),
    )


def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


class _HostCode:
    """One function, as the three that a `Function` of host.cu.in points to."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._sizes = {
            parameter.name: f"int64_t({parameter.dtype}_t(parameter[{index}]))"
            for index, parameter in enumerate(function.parameters)
            if parameter.is_size
        }
        self._slots = [
            *(f"parameter[{index}]" for index in range(len(function.parameters))),
            *(f"workspaces[{index}].memory" for index in range(len(function.workspaces))),
            *(f"view{index}" for index in range(len(function.views))),
        ]

    def text(self) -> str:
        function = self._function
        shared = {launch.kernel: launch.dynamic_shared_bytes for launch in function.launches}
        set_up = [f'TRY(load("{k}", {k}, {n}));' for k, n in shared.items()]
        reserve = [self._reserve(*each) for each in enumerate(function.workspaces)]
        enqueue = [
            *(self._view(number, *view) for number, view in enumerate(function.views)),
            *map(self._launch, function.launches),
            *function.calls,
        ]
        lines = [
            f"namespace {function.name} {{",
            *_definition("int set_up()", set_up),
            *_definition("int reserve(uint64_t* parameter)", reserve),
            *_definition("int enqueue(uint64_t* parameter)", enqueue),
            f'Function function = {{"{function.name}", set_up, reserve, enqueue, false}};',
            f"}}  // namespace {function.name}",
        ]
        return "\n".join(lines) + "\n"

    def _reserve(self, index: int, workspace: Workspace) -> str:
        """Only a call that launches one of its users needs it."""
        nbytes, function = self._value(workspace.nbytes), self._function
        slot = len(function.parameters) + index
        users = [launch.condition for launch in function.launches if slot in launch.arguments]
        if (condition := functools.reduce(maximum, dict.fromkeys(users or [0]))) != 0:
            nbytes = f"{self._value(condition)} >= 0 ? {nbytes} : 0"
        return f"TRY(workspaces[{index}].resize({nbytes}));"

    def _view(self, number: int, index: int | None, offset: Extent) -> str:
        start = "" if index is None else f"(uint64_t){self._slots[index]} + "
        return f"uint64_t view{number} = {start}{self._value(offset)};"

    def _launch(self, launch: Launch) -> str:
        test = "" if launch.condition == 0 else f"if ({self._value(launch.condition)} >= 0) "
        grid = ", ".join(map(self._value, launch.grid))
        arguments, lines = [self._slots[index] for index in launch.arguments], []
        for each in launch.tensor_maps:
            name = f"map{each.argument}"
            lines += [f"CUtensorMap {name};", self._describe(name, arguments[each.argument], each)]
            arguments[each.argument] = name
        lines.append(
            f'TRY(launch("{launch.kernel}", {launch.kernel}, Grid{{{grid}}}, dim3{launch.block}, '
            f"{', '.join([str(launch.dynamic_shared_bytes), *arguments])}));"
        )
        return test + (lines[0] if len(lines) == 1 else "\n    ".join(["{", *lines]) + "\n  }")

    def _describe(self, name: str, tensor: str, described: TensorMap) -> str:
        dims = zip(map(self._value, described.shape), described.box, described.steps, strict=True)
        listed = ", ".join(f"{{{size}, {box}, {step}}}" for size, box, step in dims)
        return f"TRY(describe({name}, (void*){tensor}, {described.itemsize}, {{{listed}}}));"

    def _value(self, extent: Extent) -> str:
        return str(from_tree(as_tree(extent), self._sizes.__getitem__, _IN_CPP))


def _definition(head: str, statements: list[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in [*statements, "return 0;"]), "}"]
