"""Errors that depend on values. A kernel can only refuse an index, so they become a lookup."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...graph.constraints import require_at_most, require_equal
from ...graph.nodes import Extents, Map, Node, Unsupported, constant
from ...graph.symbolic import entries
from ...graph.tensors import apply, cast, reduce, reshape, take
from ...kernels.fusion import stored
from .table import converts, typed


@dataclass(frozen=True)
class Assertion:
    passed: Node
    """True. To compute it is to make the check."""


def refusing(is_bad: Node, label: str) -> Assertion:
    count = reshape(reduce("max", cast(is_bad, "int32"), range(is_bad.rank)), ())
    index = apply("mul", apply("max", count, 0), 2)
    if index.value is not None and index.value:
        raise Unsupported("it always raises an error")
    return Assertion(take(constant([True, True]), index, 0, f"a check of {label}"))


def after(assertion: Assertion, x: Node) -> Node:
    return x if assertion.passed.value is not None else apply("where", assertion.passed, x, x)


def asserted(outputs: Sequence[Node], assertions: Sequence[Assertion]) -> list[Node]:
    """The smallest output is made to depend on them."""
    if not assertions:
        return list(outputs)
    carrier = min((x for x in outputs if x.size != 0), key=lambda x: x.nominal_size, default=None)
    if carrier is None:
        raise Unsupported("it only checks values")
    checked = functools.reduce(lambda x, each: after(each, x), assertions, carrier)
    return [checked if x is carrier else x for x in outputs]


@converts("_assert_async _assert_scalar")
def assert_true(condition: Any, message: str = "", *, label: str) -> Assertion | None:
    truth = typed(condition, "bool")
    if truth.value is not None and truth.value.all():
        return None
    comparison = stored(truth)
    if any(isinstance(x.op, Extents) for x in comparison.inputs):
        match comparison.op, [x.item() for x in map(entries, comparison.inputs) if x is not None]:
            case Map("less" | "less_equal" as name), [small, large]:
                require_at_most(small + (name == "less"), large)
                return None
            case Map("equal"), [a, b]:
                require_equal(a, b)
                return None
    return refusing(apply("not", truth), label)
