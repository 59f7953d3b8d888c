"""Where the values at sample sites come from: defaults, the prior, or an earlier trace."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from metasched.language.distributions import Distribution, V, Value


@dataclass(frozen=True)
class Decision:
    """What one site returned in one run."""

    site: str
    value: Value
    is_default: bool
    choices: int
    """The size of the site's support."""


@dataclass(frozen=True)
class Recipe:
    """How to decide at every site of one run. The empty recipe takes every default."""

    seed: int = 0
    pinned: Mapping[str, Value] = field(default_factory=dict)
    """Values to keep where they are still legal. Where they are not, the nearest are taken."""
    explore: float = 0.0
    """The chance that a site that is not pinned draws a value instead of taking its default."""
    mutate: frozenset[str] = frozenset()
    """Sites that move to a neighbour of the value they would otherwise have."""
    wide: bool = False
    """Ignore priors: every legal value is equally likely."""
    step: int | None = None
    """Which neighbour those sites move to, counted from the likeliest. By default, one is drawn."""
    fallback: int = 0
    """In place of its default, a site takes this one of its fallbacks, from 1, or its last."""


class Sampler:
    """Follows a recipe through one run, and notes what it decides."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._rng = random.Random(recipe.seed)
        self.decisions: dict[str, Decision] = {}
        self.distributions: dict[str, Distribution[Any]] = {}

    def decide(self, site: str, distribution: Distribution[V]) -> V:
        while site in self.decisions:  # A site inside a loop is reached more than once.
            site += "'"
        value = self._starting_value(site, distribution)
        if site in self._recipe.mutate:
            value = self._moved(value, distribution)
        self.distributions[site] = distribution
        is_default = value == distribution.default
        self.decisions[site] = Decision(site, value, is_default, len(distribution.support))
        return value

    def _starting_value(self, site: str, distribution: Distribution[V]) -> V:
        recipe = self._recipe
        if site in recipe.pinned:
            if recipe.pinned[site] in distribution.support:
                return cast(V, recipe.pinned[site])
            nearest = distribution.nearest(recipe.pinned[site])
            return distribution.draw(self._rng, nearest, uniform=recipe.wide)
        if self._rng.random() >= recipe.explore:
            return [distribution.default, *distribution.fallbacks[: recipe.fallback]][-1]
        return distribution.draw(self._rng, distribution.support, uniform=recipe.wide)

    def _moved(self, value: V, distribution: Distribution[V]) -> V:
        moves, step = distribution.moves(value, uniform=self._recipe.wide), self._recipe.step
        if not moves:
            return value
        if step is not None:
            return sorted(moves, key=moves.__getitem__, reverse=True)[step % len(moves)]
        weights = list(moves.values())
        return self._rng.choices(list(moves), weights if any(weights) else None)[0]
