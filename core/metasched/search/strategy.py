"""What a search strategy provides, what it works with, and the simplest one."""

import dataclasses
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from metasched.cost.features import sure_flops
from metasched.cost.model import CostModel
from metasched.ir.workload import Workload
from metasched.language.distributions import Value
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Trial
from metasched.search.lineage import by_block
from metasched.search.proposer import Proposer
from metasched.workers.deadline import Deadline

_FRUITLESS_DRAWS = 96
_GAIN = 0.99
_PATIENCE = 100


@dataclass
class SearchState:
    """One task's search, as its strategy sees it."""

    workload: Workload
    proposer: Proposer
    model: CostModel
    rng: random.Random
    deadline: Deadline
    wide: bool = False
    trials: list[Trial] = field(default_factory=list)
    """All so far, those of earlier runs included."""
    seen: set[str] = field(default_factory=set)
    """The fingerprints of the candidates that have been handed out for measuring."""
    best: float = math.inf
    last_gain: int = 0
    """How many trials there were when the best latency last fell by 1%."""
    borrowed: int = 0
    """How many trials of similar workloads the model has learnt from."""
    is_hurried: bool = False
    """Whether a cluster stands idle, so that a candidate now beats a better one later."""
    outlook: float | None = None
    """The share of speed that the next trial is expected to gain, where the strategy can tell."""
    least_flops: float = math.inf
    """The fewest operations in multiply-adds of any program that the strategy has drawn."""
    _milestone: float = math.inf

    @property
    def stale(self) -> int:
        """Trials since the last gain."""
        return len(self.trials) - self.last_gain

    def learn(self, trials: Sequence[Trial]) -> None:
        """Take in finished trials. The search loop calls this."""
        self.model.update(self.workload, trials)
        for trial in trials:
            self.trials.append(trial)
            if trial.candidate:
                self.seen.add(trial.candidate.fingerprint)
            self.best = min(self.best, trial.latency)
            if self.best < _GAIN * self._milestone:
                self._milestone, self.last_gain = self.best, len(self.trials)

    def fastest(self, count: int) -> list[Candidate]:
        """Of programs that compile to the same code, only the first."""
        distinct: dict[bytes | str, Candidate] = {}
        for trial in sorted(self.trials, key=lambda trial: trial.latency):
            if len(distinct) < count and trial.candidate and trial.latency < math.inf:
                distinct.setdefault(trial.code or trial.candidate.fingerprint, trial.candidate)
        return list(distinct.values())

    def scores(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """Each one's predicted speed, as a share of the fastest so far."""
        predicted = self.model.predict(self.workload, candidates)
        return dict(zip(candidates, map(float, predicted), strict=True))

    def draw(self, recipes: Sequence[Recipe]) -> list[Candidate | None]:
        """Run the space once for each recipe. None stands for a sample that was refused."""
        drawn = self.proposer.propose(recipes, self.deadline)
        self.least_flops = min([self.least_flops, *(sure_flops(x.features) for x in drawn if x)])
        return drawn

    def random_recipe(self, explore: float = 1.0) -> Recipe:
        """A recipe with a fresh seed, for drawing a new candidate."""
        explore = 1.0 if self.wide else explore
        return Recipe(self.rng.getrandbits(32), explore=explore, wide=self.wide)

    def mutation(self, parent: Candidate, sites: int = 1) -> Recipe:
        """`parent` with some decisions moved. Those left at their defaults follow the defaults."""
        free = [decision for decision in parent.decisions if decision.choices > 1]
        weights = [decision.choices.bit_length() for decision in free]
        moved = self.rng.choices(free, weights, k=sites) if free else []
        return self._variant(parent, [decision.site for decision in moved])

    def neighbour(self, parent: Candidate, site: str, step: int) -> Recipe:
        """`parent` with `site` moved to one of its neighbours, counted from the likeliest."""
        return dataclasses.replace(self._variant(parent, [site]), step=step)

    def crossover(self, head: Candidate | None, tail: Candidate) -> Recipe:
        """`tail`, with the first few decisions of one block from `head`; with None, drawn anew."""
        blocks = list(by_block(tail).values()) or [[]]
        [block] = self.rng.choices(blocks, [1 + len(decisions) for decisions in blocks])
        early = {decision.site for decision in block[: self.rng.randint(1, 1 + len(block) // 3)]}
        pinned = {site: value for site, value in self._kept(tail).items() if site not in early}
        if head:
            pinned |= {site: value for site, value in self._kept(head).items() if site in early}
        return dataclasses.replace(self._variant(tail, () if head else early), pinned=pinned)

    def blend(self, one: Candidate, other: Candidate) -> Recipe:
        """What each has changed from the defaults. Where both have, the value is either's."""
        own, others = self._kept(one), self._kept(other)
        taken = {s: x for s, x in others.items() if s not in own or self.rng.random() < 0.5}
        return dataclasses.replace(self._variant(one, ()), pinned=own | taken)

    def _variant(self, parent: Candidate, sites: Iterable[str]) -> Recipe:
        seed = self.rng.getrandbits(32)
        return Recipe(seed, self._kept(parent), float(self.wide), frozenset(sites), self.wide)

    def _kept(self, parent: Candidate) -> dict[str, Value]:
        return {d.site: d.value for d in parent.decisions} if self.wide else parent.departures()

    def take_new(self, candidates: Iterable[Candidate | None], count: int) -> list[Candidate]:
        """The first `count` that have not been handed out yet, which now count as handed out."""
        taken: list[Candidate] = []
        for candidate in candidates:
            if len(taken) < count and candidate and candidate.fingerprint not in self.seen:
                self.seen.add(candidate.fingerprint)
                taken.append(candidate)
        return taken

    def take_random(self, count: int) -> list[Candidate]:
        """`count` new draws from the prior; fewer if the space seems to hold no more."""
        taken: list[Candidate] = []
        fruitless = 0
        while len(taken) < count and fruitless < _FRUITLESS_DRAWS and not self.deadline.passed:
            wanted = count - len(taken)
            batch = [self.random_recipe() for _ in range(max(wanted, min(fruitless, 16)))]
            new = self.take_new(self.draw(batch), wanted)
            fruitless = 0 if new else fruitless + len(batch)
            taken += new
            if self.proposer.is_failing:
                break
        return taken


class Strategy(ABC):
    """Chooses what to measure next. New trials appear in `state.trials` between calls."""

    def __init__(self, state: SearchState) -> None:
        self.state = state

    @property
    def has_converged(self) -> bool:
        """Whether more trials are unlikely to gain. A search with no budget then stops."""
        return self.state.stale >= _PATIENCE

    @abstractmethod
    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` candidates, got through `state.take_new`. None ends the task's search."""


StrategyFactory = Callable[[SearchState], Strategy]
"""What `metasched_strategies` registers. A subclass of `Strategy` is one."""


class RandomSearch(Strategy):
    """Independent draws from the prior."""

    def propose(self, count: int) -> list[Candidate]:
        return self.state.take_random(count)
