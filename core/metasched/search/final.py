"""The final: each task's best kernels are timed again, in turns and with care.

The quick timings of a search favour the lucky, so it is the final that picks the winners. A model's
kernels race inside the model, where they meet the caches as they will in use. An operator's race
alone, as they did in the search. There the search's timings also tell which are close enough to
enter, and whether a race was disturbed. The default always enters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from metasched.errors import MetaschedError
from metasched.ir.program import Program, Task
from metasched.ir.workload import Workload
from metasched.language.trial import UNTUNED, Candidate, Failure, Trial
from metasched.measure.measurer import Measurer, Request
from metasched.search.loop import TaskSearch
from metasched.store.store import Study
from metasched.workers.deadline import Deadline

_FINALISTS = 5
_WEIGHT_BYTES = 1.5e9
"""Each lineup of finalists has its own packed weights, and together they stay under this."""
_RESERVES = 4
"""For each finalist, how many of other runs' records are read, in case the best ones fail."""
_CLOSE = 1.15
_CLEAR_WIN = 0.99
"""The best of several timings is lucky, so a rival must beat the default by this much."""
_NOISY = 1.2
_NAIVE_FLOPS = 1e9
_RUNS_IN_A_TRIAL = 4

Fields = Sequence[Sequence[Trial]]
"""For each task, some of its kernels with their latencies."""


@dataclass(frozen=True)
class Ranking:
    """How one task's kernels came out of the final."""

    best: list[Trial]
    """The fastest first."""
    is_retimed: bool
    """If not, the task was not raced, and `best` has the search's timings."""
    failed: list[Trial]
    untuned_latency: float | None
    """None in a model, and where the untuned program was too slow to take."""

    def record(self, study: Study) -> None:
        study.revise(self.failed)
        if self.is_retimed:
            study.settle(self.best)


