"""Matrix products."""

import math

from ...graph.nodes import Node
from ...graph.symbolic import grid
from ...graph.tensors import apply, matmul, reduce, reshape, transpose
from ...passes import quantised
from .indexing import look_up
from .table import CONVERTERS, converts

CONVERTERS["MatMul"] = quantised.matmul

_SPARE_LETTERS = "0123456789"


@converts("Gemm")
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Node:
    a, b = (quantised.transpose(x) if flip else x for x, flip in ((a, transA), (b, transB)))
    product = quantised.matmul(a, b)
    product = product if alpha == 1 else apply("mul", product, alpha)
    if c is None or beta == 0:
        return product
    return apply("add", product, c if beta == 1 else apply("mul", c, beta))


@converts("Einsum")
def einsum(*operands: Node, equation: str) -> Node:
    """From left to right, two operands at a time."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term) + 3 for x, term in zip(operands, terms, strict=True)]
    dots = _SPARE_LETTERS[
        : max((n for n, t in zip(hidden, terms, strict=True) if "." in t), default=0)
    ]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, hidden, strict=True)]
    result = result.replace("...", dots)
    (x, letters), *others = map(_diagonal, operands, terms)
    for position, other in enumerate(others, 1):
        wanted = result + "".join(terms[position + 1 :])
        x, letters = _contract(x, letters, *other, wanted)
    return _arranged(x, letters, [*result])


def _diagonal(x: Node, letters: str) -> tuple[Node, str]:
    """With each letter only once."""
    distinct = "".join(dict.fromkeys(letters))
    if distinct == letters:
        return x, letters
    places = grid(tuple(x.shape[letters.index(c)] for c in distinct))
    return look_up(x, [places[distinct.index(c)] for c in letters], ""), distinct


def _contract(a: Node, left: str, b: Node, right: str, wanted: str) -> tuple[Node, str]:
    batch = [c for c in left if c in right and c in wanted]
    depth = "".join(c for c in left if c in right and c not in wanted)
    rows = "".join(c for c in left if c not in right and c in wanted)
    columns = "".join(c for c in right if c not in left and c in wanted)
    product = matmul(
        _arranged(a, left, [*batch, rows, depth]), _arranged(b, right, [*batch, depth, columns])
    )
    own = [a.shape[left.index(c)] for c in rows] + [b.shape[right.index(c)] for c in columns]
    return reshape(product, (*product.shape[:-2], *own)), "".join(batch) + rows + columns


def _arranged(x: Node, letters: str, groups: list[str]) -> Node:
    """With one dimension for each group of letters, and summed over the letters in none."""
    kept = [letters.index(c) for c in "".join(groups)]
    summed = [dim for dim in range(x.rank) if dim not in kept]
    shape = [math.prod(x.shape[letters.index(c)] for c in group) for group in groups]
    return reshape(transpose(reduce("sum", x, summed), kept + summed), shape)
