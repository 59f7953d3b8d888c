"""All that the core knows of a model. The rest is with the plugin `models`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class FallbackNode:
    """A node that is not compiled, and runs in the model's own framework."""

    op_type: str
    name: str
    reason: str
    share: float
    """Of the time that the framework takes for the whole model."""


class Whole(Protocol):
    """What makes a program's tasks a model, as `Model` does."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def fallbacks(self) -> Sequence[FallbackNode]: ...

    def assembly(self, bench: Any, program: Any) -> Any:
        """Its `Assembly` on a `Bench`. `program` is the `Program` that holds it."""

    def race(self, bench: Any, program: Any, finalists: Any, seconds: float) -> Any:
        """As `Measurer.race_tasks`, with the kernels timed inside the model."""
