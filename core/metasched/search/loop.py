"""The search loop: choose a task, propose, measure, record."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from metasched.ir.program import Task
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Failure, Trial
from metasched.measure.cluster import Cluster
from metasched.measure.measurer import Measurer, Request
from metasched.measure.peak import Peak
from metasched.search.sharing import estimated_cost, promise
from metasched.search.strategy import SearchState, Strategy
from metasched.search.warm import RELATIVES, WarmStart
from metasched.store.store import Study
from metasched.workers.deadline import Deadline

HOPELESS_AFTER = 8
"""A task is given up when this many trials of a run have failed and none has ever succeeded."""
_TURN = 16
"""The candidates usually proposed at once, so that a large cluster is shared out and fed early."""

Stop = Literal["time", "trials", "peak", "converged", "exhausted", "failed"]
"""Why a search ended."""


@dataclass(frozen=True)
class Budget:
    deadline: Deadline
    trials: int | None = None
    """For all tasks together, those of earlier runs included."""
    patience: float | None = math.inf
    """A task rests after this many trials without a gain. With None, when its strategy says so."""
    peak: Peak | None = None
    """If given, a task rests too once it is near this."""


class TaskSearch:
    """One task's trials, past and new."""

    def __init__(self, task: Task, study: Study, strategy: Strategy, warm: WarmStart) -> None:
        self.task = task
        self.study = study
        self.state: SearchState = strategy.state
        self._strategy = strategy
        self._warm = None if self.state.wide else warm
        self.is_exhausted = False
        self.under_way = 0
        """How many of its candidates are being measured."""
        self.state.learn(study.trials())
        self.reused = len(self.state.trials)
        self.last_winner = study.contenders(1)
        """The best record that earlier runs left, if any."""

    @property
    def best(self) -> float:
        return self.state.best

    @property
    def new_trials(self) -> list[Trial]:
        return self.state.trials[self.reused :]

    @property
    def is_hopeless(self) -> bool:
        return self.best == math.inf and len(self.new_trials) >= HOPELESS_AFTER

    def why_closed(self, budget: Budget) -> Stop | None:
        """None if it should get more trials."""
        state, patience = self.state, budget.patience
        if self.is_hopeless or self.is_exhausted:
            return "failed" if self.best == math.inf else "exhausted"
        flops = min(state.least_flops, state.workload.flops)  # A rewrite may need fewer.
        has_looked = state.least_flops < math.inf
        if budget.peak and has_looked and budget.peak.is_reached(flops / self.best):
            return "peak"
        is_over = self._strategy.has_converged if patience is None else state.stale >= patience
        return "converged" if is_over else None

    def default(self, deadline: Deadline) -> list[Candidate]:
        """The program that takes every default, unless it has been measured."""
        return self.state.take_new(self.state.proposer.propose([Recipe()], deadline), 1)

    def propose(self, count: int) -> list[Candidate]:
        # Not before its first turn, so that a task learns from those of its own program too.
        warm, self._warm = self._warm, None
        seeds = warm.seeds(self.study.relatives(RELATIVES), self.state, count) if warm else []
        candidates = seeds or self._strategy.propose(count)
        self.is_exhausted = not candidates and not self.state.proposer.is_failing
        return candidates

    def promise(self, peers: Sequence[SearchState]) -> float:
        return promise(self.task, self.state, peers, self.under_way)

    def record(self, trial: Trial) -> None:
        self.study.add(trial)
        self.state.learn([trial])


class Search:
    def __init__(
        self,
        tasks: Sequence[TaskSearch],
        measurer: Measurer,
        budget: Budget,
        on_trial: Callable[["Search"], None],
    ) -> None:
        self.tasks = tasks
        self.failures: Counter[str] = Counter()
        self._measurer = measurer
        self._budget = budget
        self._on_trial = on_trial
        self._in_flight: dict[Request, TaskSearch] = {}

    @property
    def latency(self) -> float:
        """The whole program's, by its tasks' best kernels so far."""
        return sum(search.task.weight * search.best for search in self.tasks)

    @property
    def trials(self) -> int:
        """Measured in this run."""
        return sum(len(search.state.trials) - search.reused for search in self.tasks)

    @property
    def reused(self) -> int:
        return sum(search.reused for search in self.tasks)

    def run(self) -> Stop:
        # An operator's default is measured however short the time. A model's tasks take their
        # turns by size, and those that the time does not reach keep their defaults unmeasured.
        deadline = self._budget.deadline
        limit = deadline if len(self.tasks) > 1 else Deadline()
        for search in sorted(self.tasks, key=lambda search: -estimated_cost(search.task)):
            if not search.state.wide and not search.reused and self._room() > 0:
                self._submit(search, search.default(limit))
            if len(self._in_flight) >= self._measurer.capacity:
                self._collect(limit)
        while self._in_flight and not limit.passed:
            self._collect(limit)

        while not deadline.passed:
            wanted = min(self._measurer.capacity - len(self._in_flight), self._room())
            if wanted > 0 and (chosen := self._most_promising()):
                chosen.state.is_hurried = wanted > max(_TURN, len(self._in_flight))
                large = self._measurer.large_turn if isinstance(self._measurer, Cluster) else 0
                turn = max(_TURN, min(large, len(chosen.state.trials)))
                self._submit(chosen, chosen.propose(int(min(wanted, turn))))
                if wanted > turn and turn != large:  # After a large one, outcomes are waiting.
                    continue
            elif not self._in_flight:
                return self._why_over() if wanted > 0 else "trials"
            if self._in_flight:
                self._collect(deadline)
        if self._in_flight:
            self._collect(deadline)  # What is finished is kept, and the devices drop the rest.
        return "time"

    def _why_over(self) -> Stop:
        costliest = max(self.tasks, key=lambda search: search.task.weight * search.best)
        return costliest.why_closed(self._budget) or "converged"

    def _room(self) -> float:
        """How many more trials the budget allows."""
        limit = math.inf if self._budget.trials is None else self._budget.trials
        return limit - self.trials - self.reused - len(self._in_flight)

    def _most_promising(self) -> TaskSearch | None:
        states = [search.state for search in self.tasks]
        tasks = [search for search in self.tasks if not search.why_closed(self._budget)]
        return max(tasks, key=lambda search: search.promise(states), default=None)

    def _submit(self, search: TaskSearch, candidates: Sequence[Candidate]) -> None:
        requests = [Request(search.task.workload, c, search.best) for c in candidates]
        self._in_flight.update(dict.fromkeys(requests, search))
        search.under_way += len(requests)
        self._measurer.submit(requests)
        for failure in search.state.proposer.take_failures():
            if self._room() > 0:
                self._record(search, Trial(None, failure))

    def _collect(self, deadline: Deadline) -> None:
        for request, outcome in self._measurer.collect(deadline):
            search = self._in_flight.pop(request)
            search.under_way -= 1
            search.is_exhausted = False  # What it has just learnt may lead somewhere new.
            self._record(search, Trial(request.candidate, outcome, self._measurer.code_of(request)))

    def _record(self, search: TaskSearch, trial: Trial) -> None:
        search.record(trial)
        if isinstance(trial.outcome, Failure):
            self.failures[trial.outcome.cause] += 1
        self._on_trial(self)
