"""The call table: which kernels a call of an artifact runs, and on which places in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from metasched.ir.staging import Staged
from metasched_runtime.signature import Signature
from metasched_runtime.sizes import Extent

ALIGNMENT = 256
"""Of every weight and intermediate value. It suits cache lines and a GPU's fragments alike."""


class Compiled(Protocol):
    """A task's kernel. A back end links it from whichever of these forms suits it."""

    @property
    def signature(self) -> Signature: ...

    @property
    def staged(self) -> Staged: ...

    @property
    def files(self) -> Mapping[str, Path]:
        """What `Backend.build` wrote for it, where `Staged.is_trusting` held."""


@dataclass(frozen=True)
class Bound:
    """An operand of indices, which must all be from `floor` up to `limit`."""

    operand: int
    floor: Extent
    limit: Extent
    user: str
    """What looks them up, for the error message."""


@dataclass(frozen=True)
class Place:
    """Where one operand of a `Step` lies."""

    pool: Literal["argument", "weights", "scratch", "size"]
    at: Extent
    """The position of one of the entry's arguments, an offset in bytes, or an open size's value."""
    offset: Extent = 0
    """Within an argument, in bytes. Only a back end that `extends_caches` gets any but 0."""


@dataclass(frozen=True)
class Step:
    """One call of a kernel."""

    kernel: int
    places: tuple[Place, ...]
    """In the order of its function's parameters. The operands of `bounds` are positions here."""
    bounds: tuple[Bound, ...] = ()
    sizes: Mapping[str, Extent] = field(default_factory=dict)
    """For `bounds`: each of the kernel's open sizes, in terms of the entry's."""
    when: Extent = 0
    """It is taken only in calls where this is 0 or more."""


@dataclass(frozen=True)
class Entry:
    """One function of an artifact. Its extents may be in terms of its signature's open sizes.

    An operator has `run` and perhaps `prepare`. A model has a `run` for each of its variants.
    """

    signature: Signature
    """Its `arguments` are the function's parameters, in order."""
    steps: tuple[Step, ...]
    scratch_bytes: Extent = 0
    weight_bytes: int = 0
    """The size of the weights, which all entries share. An operator has none, and a model some."""
    function: Literal["run", "prepare"] = "run"
    """Its name, and that of the function of each kernel that its steps call."""
