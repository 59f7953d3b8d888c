"""Finding every node of a program that cannot be compiled."""

import dataclasses
import io
import math
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from metasched import UsageError
from metasched.backends import Argument, ModelOptions
from metasched.runtime import as_tensor, torch_namespaces
from metasched.sizes import Size

from ..importing import imported
from ..parts.partition import PRODUCTS_AN_ELEMENT, Divisible
from ..parts.segments import Segment, Segmenter, Unit
from ..shapes import choose_shapes, with_extents
from .devices import gpu_of
from .exports import cause
from .program import AtenProgram, FxNode, is_open, is_seeded, to_numpy
from .source import AtenSource, evaluate
from .strides import is_view

_SIZES = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)
_PRODUCTS = ("addmm", "bmm", "conv", "linear", "matmul", "mm", "scaled_dot_product")


class AtenParts(Divisible):
    framework, package = AtenSource.framework, "torch"

    def __init__(self, program: AtenProgram, options: ModelOptions) -> None:
        samples = {**program.samples, **(options.samples or {})}
        if program.updates:
            raise UsageError("it updates tensors in place.")
        if not samples.keys() >= program.inputs.keys():
            raise UsageError("it has no example inputs.")
        self.path, self.ranges, self._program = program.path, {}, program
        self._nodes = {x.name: x for x in (*program.inputs.values(), *program.calls)}
        self.inputs = [_argument(x, samples[name]) for name, x in program.inputs.items()]
        self.outputs = [x.name for x in program.outputs]
        self._values, self._seconds = self._run(samples)
        self.units = list(self._units())
        self._try_each(Segmenter(self.units, samples.keys(), self.outputs))
        self._share_the_free()
        self._keep_draws_in_order()

    def values(self, names: Sequence[str]) -> list[Any]:
        found = (self._values[self._nodes[name]] for name in names)
        return [to_numpy(x) if torch.is_tensor(x) else x for x in found]

    def seconds(self) -> Mapping[Unit, float]:
        return {unit: self._seconds[unit.content[0]] for unit in self.units}

    def source(self, segment: Segment) -> AtenSource:
        inputs = {name: self._nodes[name] for name in segment.inputs}
        if not all(torch.is_tensor(self._values[x]) for x in inputs.values()):
            raise UsageError("it takes a number that depends on the inputs' values")
        outputs = [self._nodes[name] for name in segment.outputs]
        source = AtenSource(self._program, inputs, _calls(segment), outputs)
        for x in inputs.values():
            pairs = zip(x.meta["val"].shape, self._values[x].shape, strict=True)
            source.hints |= {str(size): n for size, n in pairs if is_open(size)}
        return source

    def serialised(self, segment: Segment) -> bytes:
        calls, constants = _calls(segment), self._program.constants
        outputs = [self._nodes[name] for name in segment.outputs]
        file = io.BytesIO()
        data = _as_data(segment.inputs, constants, calls, outputs)
        operands = (x for call in calls for x in call.all_input_nodes)
        devices = {x.name: str(gpu) for x in operands if (gpu := gpu_of(x))}
        torch.save(data | {"devices": devices} if devices else data, file)
        return file.getvalue()

    def _run(self, samples: Mapping[str, Any]) -> tuple[dict[FxNode, Any], dict[FxNode, float]]:
        program, seconds = self._program, {}
        values = dict(program.constants)
        for name, x in program.inputs.items():
            values[x] = as_tensor(samples[name]).reshape(samples[name].shape)
        try:
            with torch.random.fork_rng([]):
                for call in (*program.calls, *program.calls):  # Once to warm up.
                    start = time.perf_counter()
                    values[call] = evaluate(call, values)
                    seconds[call] = time.perf_counter() - start
        except Exception as error:
            raise UsageError(cause(error)) from None
        return values, seconds

    def _units(self) -> Iterator[Unit]:
        members: dict[FxNode, list[FxNode]] = {}
        for call in self._program.calls:
            is_item = call.target is operator.getitem
            members[call] = members[call.args[0]] if is_item else []
            members[call].append(call)
        for call, content in members.items():
            if call is content[0]:
                inputs = [x.name for x in call.all_input_nodes]
                made = (x for x in content if not isinstance(self._values[x], list | tuple))
                outputs = [x.name for x in made if self._values[x] is not None]
                unit = Unit(_op_type(call), call.name, inputs, outputs, content)
                reads_values = call.target not in _SIZES and any(self._tensors(call))
                is_number = isinstance(value := self._values[call], int | float)
                # A kernel can read a float from a tensor. An integer may be wanted as a size.
                unit.is_free = is_number and (isinstance(value, float) or not reads_values)
                unit.work = self._work(unit)
                yield unit

    def _tensors(self, call: FxNode) -> list[FxNode]:
        return [x for x in call.all_input_nodes if torch.is_tensor(self._values[x])]

    def _work(self, unit: Unit) -> float:
        read = [self._values[x] for x in self._tensors(unit.content[0])]
        made = [x for each in unit.content if torch.is_tensor(x := self._values[each])]
        if not read or not made or is_view(unit.content[0]):
            return 0
        is_product = unit.op_type.removeprefix("aten.").startswith(_PRODUCTS)
        depth = math.prod(read[1].shape[1:]) if is_product and read[1:] else 0
        return float(read[0].numel() + made[0].numel() * (1 + depth / PRODUCTS_AN_ELEMENT))

    def _try_each(self, segmenter: Segmenter) -> None:
        for unit in (unit for unit in self.units if not unit.is_free):
            try:
                source = self.source(segmenter.segment([unit], unit.outputs))
                imported(source, *choose_shapes(source, ModelOptions()))
            except UsageError as error:
                reason = str(error).rpartition(f"in node '{unit.name}': ")[2]
                unit.reason = reason.partition(" The open dimensions are")[0].rstrip(".")

    def _share_the_free(self) -> None:
        """No part hands over a view, or what is made from no input. Each makes its own."""
        known = set(self._program.constants)
        for unit in (unit for unit in self.units if unit.outputs and not unit.reason):
            call = unit.content[0]
            if known.issuperset(self._tensors(call)):
                known.update(unit.content)
            if (call in known or is_view(call)) and set(unit.outputs).isdisjoint(self.outputs):
                unit.is_free = True

    def _keep_draws_in_order(self) -> None:
        """So that a seed gives the numbers that it gives in PyTorch."""
        before: Sequence[str] = ()
        for unit in (x for x in self.units if x.reason and is_seeded(x.content[0].target)):
            unit.inputs, before = [*unit.inputs, *before], unit.outputs[:1] or before


