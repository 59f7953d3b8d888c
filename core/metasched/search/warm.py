"""The warm start: what the store knows of similar workloads seeds a search and trains its model."""

from collections.abc import Iterable, Sequence

from metasched.ir.workload import Workload
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate
from metasched.search.strategy import SearchState
from metasched.store.store import Study

_SEEDS = (4, 2, 1)
"""How many winners come from each relative, the nearest first."""
RELATIVES = len(_SEEDS)
_LESSONS = 256


class WarmStart:
    def __init__(self, own: Iterable[Workload]) -> None:
        self._taught = {workload.key for workload in own}
        """The workloads whose trials the one model of all tasks has seen already."""

    def seeds(self, relatives: Sequence[Study], state: SearchState, count: int) -> list[Candidate]:
        """The relatives' winning decisions, made again here. Only measuring tells their worth."""
        recipes = []
        for relative, seeds in zip(relatives, _SEEDS, strict=False):
            winners = [trial.candidate for trial in relative.contenders(seeds)]
            recipes += [Recipe(pinned=winner.departures()) for winner in winners if winner]
            workload = relative.workload()
            if workload.key not in self._taught:
                self._taught.add(workload.key)
                state.model.update(workload, relative.trials(_LESSONS))
            state.borrowed += relative.size()
        return state.take_new(state.draw(recipes), count)
