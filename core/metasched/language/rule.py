"""A rule: one independent transformation, which joins one or more phases."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, ClassVar, cast

import pydantic
from typing_extensions import dataclass_transform

from metasched.errors import UsageError
from metasched.ir.target import Target
from metasched.language.matrix_unit import MatrixUnit
from metasched.language.recorder import Block

if TYPE_CHECKING:
    from metasched.language.schedule import Schedule

PHASES = ("rewrite", "inline", "plan", "prepare", "tile", "place", "finish", "polish", "validate")
"""The names of the phases, in the order in which they run. Each is a method of `Rule`."""
WHOLE_PROGRAM_PHASES = ("rewrite", "polish", "validate")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Rule:
    """Subclass this, set `name`, and override the phases that the rule joins.

    Annotated attributes are its options, which a manifest sets under `with`. They are checked
    against their types, pydantic constraints included.

    A rule declines by returning, and refuses a sample by raising `Reject`. It must be a pure
    function of the program, the target and what it samples. Within a phase the manifest orders
    the rules, and each visits every block, consumers first.
    """

    name: ClassVar[str]
    takes_open_sizes: ClassVar[bool] = True
    """If not, it is skipped for a workload that has open sizes."""
    calls: ClassVar[tuple[str, ...]] = ()
    """The rules that it gets from `sch.rule`. A space that has it needs those installed."""

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid", use_attribute_docstrings=True)

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def configure(cls, options: dict[str, Any]) -> "Rule":
        """An instance with checked options. Raises pydantic's `ValidationError`."""
        return _adapter(cast(Any, cls)).validate_python(options)

    @classmethod
    def schema(cls, references: str = "#/$defs/") -> dict[str, Any]:
        """A JSON Schema of the options, with their docstrings."""
        return _adapter(cast(Any, cls)).json_schema(ref_template=references + "{model}")

    @classmethod
    def phases(cls) -> list[str]:
        """The phases whose methods this rule overrides."""
        return [phase for phase in PHASES if getattr(cls, phase) is not getattr(Rule, phase)]

    def options(self) -> dict[str, Any]:
        """The values of this rule's options, by name."""
        return dict(vars(self))

    def matrix_units(self, dtype: str, target: Target) -> list[MatrixUnit]:
        """Those that it offers the space's other rules for operands of `dtype`, the best first."""
        return []

    def rewrite(self, sch: "Schedule") -> None:
        """Replace the function, with `sch.rewrite`, where no primitive can make the change."""

    def inline(self, sch: "Schedule", block: Block) -> None:
        """Make cheap blocks disappear."""

    def plan(self, sch: "Schedule", block: Block) -> None:
        """Claim `block` and draw its tiles, changing nothing. Only unclaimed blocks come here."""

    def prepare(self, sch: "Schedule", block: Block) -> None:
        """Pad, factor or reindex, so that the plans can be carried out."""

    def tile(self, sch: "Schedule", block: Block) -> None:
        """Split and order the loops, and give them their roles."""

    def place(self, sch: "Schedule", block: Block) -> None:
        """Add caches and packing, and move producers and epilogues into the tiles."""

    def finish(self, sch: "Schedule", block: Block) -> None:
        """Parallelise, vectorise, unroll, bind and tensorize."""

    def polish(self, sch: "Schedule") -> None:
        """Rewrite the finished program, in a way that no primitive could work across."""

    def validate(self, sch: "Schedule") -> None:
        """Raise `Reject` if the finished program should not be built."""


@functools.cache
def _adapter(rule: Any) -> pydantic.TypeAdapter[Rule]:
    try:
        return pydantic.TypeAdapter(rule)
    except pydantic.PydanticUserError as error:
        raise UsageError(
            f"rule '{rule.name}' ({rule.__module__}) has an option of a type that no manifest can "
            f"hold. If it is no option, mark it ClassVar. {error.message.partition('. ')[0]}."
        ) from None