class Final:
    def __init__(self, program: Program, measurer: Measurer, time: float | None) -> None:
        """`time` is the budget of the whole run."""
        self._program = program
        self._measurer = measurer
        self._is_alone = program.has_one_call
        if self._is_alone:
            self.finalists, self._margin = _FINALISTS, _CLOSE
            self.seconds = min(1.0, 0.02 * time) if time else 0.3
        else:
            lineups = int(_WEIGHT_BYTES / (1 + program.weight_bytes))
            self.finalists, self._margin = max(2, min(_FINALISTS - 1, lineups)), math.inf
            self.seconds = min(20.0, 0.03 * time) if time else 1.0

    def duration(self, latency: float) -> float:
        """How long the races will take, on the generous side, if one run takes `latency`."""
        if self._is_alone:
            return 3.5 * self.seconds + 8 * self.finalists * latency
        return max(self.seconds, 5 * self.finalists * latency)

    def contenders(self, search: TaskSearch) -> list[Trial]:
        """This run's trials and other runs' records, in the order in which they get a place.

        After the fastest come the last winner and the default, which owe nothing to a lucky timing.
        With nothing timed, it gives the first failure.
        """
        others = search.study.contenders(_RESERVES * self.finalists)
        codes = {
            _fingerprint(trial): trial.code for trial in search.state.trials if trial.candidate
        }
        distinct: dict[bytes | str, Trial] = {}
        defaults = [trial for trial in _timed(search.state.trials) if _is_default(trial)]
        for trial in (*defaults[:1], *_timed([*search.last_winner, *others, *search.new_trials])):
            distinct.setdefault(codes.get(_fingerprint(trial)) or _fingerprint(trial), trial)
        ranked = _timed(list(distinct.values()))
        names = list(map(_fingerprint, (*ranked[:1], *search.last_winner)))

        def is_seeded(trial: Trial) -> bool:
            is_close = trial.latency <= self._margin * ranked[0].latency
            return _is_default(trial) or (is_close and _fingerprint(trial) in names)

        return sorted(ranked, key=is_seeded, reverse=True) or search.state.trials[:1]

    def hold(self, contenders: Fields, default: Callable[[int], Candidate]) -> list[Ranking]:
        """A task with no contender runs its `default`, to leave the caches as it will in use."""
        entrants = list(map(self._entrants, self._program.tasks, contenders))
        is_contested = self._is_alone or max(map(len, entrants)) > 1
        finals = self._races(entrants, default) if is_contested else [[] for _ in entrants]
        if all(_timed(final) for final in finals if final):
            return list(map(_ranking, entrants, finals))
        # Some task's finalists all passed once and not twice: on to the next best.
        failed = list(map(_failed, finals))
        for untuned in (t for own in failed for t in own if t.candidate is UNTUNED):
            raise MetaschedError(f"even the untuned program failed. {untuned.outcome}")
        out = [{trial.candidate for trial in own} for own in failed]
        rest = [[t for t in own if t.candidate not in out[n]] for n, own in enumerate(contenders)]
        again = enumerate(self.hold(rest, default))
        return [replace(ranking, failed=failed[n] + ranking.failed) for n, ranking in again]

    def _entrants(self, task: Task, contenders: Sequence[Trial]) -> list[Trial]:
        entrants = _timed(contenders[: self.finalists])
        if not self._is_alone:
            return entrants
        untuned = self._time_untuned(task.workload, _least(entrants))
        if not entrants and isinstance(untuned, Failure):
            # On a GPU the untuned program never runs, so the candidates' errors must tell why.
            first = "".join(f"\nThe first candidate: {trial.outcome}" for trial in contenders[:1])
            name = task.workload.name
            raise MetaschedError(f"even the untuned program of {name} failed. {untuned}{first}")
        return [*entrants, Trial(UNTUNED, untuned)]

    def _races(self, entrants: Fields, default: Callable[[int], Candidate]) -> list[list[Trial]]:
        def race(fields: Fields) -> list[list[Trial]]:
            kernels = [list(map(_candidate, own)) for own in fields]
            filled = [own or [default(n)] for n, own in enumerate(kernels)]
            outcomes = self._measurer.race_tasks(self._program, filled, self.seconds)
            if isinstance(outcomes, Failure):  # The export will find the kernel at fault.
                return [[] for _ in fields]
            return [list(map(Trial, *pair)) for pair in zip(kernels, outcomes, strict=True)]

        def close_to(leaders: Fields) -> list[list[Trial]]:
            bars = [self._margin * _least(own) if _timed(own) else 0 for own in leaders]
            return [
                [t for t in own if t.latency <= bars[n] or (bars[n] and _is_default(t))]
                for n, own in enumerate(entrants)
            ]

        entered = close_to(entrants)
        finals = race(entered)
        expected, found = (sum(map(_least, fields)) for fields in (entrants, finals))
        if self._is_alone and _NOISY * expected < found < math.inf:
            # Something else had the processor. That seldom lasts.
            finals = list(map(_quieter, finals, race(finals)))
        while True:  # Some were left out for a timing that did not hold up.
            close = enumerate(close_to(finals))
            late = [[t for t in own if t not in entered[n]] for n, own in close]
            if not any(late):
                return finals
            again = race([_timed(own) + late[n] for n, own in enumerate(finals)])
            finals = [_failed(own) + again[n] for n, own in enumerate(finals)]
            entered = [own + late[n] for n, own in enumerate(entered)]

    def _time_untuned(self, workload: Workload, best: float) -> float | Failure:
        """Wait for it if that is cheap, and otherwise just until it has clearly lost."""
        is_cheap = _RUNS_IN_A_TRIAL * workload.flops / _NAIVE_FLOPS < 2 * self.seconds
        patience = 2 * _RUNS_IN_A_TRIAL * best + workload.nbytes / 1e8
        patience += 0.1 + (1 + 2 * self.seconds) * is_cheap
        self._measurer.submit(
            [Request(workload, UNTUNED, best, patience if best < math.inf else None)]
        )
        while True:
            for request, outcome in self._measurer.collect(Deadline()):
                if request.candidate is UNTUNED:
                    return outcome


def _ranking(entrants: list[Trial], final: list[Trial]) -> Ranking:
    untuned = [trial.outcome for trial in (*final, *entrants) if trial.candidate is UNTUNED]
    latency = untuned[0] if untuned and not isinstance(untuned[0], Failure) else None
    best = _timed(final or entrants)
    bar = _least([trial for trial in final if _is_default(trial)])
    best = [t for t in best if not (_is_searched(t) and _CLEAR_WIN * bar < t.latency <= bar)]
    return Ranking(best, bool(final), _failed(final), latency)


def _is_default(trial: Trial) -> bool:
    return trial.candidate is not UNTUNED and not _candidate(trial).departures()


def _is_searched(trial: Trial) -> bool:
    return trial.candidate is not UNTUNED and not _is_default(trial)


def _quieter(*races: list[Trial]) -> list[Trial]:
    """The timings of the fastest race. What failed in any of them has failed."""
    quietest = min(races, key=_least)
    return [next(iter(_failed(tries)), kept) for kept, *tries in zip(quietest, *races, strict=True)]


def _timed(trials: Sequence[Trial]) -> list[Trial]:
    """Those that have a latency, the fastest first."""
    return sorted((t for t in trials if t.latency < math.inf), key=lambda trial: trial.latency)


def _failed(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if isinstance(trial.outcome, Failure)]


def _least(trials: Sequence[Trial]) -> float:
    return min((trial.latency for trial in trials), default=math.inf)


def _candidate(trial: Trial) -> Candidate:
    assert trial.candidate is not None
    return trial.candidate


def _fingerprint(trial: Trial) -> str:
    return _candidate(trial).fingerprint
