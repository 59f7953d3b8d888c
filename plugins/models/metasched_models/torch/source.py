"""Some or all of a program's nodes, as a model to compile. PyTorch judges what they give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg

from metasched import Array, UsageError
from metasched.backends import Argument
from metasched.runtime import as_tensor
from metasched.sizes import Size

from ..graph.nodes import Input, Node, node
from ..source import DeclaredInput, Source
from .devices import run_on_host
from .exports import cause
from .importer import Importer
from .ops import name_of
from .ops.creating import UNINITIALISED
from .program import AtenProgram, FxNode, is_open, symbols_of, to_numpy, type_name

_USUAL_SIZE = 8
_NUMBER_TYPES = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


class AtenSource(Source):
    framework = "PyTorch"

    def __init__(
        self,
        program: AtenProgram,
        inputs: Mapping[str, FxNode],
        calls: Sequence[FxNode],
        outputs: Sequence[FxNode],
    ) -> None:
        self.path, self.limits, self.operators = program.path, program.limits, program.operators
        self.inputs = [_declared(name, x.meta["val"]) for name, x in inputs.items()]
        self.outputs = [x.name for x in outputs]
        self.parameters = frozenset(k for k, x in inputs.items() if x.meta.get("is_parameter"))
        self.hints: dict[str, int] = {}
        """A typical size of each open dimension."""
        self._program, self._given, self._calls, self._results = program, inputs, calls, outputs
        operands = (x for call in calls for x in call.all_input_nodes)
        self._constants = [x for x in dict.fromkeys(operands) if x in program.constants]

    @classmethod
    def whole(cls, program: AtenProgram) -> "AtenSource":
        source = cls(program, program.inputs, program.calls, program.outputs)
        source.state, source.updates, derived = program.state, program.updates, {}
        for argument, x in program.inputs.items():
            sample = program.samples.get(argument)
            for axis, size in enumerate(getattr(x.meta["val"], "shape", ())):
                if is_open(size):
                    name, scale, offset = _as_line(size)
                    seen = size.node.hint if sample is None else sample.shape[axis]
                    source.hints[name] = (seen - offset) // scale if seen else _USUAL_SIZE
                    if (scale, offset) != (1, 0):
                        derived[str(size)] = Size.named(name) * scale + offset
        source.derived = {name: x for name, x in derived.items() if isinstance(x, Size)}
        return source

    def graph(self, inputs: Sequence[Argument]) -> tuple[dict[str, Node], dict[str, Node]]:
        values = {x: self._program.weight(x) for x in self._constants}
        for a in inputs:
            given = Input(a.name, a.name in self.parameters)
            values[self._given[a.name]] = node(given, [], a.extents, a.dtype)
        results = Importer(self, self.hints).outputs(self._calls, values, self._results)
        return dict(zip(self.outputs, results, strict=True)), {}

    def run(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        values = {x: self._program.constants[x] for x in self._constants}
        for name, x in self._given.items():
            tensor = as_tensor(inputs[name]).reshape(np.shape(inputs[name]))
            values[x] = tensor if torch.is_tensor(x.meta["val"]) else tensor.item()
        last_users = {x: call for call in self._calls for x in call.all_input_nodes}
        try:
            for call in self._calls:
                values[call] = evaluate(call, values)
                for x in call.all_input_nodes:
                    if last_users[x] is call and x.name not in self.outputs:
                        del values[x]
        except Exception as error:
            raise UsageError(
                f"PyTorch cannot run {self.path}, so there is nothing to check against. If the "
                "inputs are at fault, give valid ones with --sample-inputs. "
                f"It says: {cause(error)}"
            ) from None
        return [to_numpy(values[x]).copy() for x in self._results]


def evaluate(call: FxNode, values: Mapping[FxNode, Any]) -> Any:
    """In PyTorch. Memory that it would leave as it finds it is zero, as in our graph."""
    args, kwargs = map_arg((call.args, call.kwargs), values.__getitem__)
    with torch.no_grad():
        result = run_on_host(call, args, kwargs)
    return torch.zeros_like(result) if name_of(call.target) in UNINITIALISED else result


def _declared(name: str, value: Any) -> DeclaredInput:
    if torch.is_tensor(value):
        dims = tuple(str(n) if is_open(n) else int(n) for n in value.shape)
        return DeclaredInput(name, type_name(value.dtype), dims)
    if type(value) not in _NUMBER_TYPES:
        raise UsageError(f"the input '{name}' is not a tensor of numbers.")
    return DeclaredInput(name, _NUMBER_TYPES[type(value)], ())


def _as_line(size: Any) -> tuple[str, int, int]:
    """As `scale * dimension + offset`. Any other expression is a dimension of its own."""
    expression, (symbol, *others) = size.node.expr, symbols_of(size)
    scale = expression.coeff(symbol)
    offset = expression - scale * symbol
    if not others and scale.is_Integer and scale > 0 and offset.is_Integer:
        return str(symbol), int(scale), int(offset)
    return str(size), 1, 0
