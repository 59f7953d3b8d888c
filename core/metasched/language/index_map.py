"""Index maps, such as `lambda k, j: (j // 64, k, j % 64)`, as data that a trace can hold."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}

Term = int | str | Sequence[Any]
"""A number, an input such as "i0", or [operator, left, right]."""


@dataclass(frozen=True)
class IndexMap:
    """A map from `rank` indices to `len(terms)` indices."""

    rank: int
    terms: Sequence[Term]

    @classmethod
    def of(cls, function: Callable[..., Sequence[Any]], rank: int | None = None) -> "IndexMap":
        """Record what `function` computes. One that takes `*indices` needs its `rank`."""
        rank = len(inspect.signature(function).parameters) if rank is None else rank
        return cls(rank, [_term(x) for x in function(*(_Symbol(f"i{n}") for n in range(rank)))])

    def __call__(self, *indices: Any) -> list[Any]:
        def value(term: Term) -> Any:
            if isinstance(term, int):
                return term
            if isinstance(term, str):
                return indices[int(term[1:])]
            return _OPERATORS[term[0]](value(term[1]), value(term[2]))

        return [value(term) for term in self.terms]

    def __repr__(self) -> str:
        def text(term: Term, nested: bool = False) -> str:
            if isinstance(term, int | str):
                return str(term)
            inner = f"{text(term[1], True)} {term[0]} {text(term[2], True)}"
            return f"({inner})" if nested else inner

        inputs = ", ".join(f"i{n}" for n in range(self.rank))
        return f"lambda {inputs}: [{', '.join(map(text, self.terms))}]"


def _term(value: Any) -> Term:
    return value.term if isinstance(value, _Symbol) else int(value)


def _binary(symbol: str, *, reflected: bool = False) -> Callable[[Any, Any], "_Symbol"]:
    def method(self: Any, other: Any) -> "_Symbol":
        left, right = (other, self) if reflected else (self, other)
        return _Symbol([symbol, _term(left), _term(right)])

    return method


@dataclass(frozen=True)
class _Symbol:
    term: Term

    __add__, __radd__ = _binary("+"), _binary("+", reflected=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", reflected=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", reflected=True)
    __floordiv__ = _binary("//")
    __mod__ = _binary("%")
