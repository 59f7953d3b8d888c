"""A pure graph of ATen's operators, with the values of its weights and its state."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from metasched import Array
from metasched.runtime import as_array

from ..graph.nodes import Node, Unsupported, constant
from ..source import Refusal
from .strides import forget_layouts

aten = torch.ops.aten

FxNode = Any
Limits = Mapping[str, tuple[int, int | None]]

_ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)


@dataclass(frozen=True, eq=False)
class AtenProgram:
    path: Path
    calls: Sequence[FxNode]
    """In order. Each leads to an output, or has an effect."""
    inputs: Mapping[str, FxNode]
    """The state comes last."""
    outputs: Sequence[FxNode]
    """Each is a call of its own."""
    constants: Mapping[FxNode, Any]
    """Weights, numbers, and the graphs of control flow."""
    samples: Mapping[str, Array]
    limits: Limits
    state: Mapping[str, Array] = field(default_factory=dict)
    updates: Mapping[str, str] = field(default_factory=dict)
    operators: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    _weights: dict[FxNode, Node] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        path: Path,
        module: Any,
        results: Sequence[FxNode],
        constants: Mapping[FxNode, Any],
        **fields: Any,
    ) -> "AtenProgram":
        """It changes the graph of `module`."""
        graph = module.graph
        graph.output_node().args = (_made_distinct(graph, results),)
        try:
            forget_layouts(graph)
        except Unsupported as error:
            raise Refusal(f"{path}: {error}.") from None
        outputs, attributes = graph.output_node().args[0], graph.find_nodes(op="get_attr")
        constants = {x: operator.attrgetter(x.target)(module) for x in attributes} | {**constants}
        constants = {k: x.cpu() if torch.is_tensor(x) else x for k, x in constants.items()}
        calls = needed_calls(graph)
        return cls(path, calls, outputs=outputs, constants=constants, **fields)

    @classmethod
    def traced(cls, given: Any) -> "AtenProgram":
        """For a graph as AOTAutograd gives it, which it leaves unchanged."""
        graph = torch.fx.Graph()
        graph.output(graph.graph_copy(given.graph, {}))
        inputs = {x.name: x for x in graph.find_nodes(op="placeholder")}
        samples = dict(zip(inputs, map(to_numpy, given.meta["example_inputs"]), strict=True))
        sizes = (n for x in inputs.values() for n in x.meta["val"].shape if is_open(n))
        ranges = {s: n.node.shape_env.var_to_range[s] for n in sizes for s in symbols_of(n)}
        module, path = torch.fx.GraphModule(given, graph), Path("graph")
        results = graph.output_node().args[0]
        return cls.of(
            path, module, results, {}, inputs=inputs, samples=samples, limits=limits_of(ranges)
        )

    def weight(self, node: FxNode) -> Any:
        """Every import gets the same nodes, so what is made of one can be kept."""
        if torch.is_tensor(value := self.constants[node]) and node not in self._weights:
            self._weights[node] = constant(to_numpy(value))
        return self._weights.get(node, value)


def needed_calls(graph: Any) -> list[FxNode]:
    needed = {graph.output_node(), *filter(_has_effect, graph.nodes)}
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    return [node for node in graph.nodes if node in needed and node.op == "call_function"]


def _has_effect(node: FxNode) -> bool:
    """It may raise, or it advances the generator."""
    is_check = node.target in (*_ASSERTIONS, aten._linalg_check_errors.default)
    return is_check or is_seeded(node.target)


def is_seeded(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def _made_distinct(graph: Any, results: Iterable[FxNode]) -> list[FxNode]:
    """So that each output has a name of its own, even if it is another, or an input."""
    distinct: list[FxNode] = []
    for node in results:
        if node in distinct or node.op != "call_function":
            value = node.meta["val"]
            with graph.inserting_before(graph.output_node()):
                same = aten.clone.default if torch.is_tensor(value) else operator.pos
                node = graph.call_function(same, (node,))
            node.meta["val"] = value
        distinct.append(node)
    return distinct


def is_open(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(symbols_of(size))


def symbols_of(size: Any) -> Any:
    return size.node.expr.free_symbols


def limits_of(ranges: Mapping[Any, Any]) -> Limits:
    def end(value: Any) -> int | None:
        return int(value) if value.is_Integer and abs(value) < 2**31 else None

    plain = ((symbol, each) for symbol, each in ranges.items() if symbol.is_Symbol)
    return {str(symbol): (max(end(x.lower) or 0, 0), end(x.upper)) for symbol, x in plain}


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(value: Any) -> Array:
    """It may share the tensor's memory."""
    if not torch.is_tensor(value):
        value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    try:
        return as_array(value.detach().resolve_conj().resolve_neg().contiguous().cpu())
    except (RuntimeError, BufferError):
        raise Refusal(f"a tensor of {value.dtype} and {value.layout} is not supported.") from None
