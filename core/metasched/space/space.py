"""A space: an ordered list of rules, run in phases over a workload's blocks."""

import hashlib
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from metasched.errors import Reject, RuleError
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.primitives import Intrinsics
from metasched.language.recorder import Block
from metasched.language.rule import PHASES, WHOLE_PROGRAM_PHASES, Rule
from metasched.language.sampler import Recipe
from metasched.language.schedule import Schedule
from metasched.space.manifest import FORMAT
from metasched.space.validate import validate


@dataclass(frozen=True)
class Space:
    name: str
    target: str
    """The kind of target that it is for."""
    rules: tuple[Rule, ...]
    description: str = ""
    library: Mapping[str, type[Rule]] = field(default_factory=dict)
    """The rules that its own may call by name."""
    intrinsics: Intrinsics = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Equal for spaces with the same rules and options, whatever they are called."""
        content = [(rule.name, sorted(rule.options().items())) for rule in self.rules]
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def as_manifest(self) -> dict[str, Any]:
        """A manifest that extends nothing, and spells out every option."""
        entries = [
            {"use": rule.name, "with": to_jsonable_python(rule.options())} for rule in self.rules
        ]
        rules = [{key: value for key, value in entry.items() if value} for entry in entries]
        return {"version": FORMAT, "name": self.name, "target": self.target, "rules": rules}

    def run(self, workload: Workload, target: Target, recipe: Recipe | None = None) -> Schedule:
        """Draw one program. Raises `Reject` for an illegal one, `RuleError` for a rule's bug."""
        sch = Schedule(workload, target, recipe, self.library, self.intrinsics)
        for phase in PHASES:
            for rule in self.rules:
                if phase not in rule.phases():
                    continue
                if phase in WHOLE_PROGRAM_PHASES:
                    _call(rule, phase, sch)
                    continue
                for block in reversed(sch.blocks()):
                    if block.node is not None and not (phase == "plan" and sch.plan_of(block)):
                        _call(rule, phase, sch, block)
        validate(sch.func)
        return sch


def _call(rule: Rule, phase: str, sch: Schedule, *block: Block) -> None:
    try:
        with sch.acting_as(rule.name, *block):
            getattr(rule, phase)(sch, *block)
    except Reject as refusal:
        raise Reject(f"{rule.name}: {refusal}") from refusal
    except MemoryError:
        raise
    except Exception as error:
        raise RuleError(
            f"rule '{rule.name}' ({type(rule).__module__}) has a bug in its {phase} phase:\n"
            + traceback.format_exc()
        ) from error
