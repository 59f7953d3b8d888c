"""Python's numbers in a graph: arithmetic on sizes, and what PyTorch has assumed of them.

An integer is an `Extent`. A float or a truth that depends on open sizes is a `Node` of rank 0.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from metasched.sizes import Extent, Size, Undecided, maximum, minimum

from ..graph import symbolic
from ..graph.constraints import require_at_most, require_equal
from ..graph.nodes import Node, Unsupported, constant, in_order, open_sizes
from ..graph.tensors import apply, cast

_ON_EXTENTS: dict[Any, Callable[..., Any]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{f: f for f in (operator.floordiv, operator.mod)},
    **dict.fromkeys((operator.pos, torch.sym_int, math.floor, math.ceil, math.trunc), lambda x: x),
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    operator.pow: lambda x, n: math.prod([x] * operator.index(n)) if n >= 0 else NotImplemented,
}


def _whole(x: Node) -> Any:
    size = cast(x, "int64")
    if (entries := symbolic.entries(size)) is None:
        for each in (n for inner in in_order([x]) for n in open_sizes(inner)):
            raise Undecided(each)
        raise Unsupported("it takes an integer that depends on the inputs' values")
    return entries.item()


def _real(x: Node) -> Node:
    return cast(x, "float64")


_ON_NODES: dict[Any, Callable[..., Any]] = {
    **{f: functools.partial(apply, f.__name__) for f in (operator.add, operator.sub, operator.mul)},
    operator.truediv: lambda a, b: apply("div", _real(a), _real(b)),
    operator.pow: lambda a, b: apply("pow", _real(a), _real(b)),
    operator.neg: lambda x: apply("mul", x, -1),
    operator.pos: lambda x: x,
    operator.eq: lambda a, b: apply("equal", a, b),
    operator.ne: lambda a, b: apply("not", apply("equal", a, b)),
    operator.lt: lambda a, b: apply("less", a, b),
    operator.le: lambda a, b: apply("less_equal", a, b),
    operator.gt: lambda a, b: apply("less", b, a),
    operator.ge: lambda a, b: apply("less_equal", b, a),
    operator.and_: lambda a, b: apply("and", a, b),
    operator.or_: lambda a, b: apply("or", a, b),
    torch.sym_not: lambda x: apply("not", x),
    torch.sym_max: lambda a, b: apply("max", a, b),
    torch.sym_min: lambda a, b: apply("min", a, b),
    torch.sym_float: _real,
    **dict.fromkeys((math.sqrt, torch._sym_sqrt), lambda x: apply("sqrt", _real(x))),
    **dict.fromkeys((torch.sym_int, math.trunc), _whole),
    math.floor: lambda x: _whole(apply("floor", x)),
    math.ceil: lambda x: _whole(apply("ceil", x)),
}


def computed(function: Any, args: Sequence[Any]) -> Any:
    if function is torch.sym_sum:
        terms = args[0] if isinstance(args[0], list | tuple) else args
        return functools.reduce(lambda *pair: computed(operator.add, pair), terms)
    if all(isinstance(x, int | float) for x in args):
        return function(*args)
    is_whole = function in _ON_EXTENTS and all(isinstance(x, int | Size) for x in args)
    if is_whole and (result := _ON_EXTENTS[function](*args)) is not NotImplemented:
        return result
    if function not in _ON_NODES or not all(isinstance(x, int | float | Size | Node) for x in args):
        raise Unsupported("the function is not supported")
    nodes = list(map(as_node, args))
    return _ON_NODES[function](*(map(_real, nodes) if any(x.is_float for x in nodes) else nodes))


def as_node(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    return symbolic.sizes(value) if isinstance(value, Size) else constant(value)


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda x, n: math.prod([x] * operator.index(n)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": maximum,
    "Min": minimum,
}


def require(guard: Any, sizes: Mapping[Any, Size], hints: Mapping[Any, int]) -> None:
    """That a condition on the symbols in `sizes` holds in every call, as it does for the `hints`.

    Raises `Undecided` where that would fix a dimension.
    """

    def extent(x: Any) -> Extent:
        if x.is_Integer or x.is_Symbol:
            return int(x) if x.is_Integer else sizes[x]
        if type(x).__name__ not in _FUNCTIONS:
            raise undecided
        result: Extent = functools.reduce(_FUNCTIONS[type(x).__name__], map(extent, x.args))
        return result

    if not guard.free_symbols:
        return
    undecided = Undecided(sizes[min(guard.free_symbols, key=str)])
    if isinstance(guard, sympy.And | sympy.Or):
        held = [each for each in guard.args if each.xreplace(hints)]
        for each in held if isinstance(guard, sympy.And) else held[:1]:
            require(each, sizes, hints)
    elif not guard.is_Relational:
        raise undecided
    elif isinstance(guard, sympy.Eq):
        gap = extent(guard.lhs) - extent(guard.rhs)
        if isinstance(gap, Size) and gap.linear():
            raise undecided
        require_equal(extent(guard.lhs), extent(guard.rhs))
    elif not isinstance(guard, sympy.Ne):
        require_at_most(extent(guard.lts) + (guard.rel_op in ("<", ">")), extent(guard.gts))
    elif guard.rhs not in (0, 1) or "Mod" in str(guard):  # Any size may be 0 or 1, as in export.
        small, large = sorted(guard.args, key=lambda side: side.xreplace(hints))
        require_at_most(extent(small) + 1, extent(large))