def _calls(segment: Segment) -> list[FxNode]:
    return [call for unit in segment.units for call in unit.content]


def _op_type(call: FxNode) -> str:
    return str(call.target) if isinstance(call.target, torch._ops.OperatorBase) else call.name


def _argument(node: Any, sample: np.ndarray[Any, Any]) -> Argument:
    extents = (Size.named(str(n)) if is_open(n) else int(n) for n in node.meta["val"].shape)
    argument = with_extents(Argument(node.name, sample.dtype.name, ()), tuple(extents))
    return dataclasses.replace(argument, shape=sample.shape)


def _as_data(
    inputs: Sequence[str], constants: Mapping[FxNode, Any], calls: Sequence[FxNode], outputs: Any
) -> dict[str, Any]:
    """In the form that `metasched_runtime.frameworks.pytorch` describes."""
    used = {}

    def plain(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return (list if isinstance(x, list) else tuple)(map(plain, x))
        if isinstance(x, torch.memory_format | torch.layout):
            return {"named": str(x)}
        if isinstance(x, torch._ops.OperatorBase):
            return {"named": _name_of(x)}
        if isinstance(x, torch.fx.Node):
            if isinstance(constants.get(x), torch.fx.GraphModule):
                return {"graph": _subgraph(constants[x])}
            if x in constants:
                used[x.name] = constants[x]
            return {"value": x.name}
        if not isinstance(x, int | float | complex | str | torch.dtype | torch.device | None):
            raise UsageError(f"an argument of type {type(x).__name__} cannot be saved.")
        return x

    made = [
        (x.name, _name_of(x.target), plain(x.args), {k: plain(v) for k, v in x.kwargs.items()})
        for x in calls
    ]
    return {"inputs": list(inputs), "calls": made, "outputs": plain(outputs), "constants": used}


def _subgraph(module: Any) -> dict[str, Any]:
    graph = module.graph
    names = [x.name for x in graph.find_nodes(op="placeholder")]
    constants = {x: operator.attrgetter(x.target)(module) for x in graph.find_nodes(op="get_attr")}
    calls = [x for x in graph.nodes if x.op == "call_function"]
    return _as_data(names, constants, calls, graph.output_node().args[0])


def _name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload):
        return f"ops.{function}"
    if isinstance(function, torch._ops.HigherOrderOperator):
        return f"ops.higher_order.{function.name()}"
    for name, module in torch_namespaces().items():
        if vars(module).get(function.__name__, module) == function:
            return f"{name}.{function.__name__}"
    raise UsageError(f"the function {function} cannot be saved in an artifact.")
