"""The paper's search: evolution over traces, steered by the cost model."""

import heapq
import math

from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Trial
from metasched.search.strategy import Strategy

_MIN_TRIALS = 12
"""Until this many have succeeded there is too little to learn from."""
_EARLY_SITES = 3
_SWITCH_CHOICES = 6
_RANDOM_SHARE = 0.1
_ELITE = 8
_CHAINS_PER_PICK = 1.5
_TEMPERATURES = (0.03, 0.01, 0.003)


class Evolution(Strategy):
    """Runs Metropolis-Hastings chains from the fastest traces, and picks the best that they meet.

    Each step mutates a decision and is accepted by the model's score, at a falling temperature.
    A share of the picks is random, so that the model keeps seeing what it would not choose.
    """

    def propose(self, count: int) -> list[Candidate]:
        state = self.state
        measured = [t for t in state.trials if t.candidate and math.isfinite(t.latency)]
        if len(measured) < _MIN_TRIALS:
            picks = state.take_new(state.draw(self._opening(measured, count)), count)
        else:
            elite = heapq.nsmallest(_ELITE, measured, key=lambda trial: trial.latency)
            guided = sum(state.rng.random() >= _RANDOM_SHARE for _ in range(count))
            met = self._evolve(
                [t.candidate for t in elite if t.candidate], math.ceil(count * _CHAINS_PER_PICK)
            )
            picks = state.take_new(sorted(met, key=met.__getitem__, reverse=True), guided)
        return picks + state.take_random(count - len(picks))

    def _opening(self, measured: list[Trial], count: int) -> list[Recipe]:
        """Programs near the default. Its earliest decisions shape the rest, so they move first."""
        state = self.state
        defaults = (t.candidate for t in measured if t.candidate and not t.candidate.departures())
        free = [d for default in defaults for d in default.decisions if d.choices > 1]
        if len(measured) <= 1:
            chosen, tries = free[:_EARLY_SITES], 3
        else:  # Then the later ones that are switches rather than sizes.
            chosen, tries = [d for d in free[_EARLY_SITES:] if d.choices <= _SWITCH_CHOICES], 2
        sites = [d.site for d in chosen for _ in range(min(d.choices - 1, tries))]
        moves = [Recipe(state.rng.getrandbits(32), mutate=frozenset([site])) for site in sites]
        return moves + [state.random_recipe(explore=0.3) for _ in range(count)]

    def _evolve(self, elite: list[Candidate], size: int) -> dict[Candidate, float]:
        """Every candidate that `size` chains meet, with its score."""
        state, rng = self.state, self.state.rng
        chains = rng.choices(elite, [1 / (rank + 1) for rank in range(len(elite))], k=size)
        scores = self._scored(chains)
        for temperature in _TEMPERATURES:
            children = state.draw([state.mutation(c, rng.choice((1, 1, 2))) for c in chains])
            scores |= self._scored([child for child in children if child])
            for position, child in enumerate(children):
                gain = scores[child] - scores[chains[position]] if child else -math.inf
                if child and rng.random() < math.exp(min(0, gain) / temperature):
                    chains[position] = child
        return scores

    def _scored(self, candidates: list[Candidate]) -> dict[Candidate, float]:
        scores = self.state.model.predict(self.state.workload, candidates)
        return dict(zip(candidates, map(float, scores), strict=True))
