"""Render a CudaModule as one self-contained .cu file: its kernels, and the C API of host.cu.in.

nvcc compiles that API and the emulator runs it, all but the timing.
"""

import json
import math
from importlib import resources
from string import Template

import numpy as np

from metasched.backends import Argument, Entry, call_table, in_c
from metasched.sizes import Extent

from .module import CudaModule, Function, Launch, Parameter, TensorMap, entry_name, task_name
from .nvcc import architecture_flag


def render(module: CudaModule) -> str:
    """Return source that nvcc compiles with no include path, and that `Library` can drive."""
    has_maps = any(launch.tensor_maps for f in module.functions for launch in f.launches)
    code = [_HostCode(function).text() for function in module.functions]
    offered = {function.name: function.parameters for function in module.functions}
    if module.entries:
        entries = {
            entry_name(n) if x.weight_bytes else x.function: x for n, x in enumerate(module.entries)
        }
        code.append(_linked(module, list(entries)))
        offered = {name: _parameters(entry) for name, entry in entries.items()}
    signatures = {name: list(map(vars, parameters)) for name, parameters in offered.items()}
    return Template(_text("host.cu.in")).substitute(
        arch=module.arch,
        flag=architecture_flag(module.arch),
        overlaps=int(module.overlaps_launches),
        tensor_maps=_text("tensor_maps.cu.in") if has_maps else "",
        kernels=module.kernel_source.strip(),
        call_table=call_table(module.kernels, module.entries),
        workspace_count=1 + max(len(function.workspaces) for function in module.functions),
        functions="\n".join(code),
        offered=", ".join(f"&{name}::function" for name in offered),
        # ASCII JSON, quoted as a JSON string, is also a C string literal.
        signatures=json.dumps(json.dumps(signatures, default=str)),
    )


def _linked(module: CudaModule, names: list[str]) -> str:
    known = {function.name: f"&{function.name}::function" for function in module.functions}
    rows = (
        ", ".join(known.get(task_name(n, name), "nullptr") for name in ("run", "prepare"))
        for n in range(len(module.kernels))
    )
    most = max(len(function.launches) for function in module.functions)
    return Template(_text("entries.cu.in")).substitute(
        overlaps=int(module.overlaps_launches),
        graphs=Template(_text("graphs.cu.in")).substitute(most_launches=most),
        tasks=", ".join(f"{{{row}}}" for row in rows),
        entries="\n".join(
            f'namespace {name} {{ Function function = linked<{n}>("{name}", {_replays(x):d}); }}'
            for n, (name, x) in enumerate(zip(names, module.entries, strict=True))
        ),
    )


def _replays(entry: Entry) -> bool:
    """A graph takes about as long to launch as two kernels."""
    return bool(entry.weight_bytes) and len(entry.steps) > 2


def _parameters(entry: Entry) -> tuple[Parameter, ...]:
    weights = [Argument("weights", "uint8", (entry.weight_bytes,))] if entry.weight_bytes else []
    return tuple(
        Parameter(
            a.name,
            a.dtype,
            None if a.is_scalar else a.extents,
            math.prod(a.extents) * np.dtype(a.dtype).itemsize,
            a.is_size,
        )
        for a in (*weights, *entry.signature.arguments)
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
            *(f"places[{index}]" for index in range(len(function.workspaces))),
        ]

    def text(self) -> str:
        function = self._function
        shared = {launch.kernel: launch.dynamic_shared_bytes for launch in function.launches}
        set_up = [f'TRY(load("{k}", {k}, {n}));' for k, n in shared.items()]
        needs = [
            f"need({index}, {self._value(workspace.nbytes)});"
            for index, workspace in enumerate(function.workspaces)
        ]
        enqueue = [*map(self._launch, function.launches), *function.calls]
        lines = [
            f"namespace {function.name} {{",
            *_definition("int set_up()", set_up),
            *_definition("int note_needs(uint64_t* parameter)", needs),
            *_definition("int enqueue(uint64_t* parameter)", enqueue),
            f'Function function = {{"{function.name}", set_up, note_needs, enqueue}};',
            f"}}  // namespace {function.name}",
        ]
        return "\n".join(lines) + "\n"

    def _launch(self, launch: Launch) -> str:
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
        return lines[0] if len(lines) == 1 else "\n    ".join(["{", *lines]) + "\n  }"

    def _describe(self, name: str, tensor: str, described: TensorMap) -> str:
        dims = zip(map(self._value, described.shape), described.box, described.steps, strict=True)
        listed = ", ".join(f"{{{size}, {box}, {step}}}" for size, box, step in dims)
        return f"TRY(describe({name}, (void*){tensor}, {described.itemsize}, {{{listed}}}));"

    def _value(self, extent: Extent) -> str:
        return in_c(extent, self._sizes)


def _definition(head: str, statements: list[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in [*statements, "return 0;"]), "}"]
