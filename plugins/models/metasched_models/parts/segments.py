"""Cutting a model's nodes into runs that are compiled, and runs that its framework takes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Unit:
    """A node of the source model."""

    op_type: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    content: Any
    """The framework's own form of it."""
    reason: str | None = None
    """Why it is not compiled."""
    is_free: bool = False
    """It gives constants or sizes, which a compiled part must see made. So each part has a copy."""
    work: float = 0
    """In elements read or written, or what takes as long."""


@dataclass(frozen=True, eq=False)
class Segment:
    units: Sequence[Unit]
    """In order, with the free ones that the others need."""
    inputs: Sequence[str]
    outputs: Sequence[str]

    @property
    def own(self) -> list[Unit]:
        return [unit for unit in self.units if not unit.is_free]

    @property
    def is_compiled(self) -> bool:
        return self.own[0].reason is None


class Segmenter:
    def __init__(self, units: Sequence[Unit], inputs: Collection[str], outputs: Sequence[str]):
        """`units` are in order. A name that is neither an input nor a unit's is a weight's."""
        self._units, self._inputs, self._outputs = units, inputs, outputs
        self._makers = {name: unit for unit in units for name in unit.outputs}
        for name in outputs:
            self._makers[name].is_free = False

    def segments(self) -> list[Segment]:
        """As few as can be: each unit joins the first segment of its kind that has its inputs."""
        levels: dict[str, int] = {}
        groups: dict[int, list[Unit]] = {}
        for unit in self._units:
            level = max((levels.get(name, 0) for name in unit.inputs), default=0)
            if not unit.is_free:
                level += level % 2 != (unit.reason is not None)
                groups.setdefault(level, []).append(unit)
            levels.update(dict.fromkeys(unit.outputs, level))
        wanted, found = set(self._outputs), list[Segment]()
        for level in sorted(groups, reverse=True):
            found.insert(0, self.segment(groups[level], wanted))
            wanted.update(found[0].inputs)
        return found

    def segment(self, own: Iterable[Unit], wanted: Collection[str]) -> Segment:
        members, made = set(own), list[str]()
        for unit in reversed(self._units):
            if unit in members:
                makers = (self._makers.get(name) for name in unit.inputs)
                members.update(maker for maker in makers if maker and maker.is_free)
        units = [unit for unit in self._units if unit in members]
        made += (name for unit in units if not unit.is_free for name in unit.outputs)
        inputs = (
            name
            for unit in units
            for name in unit.inputs
            if name in self._inputs or self._makers.get(name, unit) not in members
        )
        return Segment(units, list(dict.fromkeys(inputs)), [x for x in made if x in wanted])
