"""What the check finds out about a model's reading."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from metasched import Array, UsageError

from . import noise


@dataclass(frozen=True)
class Audit:
    """A comparison with the framework on one example, node by node."""

    misread: Mapping[str, str]
    """The nodes that differ, in order and by their first outputs, each with a message."""
    outputs: Mapping[str, Array]
    """Of those same nodes in a row, before any pass has changed them, with float64 sums."""


@runtime_checkable
class Auditor(Protocol):
    """A source whose framework can show its inner values."""

    def audit(self, inputs: Mapping[str, Array], tolerance: float) -> Audit | None:
        """None where it cannot tell."""


class Misread(UsageError):
    """Some nodes give other results than the framework's, which should run them."""

    nodes: Mapping[str, str] = {}
    """As `Audit.misread`."""

    @classmethod
    def of(cls, path: Path, nodes: Mapping[str, str]) -> "Misread":
        error = cls(f"{path}: {next(iter(nodes.values()))}.")
        error.nodes = nodes
        return error


def amount(actual: Array, expected: Array) -> str:
    """How they differ, in words."""
    if actual.shape != expected.shape:
        return f"in its shape, {list(actual.shape)} for {list(expected.shape)}"
    if (distance := noise.distance(actual, expected)) == np.inf:
        return "in an infinity or a NaN" if expected.any() else "where that is all zero"
    is_counted = expected.dtype.kind in "iub"
    return f"in {distance:.2g} of its elements" if is_counted else f"by {distance:.2g} of its range"
