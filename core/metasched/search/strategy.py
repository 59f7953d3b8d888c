"""What a search strategy provides, what it works with, and the simplest one."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from metasched.cost.model import CostModel
from metasched.ir.workload import Workload
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Trial
from metasched.measure.deadline import Deadline
from metasched.search.proposer import Proposer

_FRUITLESS_DRAWS = 96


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

    def draw(self, recipes: Sequence[Recipe]) -> list[Candidate | None]:
        """Run the space once for each recipe. None stands for a sample that was refused."""
        return self.proposer.propose(recipes, self.deadline)

    def random_recipe(self, explore: float = 1.0) -> Recipe:
        explore = 1.0 if self.wide else explore
        return Recipe(self.rng.getrandbits(32), explore=explore, wide=self.wide)

    def mutation(self, parent: Candidate, sites: int = 1) -> Recipe:
        """`parent` with some decisions moved. Those left at their defaults follow the defaults."""
        free = [decision for decision in parent.decisions if decision.choices > 1]
        weights = [decision.choices.bit_length() for decision in free]
        moved = self.rng.choices(free, weights, k=sites) if free else []
        pinned = {d.site: d.value for d in parent.decisions} if self.wide else parent.departures()
        mutate = frozenset(decision.site for decision in moved)
        return Recipe(self.rng.getrandbits(32), pinned, float(self.wide), mutate, self.wide)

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

    @abstractmethod
    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` candidates, got through `state.take_new`. None ends the task's search."""


StrategyFactory = Callable[[SearchState], Strategy]


class RandomSearch(Strategy):
    """Independent draws from the prior."""

    def propose(self, count: int) -> list[Candidate]:
        return self.state.take_random(count)
