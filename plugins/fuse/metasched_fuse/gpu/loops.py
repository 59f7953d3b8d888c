"""Loops of a fixed length, as a thread runs them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx

from metasched.rules import GpuTarget

Body = Callable[[Any], tirx.Stmt]

_UNROLLED_STEPS = 8


class Loops:
    """Each method calls its body with the index. A loop of one iteration is left out."""

    def __init__(self, dtype: Any, thread: Any, threads: int) -> None:
        self._dtype, self._thread, self._threads = dtype, thread, threads

    def number(self, value: int) -> Any:
        return tirx.const(value, self._dtype)

    def loop(self, extent: int, kind: Any, body: Body, marks: Any = None) -> tirx.Stmt:
        if extent == 1:
            return body(self.number(0))
        var = ir.Var("n", self._dtype)
        return tirx.For(var, self.number(0), self.number(extent), kind, body(var), None, marks)

    def unrolled(self, extent: int, body: Body) -> tirx.Stmt:
        return self.loop(extent, tirx.ForKind.UNROLLED, body)

    def rolled(self, extent: int, body: Body) -> tirx.Stmt:
        """But for a few steps at a time."""
        steps = extent if extent <= _UNROLLED_STEPS else math.gcd(extent, _UNROLLED_STEPS // 2)

        def few(outer: Any) -> tirx.Stmt:
            return self.unrolled(steps, lambda inner: body(outer * steps + inner))

        return self.loop(extent // steps, tirx.ForKind.SERIAL, few, {"disable_unroll": True})

    def vector(self, extent: int, body: Body) -> tirx.Stmt:
        """Its consecutive elements are loaded and stored together."""
        return self.loop(extent, tirx.ForKind.UNROLLED, body, {GpuTarget.VECTOR_ACCESSES: 1})

    def nest(
        self,
        levels: Sequence[tuple[Callable[[int, Body], tirx.Stmt], int]],
        body: Callable[..., tirx.Stmt],
    ) -> tirx.Stmt:
        """Each level is one of these methods, and an extent."""
        if not levels:
            return body()
        (make, extent), *inner = levels
        return make(extent, lambda n: self.nest(inner, lambda *others: body(n, *others)))

    def spread(self, shape: Sequence[int], body: Callable[..., tirx.Stmt]) -> tirx.For:
        """The team's threads take the indices of `shape` in turn."""
        count, turn = math.prod(shape), ir.Var("turn", self._dtype)
        turns, flat = -(-count // self._threads), turn * self._threads + self._thread
        digits = (flat // math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        work = body(*(x % shape[dim] if dim else x for dim, x in enumerate(digits)))
        work = guarded(work, [flat < count] if count % self._threads else [])
        kind = tirx.ForKind.UNROLLED if turns <= 2 * _UNROLLED_STEPS else tirx.ForKind.SERIAL
        return tirx.For(turn, self.number(0), self.number(turns), kind, work)


def guarded(statement: tirx.Stmt, tests: Sequence[Any]) -> tirx.Stmt:
    return tirx.IfThenElse(tirx.all(*tests), statement, None) if tests else statement
