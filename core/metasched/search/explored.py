"""The part of a space that has been drawn, kept so that the rules need not run again for it.

Near a search's leaders, half of all recipes lead to a program that an earlier one led to.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from metasched.language.distributions import Distribution, Value
from metasched.language.sampler import Recipe, Sampler
from metasched.language.trial import Candidate

_MAX_CANDIDATES = 512


@dataclass(frozen=True)
class _Fork:
    site: str
    distribution: Distribution[Any]
    branches: dict[Value | None, "_Fork | Candidate"] = field(default_factory=dict)


class Explored:
    """A tree with a fork at each sample site. When it is full, it starts again."""

    def __init__(self) -> None:
        self._trunk: dict[Value | None, _Fork | Candidate] = {}
        self._size = 0

    def find(self, recipe: Recipe) -> Candidate | None:
        """What the rules would make of `recipe`, if they have made it before."""
        sampler, node = Sampler(recipe), self._trunk.get(None)
        try:
            while isinstance(node, _Fork):
                node = node.branches.get(sampler.decide(node.site, node.distribution))
        except Exception:  # A bad weight, say. The rules will meet it too, and be named for it.
            return None
        return node

    def add(self, candidate: Candidate, distributions: Mapping[str, Distribution[Any]]) -> None:
        if self._size == _MAX_CANDIDATES:
            self._trunk, self._size = {}, 0
        self._size += 1
        branches = self._trunk
        value: Value | None = None
        for decision in candidate.decisions:
            fork = branches.get(value)
            if not isinstance(fork, _Fork) or fork.site != decision.site:
                fork = branches[value] = _Fork(decision.site, distributions[decision.site])
            branches, value = fork.branches, decision.value
        branches[value] = candidate
