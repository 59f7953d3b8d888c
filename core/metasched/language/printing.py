"""A trace as Python that a person can read, edit and run."""

from typing import Any

from tvm import tirx

from metasched.language.trace import PrimitiveCall, Trace


def as_python(trace: Trace) -> str:
    """A module that defines `schedule(sch)`, which applies `trace` to a `Schedule`."""
    functions: list[str] = []
    body: list[str] = []
    rule = ""
    for step in trace.steps:
        if step.rule and step.rule != rule:
            rule = step.rule
            body += [""] * bool(body) + [f"# {rule}"]
        arguments = ", ".join(_argument(value, functions) for value in step.args)
        body.append(f"{_assignment(step)}sch.{step.op}({arguments})")
    if trace.error:
        body += ["", f"sch.declare_error({trace.error!r})"]

    decisions = [f"#   {d.site} = {d.value!r}" for d in trace.decisions if d.choices > 1]
    indented = [f"    {line}".rstrip() for line in body or ['"""The untuned program."""']]
    parts = ["\n".join(["# Decisions", *decisions])] if decisions else []
    parts += ["from tvm.script import tirx as T", *functions] if functions else []
    return "\n\n\n".join([*parts, "\n".join(["def schedule(sch):", *indented])]) + "\n"


def _assignment(step: PrimitiveCall) -> str:
    if isinstance(step.results, tuple) and len(step.results) == 1:
        return f"[{step.results[0]}] = "
    return f"{', '.join(step.result_names)} = " if step.results else ""


def _argument(value: Any, functions: list[str]) -> str:
    if isinstance(value, tirx.PrimFunc):
        name = f"rewritten_{len(functions) + 1}"
        script = value.with_attr("global_symbol", name).script()
        functions.append(script[script.index("@T.") :].rstrip())
        return name
    if isinstance(value, list):
        return f"[{', '.join(_argument(item, functions) for item in value)}]"
    return f'"{value}"' if isinstance(value, str) and value.isidentifier() else repr(value)
