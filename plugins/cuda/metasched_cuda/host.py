"""Render a Program as one self-contained .cu file: its kernels, and the C API of host.cu.in.

nvcc compiles that API and the emulator runs it, all but the timing. None of it has run on a GPU.
"""

import dataclasses
import json
from importlib import resources
from string import Template

from .program import Function, Launch, Program


def render(program: Program) -> str:
    """Return source that nvcc compiles with no include path, and that `Library` can drive."""
    template = Template(resources.files(__package__).joinpath("host.cu.in").read_text())
    signatures = {
        function.name: [dataclasses.asdict(parameter) for parameter in function.parameters]
        for function in program.functions
    }
    return template.substitute(
        arch=program.arch,
        kernels=program.kernel_source.strip(),
        functions="\n".join(map(_function, program.functions)),
        table=", ".join(f"&{function.name}::function" for function in program.functions),
        # ASCII JSON, quoted as a JSON string, is also a C string literal.
        signatures=json.dumps(json.dumps(signatures)),
    )


def _function(function: Function) -> str:
    workspaces = len(function.workspaces)
    set_up = [
        f"TRY(reserve(workspace[{index}], {workspace.nbytes}));"
        for index, workspace in enumerate(function.workspaces)
    ] + [
        f'TRY(allow_shared("{launch.kernel}", {launch.kernel}, {launch.dynamic_shared_bytes}));'
        for launch in function.launches
        if launch.dynamic_shared_bytes
    ]
    slots = [f"parameter[{index}]" for index in range(len(function.parameters))]
    slots += [f"workspace[{index}]" for index in range(workspaces)]
    views = [
        f"uint64_t view{number} = (uint64_t){slots[index]} + {offset};"
        for number, (index, offset) in enumerate(function.views)
    ]
    slots += [f"view{number}" for number in range(len(views))]
    launches = [_launch(launch, slots) for launch in function.launches]
    storage = "workspace" if workspaces else "nullptr"
    fields = f'"{function.name}", set_up, enqueue, {storage}, {workspaces}, false'
    lines = [
        f"namespace {function.name} {{",
        *([f"void* workspace[{workspaces}];"] if workspaces else []),
        *_definition("int set_up()", set_up),
        *_definition("int enqueue(uint64_t* parameter)", [*views, *launches, *function.calls]),
        f"Function function = {{{fields}}};",
        f"}}  // namespace {function.name}",
    ]
    return "\n".join(lines) + "\n"


def _definition(head: str, statements: list[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in [*statements, "return 0;"]), "}"]


def _launch(launch: Launch, slots: list[str]) -> str:
    arguments = "".join(f", &{slots[index]}" for index in launch.arguments)
    return (
        f'TRY(launch("{launch.kernel}", {launch.kernel}, dim3{launch.grid}, dim3{launch.block}, '
        f"{launch.dynamic_shared_bytes}{arguments}));"
    )
