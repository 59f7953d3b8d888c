"""A space: an ordered list of rules, run in phases over a workload's blocks."""

import hashlib
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from metasched.errors import PrimitiveError, Reject, RuleError
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.primitives import Intrinsics
from metasched.language.recorder import Block
from metasched.language.rule import PHASES, WHOLE_PROGRAM_PHASES, Rule
from metasched.language.sampler import Recipe
from metasched.language.schedule import Schedule
from metasched.space.validate import validate

FORMAT = 1
"""Of manifests."""


@dataclass(frozen=True)
class Turn:
    """One call of one rule."""

    rule: Rule
    phase: str
    block: Block | None = None
    """None in a phase that sees the whole program."""

    def take(self, sch: Schedule) -> None:
        """Call the rule. Raises `Reject` if it refuses the sample, and `RuleError` for its bug."""
        rule, block = self.rule, [self.block] if self.block else []
        try:
            with sch.acting_as(rule.name, *block):
                if rule.takes_open_sizes or not sch.workload.size_names:
                    getattr(rule, self.phase)(sch, *block)
                else:
                    sch.decline("it knows only fixed sizes, and this workload has open ones")
        except (MemoryError, RuleError):
            raise
        except Exception as error:
            if isinstance(error, Reject) and not isinstance(error, PrimitiveError):
                raise Reject(f"{rule.name}: {error}") from error
            raise RuleError(
                f"rule '{rule.name}' ({type(rule).__module__}) has a bug in its {self.phase} "
                f"phase:\n{traceback.format_exc()}"
            ) from error


@dataclass(frozen=True)
class Space:
    """A search space: configured rules, which run in phases to draw a program."""

    name: str
    target: str
    """The kind of target that it is for."""
    rules: tuple[Rule, ...]
    description: str = ""
    library: Mapping[str, type[Rule]] = field(default_factory=dict)
    """The rules that its own may call by name."""
    intrinsics: Intrinsics = field(default_factory=dict)
    revision: str = ""
    """A digest of those rules that are not installed, so that an edit starts a new search."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of the installed plugins that its rules come from, by name."""

    @property
    def key(self) -> str:
        """Trials are reused only under the same key: `rules_key`, then a digest of `versions`."""
        versions = hashlib.sha256(repr(sorted(self.versions.items())).encode()).hexdigest()[:6]
        return f"{self.rules_key}-{versions}" if self.versions else self.rules_key

    @property
    def rules_key(self) -> str:
        """Equal for spaces with the same rules and options, whatever they are called."""
        content = [(rule.name, sorted(rule.options().items())) for rule in self.rules]
        return hashlib.sha256(f"{content}{self.revision}".encode()).hexdigest()[:16]

    def as_manifest(self) -> dict[str, Any]:
        """A manifest that extends nothing, and spells out every option."""
        entries = [
            {"use": rule.name, "with": to_jsonable_python(rule.options())} for rule in self.rules
        ]
        rules = [{key: value for key, value in entry.items() if value} for entry in entries]
        return {"version": FORMAT, "name": self.name, "target": self.target, "rules": rules}

    def run(self, workload: Workload, target: Target, recipe: Recipe | None = None) -> Schedule:
        """Draw one program. Raises `Reject` for an illegal one, `RuleError` for a rule's bug."""
        sch = self.start(workload, target, recipe)
        for turn in self.turns(sch):
            turn.take(sch)
        validate(sch.func)
        return sch

    def start(self, workload: Workload, target: Target, recipe: Recipe | None = None) -> Schedule:
        """A schedule of the unscheduled program, on which the `turns` can be taken one by one."""
        return Schedule(workload, target, recipe, self.library, self.intrinsics, self.rules)

    def turns(self, sch: Schedule) -> Iterator[Turn]:
        """The calls that make up one run. Each must be taken before the next is asked for."""
        for phase in PHASES:
            for rule in self.rules:
                if phase not in rule.phases():
                    continue
                if phase in WHOLE_PROGRAM_PHASES:
                    yield Turn(rule, phase)
                    continue
                for block in reversed(sch.blocks()):
                    if block.node is not None and not (phase == "plan" and sch.plan_of(block)):
                        yield Turn(rule, phase, block)
