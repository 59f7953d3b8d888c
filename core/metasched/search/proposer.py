"""Drawing candidates from a space, in workers, since any rule may crash or hang."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from metasched.cost.features import extract
from metasched.ir.target import Target
from metasched.ir.workload import Workload, fingerprint
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Failure
from metasched.measure.deadline import Deadline
from metasched.measure.pool import Limits, Pool
from metasched.space.space import Space

SCHEDULING = Limits(seconds=10, on_error="rule")


class Proposer:
    def __init__(self, space: Space, workload: Workload, target: Target, workers: Pool) -> None:
        self._draw = partial(draw, space, workload, target)
        self._workers = workers
        self.rejections: Counter[str] = Counter()
        """How often each reason for refusing a sample was given."""
        self._failures: list[Failure] = []
        self._known_bugs: set[str] = set()

    def attempt(
        self, recipes: Sequence[Recipe], deadline: Deadline
    ) -> dict[int, Candidate | Failure]:
        """By position, the outcomes that were ready before the deadline."""
        draws = [partial(self._draw, recipe) for recipe in recipes]
        return dict(sorted(self._workers.completed(draws, SCHEDULING, deadline)))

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

    def _note(self, failure: Failure) -> None:
        if failure.cause == "rejected":
            self.rejections[failure.detail] += 1
        elif failure.cause != "rule" or failure.detail not in self._known_bugs:
            self._known_bugs.add(failure.detail)  # Meeting the same exception again is free.
            self._failures.append(failure)


def draw(space: Space, workload: Workload, target: Target, recipe: Recipe) -> Candidate:
    sch = space.run(workload, target, recipe)
    trace, func = sch.trace(), sch.func
    return Candidate.of(trace, fingerprint(func), extract(workload, func, trace.decisions, target))
