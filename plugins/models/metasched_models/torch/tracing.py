"""Decomposing one call of an operator into simpler ones, by tracing a definition of it.

A call at a time, and only where no converter takes it. So an operator that turns out to be
impossible is still itself, for PyTorch to run.
"""

import functools
import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from metasched.sizes import Extent, Size, as_tree, from_tree, names_in

from ..graph.nodes import Node, Shape, constant
from . import numbers
from .exports import silenced
from .ops import DEFINITIONS, name_of
from .program import FxNode, needed_calls, to_numpy
from .strides import forget_layouts

_SYMBOLIC = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}

_log = logging.getLogger("metasched.models")


@dataclass(frozen=True)
class _Tensor:
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class _Trace:
    module: Any
    guards: Sequence[Any]
    symbols: Mapping[str, Any]


def decomposed(
    target: Any, args: Any, kwargs: Any, hints: Mapping[str, int]
) -> tuple[list[FxNode], dict[FxNode, Any], Any] | None:
    """The calls, the values of their inputs, and the results. None if it has no decomposition."""
    plain = tuple(list(x) if isinstance(x, list) else x for x in args)  # A graph's are immutable.
    leaves, structure = pytree.tree_flatten((plain, dict(kwargs)))
    kinds = tuple(_Tensor(x.shape, x.dtype) if isinstance(x, Node) else x for x in leaves)
    extents = [n for x in kinds for n in (x.shape if isinstance(x, _Tensor) else [x])]
    sizes = {n: max(2, hints.get(n, 2)) for n in names_in(*extents)}
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    trace = _traced(target, kinds, repr(kinds), structure, tuple(sizes.items()))
    if trace is None:
        return None
    meanings = {symbol: Size.named(name) for name, symbol in trace.symbols.items()}
    for guard in trace.guards:
        numbers.require(guard, meanings, {x: sizes[name] for name, x in trace.symbols.items()})
    graph, given = trace.module.graph, (x for x in leaves if isinstance(x, Node | Size))
    values = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
    for x in graph.find_nodes(op="get_attr"):
        values[x] = constant(to_numpy(getattr(trace.module, x.target)))
    return needed_calls(graph), values, graph.process_outputs(graph.output_node().args[0])


@functools.lru_cache(maxsize=1024)
def _traced(
    target: Any, kinds: tuple[Any, ...], text: str, structure: Any, hints: tuple[Any, ...]
) -> _Trace | None:
    definitions = (
        DEFINITIONS.get(str(target)) or DEFINITIONS.get(name_of(target)),
        target.decompose if target._can_decompose() else None,
        decomposition_table.get(target),
    )
    for definition in filter(None, definitions):
        try:
            with silenced():
                trace = _trace(definition, kinds, structure, dict(hints))
        except Exception:  # A definition may decline, or need the values.
            _log.debug("cannot decompose %s", target, exc_info=True)
            continue
        if [x.target for x in needed_calls(trace.module.graph)] != [target]:
            return trace
    return None


def _trace(
    definition: Any, kinds: Sequence[Any], structure: Any, hints: Mapping[str, int]
) -> _Trace:
    """Open sizes get new symbols, so that all that the definition assumes of them is seen."""
    shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    symbols = {
        name: shapes.create_symbol(hint, ConstantSource(f"size{n}"), DimDynamic.DYNAMIC)
        for n, (name, hint) in enumerate(hints.items())
    }
    sizes = {name: shapes.create_symintnode(x, hint=hints[name]) for name, x in symbols.items()}

    def size(extent: Extent) -> Any:
        return from_tree(as_tree(extent), sizes.__getitem__, _SYMBOLIC)

    def fake(kind: _Tensor | Size) -> Any:
        if isinstance(kind, Size):
            return size(kind)
        shape = list(map(size, kind.shape))
        return torch.empty(shape, dtype=getattr(torch, kind.dtype), device="cpu")

    def call(*operands: Any) -> Any:
        given = iter(operands)
        leaves = [next(given) if isinstance(x, _Tensor | Size) else x for x in kinds]
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        if (result := definition(*args, **kwargs)) is NotImplemented:
            raise NotImplementedError
        return tuple(result) if isinstance(result, tuple) else result

    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    with torch.inference_mode(False), torch.no_grad(), mode, enable_python_dispatcher():
        operands = [fake(x) for x in kinds if isinstance(x, _Tensor | Size)]
        module = make_fx(call)(*operands)
        if any(_mutates(x.target) for x in module.graph.nodes):
            module = make_fx(dispatch_functionalize(call, FunctionalTensorMode()))(*operands)
        forget_layouts(module.graph)
    return _Trace(module, [guard.expr for guard in shapes.guards], symbols)


def _mutates(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable
