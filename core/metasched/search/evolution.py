"""The paper's search: evolution over traces, steered by the cost model."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate
from metasched.search.beliefs import Forecast, forecast
from metasched.search.lineage import across_trunks, likeliest_moves, one_of_each_family, trunk
from metasched.search.strategy import SearchState, Strategy

_EARLY_TRIALS = 32
"""Until then each result changes the beliefs most, so turns are short."""
_SHORT_TURN = 4
_OPENING_DRAWS = 20
_RANDOM_SHARE = 0.1
_CONTENDERS = 128
_ELITE = 8
_LEAST_CHAINS = 6
_CROSSOVER_SHARE, _BLEND_SHARE = 0.2, 0.15
_TEMPERATURES = (0.03, 0.01, 0.003)
_RESERVE = 96


class Evolution(Strategy):
    """Runs Metropolis-Hastings chains from the fastest traces, and picks among all that they meet.

    Each step mutates or crosses a trace, and is accepted by how fast it might be, at a falling
    temperature. A pick is the one with the greatest expected gain, given the picks before it.
    Later a share of the picks is random, so that the model keeps seeing what it would not choose.
    """

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._pool: dict[str, Candidate] = {}
        """Met and not yet measured. Ranking them again costs far less than drawing others."""
        self._picked: list[Candidate] = []
        self._has_opened = False

    def propose(self, count: int) -> list[Candidate]:
        state = self.state
        is_early = len(state.trials) < _EARLY_TRIALS
        if is_early and not state.is_hurried:
            count = min(count, max(_SHORT_TURN, count // 2))
        known = state.fastest(_CONTENDERS)
        elite = across_trunks(one_of_each_family(known))[:_ELITE]
        steps = len(_TEMPERATURES) if self._has_opened and not state.is_hurried else 1
        if is_early:
            self._meet(state.draw(self._opening(known, count)))
        self._has_opened = True
        if not state.proposer.is_failing:
            # A hurried turn has one round of draws, and half of those are seldom new.
            self._evolve(elite, max(_LEAST_CHAINS, count * (1 + state.is_hurried)), steps)
        chosen = sum(is_early or state.rng.random() >= _RANDOM_SHARE for _ in range(count))
        picks = self._pick([] if is_early else elite, chosen)
        return picks + state.take_random(count - len(picks))

    def _opening(self, known: Sequence[Candidate], count: int) -> list[Recipe]:
        """First the default's neighbours, if there is a default. Then some from further off."""
        state, most = self.state, max(count, _OPENING_DRAWS)
        default = next((candidate for candidate in known if not candidate.departures()), None)
        if default and not state.wide and not self._has_opened:
            moves = likeliest_moves(default.decisions, most)
            return [Recipe(mutate=frozenset([site]), step=step) for site, step in moves]
        wanted = most if not self._has_opened else 2 * count if state.wide else count // 2
        return [state.random_recipe(explore=0.3) for _ in range(wanted)]

    def _meet(self, candidates: Iterable[Candidate | None]) -> None:
        met = (*self._pool.values(), *filter(None, candidates))
        self._pool = {c.fingerprint: c for c in met if c.fingerprint not in self.state.seen}

    def _forecast(self, candidates: Sequence[Candidate]) -> Forecast:
        state = self.state
        return forecast(partial(state.model.predict, state.workload), state.trials, candidates)

    def _hopes(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """How fast each may well be."""
        believed = self._forecast(candidates)
        return dict(zip(candidates, believed.speeds + believed.spreads / 2, strict=True))

    def _evolve(self, elite: list[Candidate], size: int, steps: int) -> None:
        """Add all that `size` chains meet to the pool. Some start from its most hopeful."""
        state, rng = self.state, self.state.rng
        if not elite and not self._pool:
            return
        hopes = self._hopes([*elite, *self._pool.values()])
        hopeful = sorted(self._pool.values(), key=hopes.__getitem__, reverse=True)[:_ELITE]
        is_trusted = len(elite) > 1 or not hopeful
        measured = size if not hopeful else 2 * size // 3 if is_trusted else 0
        chains = self._by_rank(elite, measured) + self._by_rank(hopeful, size - measured)
        mates = elite if is_trusted else hopeful
        for temperature in _TEMPERATURES[:steps]:
            children = state.draw([self._offspring(parent, mates) for parent in chains])
            self._meet(children)
            hopes = self._hopes([*chains, *filter(None, children)])
            for position, child in enumerate(children):
                gain = hopes[child] - hopes[chains[position]] if child else -math.inf
                if child and rng.random() < math.exp(min(0, gain) / temperature):
                    chains[position] = child

    def _offspring(self, parent: Candidate, mates: list[Candidate]) -> Recipe:
        state, rng = self.state, self.state.rng
        lot = rng.random() if len(mates) > 1 else 1
        if lot < _CROSSOVER_SHARE:
            return state.crossover(rng.choice([*mates, None]), parent)
        if lot < _CROSSOVER_SHARE + _BLEND_SHARE:
            return state.blend(parent, *self._by_rank([x for x in mates if x is not parent], 1))
        return state.mutation(parent, rng.choice((1, 1, 2)))

    def _by_rank(self, ranked: list[Candidate], count: int) -> list[Candidate]:
        weights = [1 / (rank + 1) for rank in range(len(ranked))]
        return self.state.rng.choices(ranked, weights, k=count) if count else []

    def _pick(self, elite: list[Candidate], count: int) -> list[Candidate]:
        """Every other pick competes only within the trunk of one of the `elite`."""
        state = self.state
        self._meet([])
        if not (pool := list(self._pool.values())):
            return []
        done = {trial.candidate for trial in state.trials}
        self._picked = [pick for pick in self._picked[-_RESERVE:] if pick not in done]
        believed = self._forecast([*pool, *self._picked])
        for position in range(len(self._picked)):
            believed = believed.once_measured(len(pool) + position)
        gains = believed.gains[: len(pool)]
        state.outlook = float(gains.max())
        self._pool = {pool[n].fingerprint: pool[n] for n in np.argsort(-gains)[:_RESERVE]}

        left, picks = list(range(len(pool))), list[Candidate]()
        while left and len(picks) < count:
            wanted = list(map(trunk, self._by_rank(elite, len(picks) % 2 if elite else 0)))
            own = [n for n in left if trunk(pool[n]) in wanted]
            left.remove(position := max(own or left, key=believed.gains.__getitem__))
            picks.append(pool[position])
            believed = believed.once_measured(position)
        self._picked += picks
        return state.take_new(picks, count)
