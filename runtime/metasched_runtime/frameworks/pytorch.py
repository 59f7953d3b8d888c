"""A part that is a list of PyTorch's operators. It holds data alone, and suits any shapes.

A graph is {"inputs": names, "constants": tensors by name, "calls": [(name, operator, arguments,
keywords)], "outputs": arguments}. An argument that is no plain value is a dict with one key.
If any input or constant belongs on a GPU, "devices" has that GPU by its name.
"""

import io
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from metasched_runtime.dlpack import as_array
from metasched_runtime.frameworks import Run, torch_namespaces
from metasched_runtime.tensors import as_tensor


def open_part(content: bytes, threads: int) -> Run:
    """PyTorch has one thread count for the process, which is left as it is."""
    graph = torch.load(io.BytesIO(content), weights_only=True)
    devices = graph.get("devices", {})
    graph["constants"] = {k: _on(devices.get(k), x) for k, x in graph["constants"].items()}
    function, places = _function(graph), list(map(devices.get, graph["inputs"]))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def run(inputs: Sequence[Any]) -> list[Any]:
        return list(map(_handed_on, function(*map(_on, places, inputs))))

    return run


def _on(device: str | None, value: Any) -> Any:
    value = as_tensor(value) if isinstance(value, np.ndarray) else value
    return (
        value.to(device or "cpu") if torch.is_tensor(value) and (device or value.is_cuda) else value
    )


def _handed_on(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return value.contiguous() if value.is_cuda else as_array(value.contiguous())


def _function(graph: Mapping[str, Any]) -> Callable[..., Any]:
    calls = [(name, _named(target), *rest) for name, target, *rest in graph["calls"]]

    def run(*inputs: Any) -> Any:
        values = graph["constants"] | dict(zip(graph["inputs"], inputs, strict=True))
        for name, function, arguments, keywords in calls:
            named = {key: _value(x, values) for key, x in keywords.items()}
            values[name] = function(*_value(arguments, values), **named)
        return _value(graph["outputs"], values)

    return run


def _value(argument: Any, values: Mapping[str, Any]) -> Any:
    match argument:
        case {"value": name}:
            return values[name]
        case {"named": name}:
            return _named(name)
        case {"graph": graph}:
            return _function(graph)
        case list() | tuple():
            return type(argument)(_value(each, values) for each in argument)
    return argument


def _named(name: str) -> Any:
    module, _, rest = name.partition(".")
    return operator.attrgetter(rest)(torch_namespaces()[module])
