"""The paper's search: evolution over traces, steered by the cost model."""

import math
from collections import Counter

from metasched.language.distributions import Value
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate
from metasched.search.strategy import SearchState, Strategy

_MIN_TRIALS = 12
"""Until this many have succeeded there is too little to learn from."""
_EARLY_SITES = 3
_SWITCH_CHOICES = 6
_RANDOM_SHARE = 0.1
_ELITE = 8
_TEMPERATURES = (0.03, 0.01, 0.003)
_RESERVE = 128
_CURIOSITY = 0.02
"""What a decision that has never been measured adds to a score. Trees cannot tell its worth."""


class Evolution(Strategy):
    """Runs Metropolis-Hastings chains from the fastest traces, and picks the best that they meet.

    Each step mutates a decision and is accepted by the model's score, at a falling temperature.
    A share of the picks is random, so that the model keeps seeing what it would not choose.
    """

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._reserve: list[Candidate] = []
        """Met and passed over. Ranking them again costs far less than drawing others."""
        self._tried: Counter[tuple[str, Value]] = Counter()

    def propose(self, count: int) -> list[Candidate]:
        state = self.state
        known = state.fastest(_MIN_TRIALS)
        if not known or len(known) + state.borrowed < _MIN_TRIALS:
            picks = state.take_new(state.draw(self._opening(known, count)), count)
        else:
            guided = sum(state.rng.random() >= _RANDOM_SHARE for _ in range(count))
            picks = self._pick(self._evolve(known[:_ELITE], count), guided)
        return picks + state.take_random(count - len(picks))

    def _opening(self, known: list[Candidate], count: int) -> list[Recipe]:
        """Programs near the default. Its earliest decisions shape the rest, so they move first."""
        state = self.state
        defaults = (candidate for candidate in known if not candidate.departures())
        free = [d for default in defaults for d in default.decisions if d.choices > 1]
        if len(known) <= 1:
            chosen, tries = free[:_EARLY_SITES], 3
        else:  # Then the later ones that are switches rather than sizes.
            chosen, tries = [d for d in free[_EARLY_SITES:] if d.choices <= _SWITCH_CHOICES], 2
        moves = [
            Recipe(mutate=frozenset([decision.site]), step=step)
            for decision in chosen
            for step in range(min(decision.choices - 1, tries))
        ]
        return moves + [state.random_recipe(explore=0.3) for _ in range(count - len(moves))]

    def _evolve(self, elite: list[Candidate], size: int) -> dict[Candidate, float]:
        """The reserve and every candidate that `size` chains meet, each with its score."""
        state, rng = self.state, self.state.rng
        chains = rng.choices(elite, [1 / (rank + 1) for rank in range(len(elite))], k=size)
        scores = state.scores([*chains, *self._reserve])
        for temperature in _TEMPERATURES:
            children = state.draw([state.mutation(c, rng.choice((1, 1, 2))) for c in chains])
            scores |= state.scores([child for child in children if child])
            for position, child in enumerate(children):
                gain = scores[child] - scores[chains[position]] if child else -math.inf
                if child and rng.random() < math.exp(min(0, gain) / temperature):
                    chains[position] = child
        return scores

    def _pick(self, scores: dict[Candidate, float], count: int) -> list[Candidate]:
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        fresh = {c.fingerprint: c for c in ranked if c.fingerprint not in self.state.seen}
        self._reserve = list(fresh.values())[:_RESERVE]
        picks: list[Candidate] = []
        while self._reserve and len(picks) < count:
            picks.append(max(self._reserve, key=lambda c: scores[c] + self._curiosity(c)))
            self._reserve.remove(picks[-1])
            self._tried.update((d.site, d.value) for d in picks[-1].decisions)
        return self.state.take_new(picks, count)

    def _curiosity(self, candidate: Candidate) -> float:
        tries = (self._tried[d.site, d.value] for d in candidate.decisions)
        return _CURIOSITY / (1 + min(tries, default=0))
