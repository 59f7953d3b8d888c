"""The tables of converters and of definitions, and help with writing them.

A converter makes nodes of our graph. It takes the operator's arguments as ATen's schema has them,
with the defaults filled in. If it has these keywords, it also gets the result's `dtype` and the
node's `label`. It may leave a result in a wider type.

A definition is written in PyTorch, in terms of simpler operators, and comes before PyTorch's own.

Either may return `NotImplemented`, to leave a call to the next.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from metasched.sizes import Extent, Size

from ...graph.nodes import Conv, MatMul, Node, Reshape, Transpose, constant, node
from ...graph.symbolic import sizes
from ...graph.tensors import broadcast, cast, compact, conformed, reshape, widened
from ...kernels import scalars

F = TypeVar("F", bound=Callable[..., Any])
Operand = Node | Size | float
Tensor = Any

CONVERTERS: dict[str, Callable[..., Any]] = {}
DEFINITIONS: dict[str, Callable[..., Any]] = {}

_SETTLED = (
    *("device", "dtype", "implicit", "layout", "memory_format", "non_blocking", "output_dtype"),
    *("pin_memory", "requires_grad", "sparse_grad"),
)
"""Keywords that the result's type already reflects, or that change no value."""

_signature = functools.cache(inspect.signature)


def _registering(table: dict[str, Any], names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names.split():
            is_whole = name.startswith("prims.") or "::" in name
            table[name.replace("::", ".") if is_whole else f"aten.{name}"] = function
        return function

    return register


def converts(names: str) -> Callable[[F], F]:
    """Each is an operator, as in `max` or `prims.where`, or one overload, as in `max.dim`."""
    return _registering(CONVERTERS, names)


def defines(names: str) -> Callable[[F], F]:
    return _registering(DEFINITIONS, names)


def name_of(target: Any) -> str:
    """Of an operator, without its overload."""
    return str(getattr(target, "overloadpacket", target))


def with_defaults(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    operands, named = list(args), {}
    for each in target._schema.arguments[len(args) :]:
        value = kwargs.get(each.name, each.default_value)
        if each.kwarg_only:
            named[each.name] = value
        else:
            operands.append(value)
    return operands, named


def convert(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **context: str) -> Any:
    converter = CONVERTERS.get(str(target)) or CONVERTERS.get(name_of(target))
    if converter is None:
        return NotImplemented
    operands, named = with_defaults(target, args, kwargs)
    signature = _signature(converter)
    named = {key: x for key, x in named.items() if key not in _SETTLED}
    named |= {key: x for key, x in context.items() if key in signature.parameters}
    try:
        signature.bind(*operands, **named)
    except TypeError:  # It is another overload's.
        return NotImplemented
    return converter(*operands, **named)


def typed(x: Operand, dtype: str) -> Node:
    """A number becomes a tensor of rank 0. An integer that is out of range wraps."""
    if not isinstance(x, Node):
        x = sizes(x) if isinstance(x, Size) else constant(x)
    return x if x.dtype == dtype else broadcast(cast(compact(x), dtype), x.shape)


def arithmetic_type(dtype: str) -> str:
    return "uint8" if dtype == "bool" else scalars.arithmetic_type(dtype)


def operand(x: Operand, dtype: str) -> Node:
    """For arithmetic that gives `dtype`. A number keeps its precision beside 16-bit floats."""
    is_number = not isinstance(x, Node) or not x.rank
    x = x if is_number and "float" in dtype else typed(x, dtype)
    return typed(x, arithmetic_type(dtype))


def unrounded(x: Node) -> Node:
    """A product of 16-bit floats, as the float32 that it is summed in."""
    if isinstance(x.op, MatMul | Conv):
        return node(x.op, x.inputs, x.shape, scalars.arithmetic_type(x.dtype))
    if isinstance(x.op, Reshape | Transpose):
        return node(x.op, [unrounded(x.inputs[0])], x.shape)
    return widened(x)


def filled(shape: Sequence[Extent], value: Operand, dtype: str) -> Node:
    return broadcast(typed(value, dtype), shape)


def axes_of(x: Node, dims: int | Sequence[int] | None) -> list[int]:
    """No dimensions mean all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [dim % x.rank for dim in listed] if x.rank else []


def without(x: Node, axes: Sequence[int]) -> Node:
    """Those dimensions, which have one element each."""
    single = conformed(x, tuple(1 if dim in axes else n for dim, n in enumerate(x.shape)))
    return reshape(single, [n for dim, n in enumerate(x.shape) if dim not in axes])


def replaced(values: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*values[:axis], *new, *values[axis + 1 :])


def for_each(values: int | Sequence[int], rank: int) -> list[int]:
    """One number may stand for all dimensions."""
    return [int(n) for n in np.broadcast_to(values, rank)]
