"""The table of converters, and help with their arguments.

A converter takes a node's inputs in order and its attributes by name, so one parameter serves for
what was an attribute in one opset and is an input in the next. If it has these parameters, it also
gets `opset`, the number of `outputs`, the node's `label`, and the standard's `definition` of the
operator as a `Body`. Several outputs are a tuple.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from metasched import Array
from metasched.sizes import Extent, Undecided

from ...graph.nodes import Extents, Input, Node, Unsupported, in_order, open_sizes

F = TypeVar("F", bound=Callable[..., Any])
Ints = Node | Sequence[int]
Body = Callable[[Sequence[Any]], Sequence[Any]]
"""A subgraph, as a function from its inputs to its outputs."""

CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*operators: str) -> Callable[[F], F]:
    def register(converter: F) -> F:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def element_type(code: int) -> np.dtype[Any]:
    """ONNX is imported only now, since PyTorch's reader uses these converters too."""
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(code)


def known(argument: Any) -> Array:
    """The value of an attribute, or of an input that has to be constant."""
    if not isinstance(argument, Node):
        return np.asarray(argument)
    if argument.value is None:
        refuse_open(argument)
        raise Unsupported("a size, axis or weight that depends on the inputs is not supported")
    return argument.value


def refuse_open(x: Node) -> None:
    """Raises `Undecided` if `x` would be a constant, were the sizes fixed."""
    nodes = list(in_order([x]))
    if not any(isinstance(each.op, Input) for each in nodes):
        compared = [x for each in nodes if each.dtype == "bool" for x in each.inputs]
        for size in (size for each in (*compared, *nodes) for size in open_sizes(each)):
            raise Undecided(size)


def extents(argument: Ints | None) -> list[Extent]:
    """As `ints`, where open sizes will do as well."""
    if isinstance(argument, Node) and isinstance(argument.op, Extents):
        return list(argument.op.values)
    return list(ints(argument))


def ints(argument: Ints | None) -> list[int]:
    return [] if argument is None else [int(n) for n in known(argument).reshape(-1)]
