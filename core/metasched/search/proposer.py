"""Drawing candidates from a space, in workers, since any rule may crash or hang."""

import pickle
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import cloudpickle

from metasched.cost.features import extract
from metasched.ir.target import Target
from metasched.ir.workload import Workload, fingerprint
from metasched.language.distributions import Choice, Distribution, Tiling
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Failure
from metasched.search.explored import Explored
from metasched.space.space import Space
from metasched.workers.deadline import Deadline
from metasched.workers.executor import Workers
from metasched.workers.pool import Limits

SCHEDULING = Limits(seconds=10, on_error="rule")
"""The limits for a job that runs rules, to pass to `Bench.workers.map`."""


class Proposer:
    """Turns recipes into candidates for one workload, by running the rules in workers."""

    def __init__(self, space: Space, workload: Workload, target: Target, workers: Workers) -> None:
        self.workload = workload
        self._task = space, workload, target
        self._explored = Explored()
        self._workers = workers
        self.rejections: Counter[str] = Counter()
        """How often each reason for refusing a sample was given."""
        self._failures: list[Failure] = []
        self._known_bugs: set[str] = set()

    def attempt(
        self, recipes: Sequence[Recipe], deadline: Deadline
    ) -> dict[int, Candidate | Failure]:
        """By position, the outcomes that were ready before the deadline."""
        return _attempt([(self, recipe) for recipe in recipes], self._workers, deadline)

    def propose(self, recipes: Sequence[Recipe], deadline: Deadline) -> list[Candidate | None]:
        """A candidate for each recipe, or None. Why there was none is kept for the report."""
        outcomes = self.attempt(recipes, deadline)
        for outcome in outcomes.values():
            if isinstance(outcome, Failure):
                self._note(outcome)
        found = (outcomes.get(position) for position in range(len(recipes)))
        return [outcome if isinstance(outcome, Candidate) else None for outcome in found]

    @property
    def is_failing(self) -> bool:
        """Whether failures are waiting to be counted, which may end the search."""
        return bool(self._failures)

    def take_failures(self) -> list[Failure]:
        """Those since the last call that each cost a trial."""
        failures, self._failures = self._failures, []
        return failures

    @cached_property
    def _pickled_task(self) -> bytes:
        return bytes(cloudpickle.dumps(self._task))

    def _note(self, failure: Failure) -> None:
        if failure.cause == "rejected":
            self.rejections[failure.detail] += 1
        elif failure.cause != "rule" or failure.detail not in self._known_bugs:
            self._known_bugs.add(failure.detail)  # Meeting the same exception again is free.
            self._failures.append(failure)


def draw_defaults(proposers: Sequence[Proposer]) -> None:
    """On all cores at once. Each proposer then has its own at hand."""
    if proposers:
        _attempt([(each, Recipe()) for each in proposers], proposers[0]._workers, Deadline())


def _attempt(
    work: Sequence[tuple[Proposer, Recipe]], workers: Workers, deadline: Deadline
) -> dict[int, Candidate | Failure]:
    known = enumerate(proposer._explored.find(recipe) for proposer, recipe in work)
    outcomes: dict[int, Candidate | Failure] = {n: found for n, found in known if found}
    new = [(n, *item) for n, item in enumerate(work) if n not in outcomes]
    jobs = [partial(_draw_pickled, proposer._pickled_task, recipe) for _, proposer, recipe in new]
    for number, drawn in workers.completed(jobs, SCHEDULING, deadline):
        position, proposer, _ = new[number]
        outcomes[position] = drawn if isinstance(drawn, Failure) else drawn.candidate
        if not isinstance(drawn, Failure) and drawn.distributions is not None:
            proposer._explored.add(drawn.candidate, drawn.distributions)
    return dict(sorted(outcomes.items()))


class Drawn(NamedTuple):
    candidate: Candidate
    distributions: dict[str, Distribution[Any]] | None
    """By site. None if a rule brought a kind of its own, whose code must stay in the worker."""


def draw(space: Space, workload: Workload, target: Target, recipe: Recipe) -> Drawn:
    sch = space.run(workload, target, recipe)
    trace, func = sch.trace(), sch.func
    features = extract(workload, func, target)
    candidate = Candidate.of(trace, fingerprint(func), features)
    distributions = {decision.site: drawn_from for decision, drawn_from in sch.journal().sites}
    are_plain = all(type(each) in (Choice, Tiling) for each in distributions.values())
    return Drawn(candidate, distributions if are_plain else None)


def _draw_pickled(task: bytes, recipe: Recipe) -> Drawn:
    space, workload, target = pickle.loads(task)
    return draw(space, workload, target, recipe)
