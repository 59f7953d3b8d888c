"""What `build` does with a trained cost model: race its few favourites against the defaults.

The model alone is wrong too often to replace a default, so a win in the race is the evidence.
"""

import contextlib
import random
from collections.abc import Sequence

from metasched.cost.features import cycles
from metasched.cost.model import CostModel
from metasched.driver.session import Session
from metasched.ir.workload import Workload
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Failure, Trial
from metasched.measure.measurer import LocalMeasurer
from metasched.search.evolution import Evolution
from metasched.search.proposer import Proposer, draw_defaults
from metasched.search.strategy import SearchState
from metasched.search.warm import RELATIVES, WarmStart
from metasched.store.store import Store
from metasched.workers.deadline import Deadline

_FAVOURITES = 4
_RACE_SECONDS = 0.3
_CLEAR_WIN = 0.95
# What keeps the wait to a few seconds.
_LEAST_SHARE = 0.3
"""Of the program's time, for a task to be looked at."""
_CYCLES = (5e4, 1e8)
"""Of one run. A shorter one is mostly the call, and a longer one is slow to race."""
_MOST_WEIGHT_BYTES = 32 << 20
"""Each entrant of a model's race packs them anew."""


def advise(
    session: Session, store: Store, proposers: Sequence[Proposer], open_tasks: Sequence[int]
) -> dict[int, Candidate]:
    """For those of the `open_tasks` where one is found, a schedule that beats the default."""
    program, name = session.program, session.registry.pretrained(session.target.kind)
    if not (open_tasks and name and _can_race(session)):
        return {}
    draw_defaults(proposers)
    drawn = [proposer.attempt([Recipe()], Deadline())[0] for proposer in proposers]
    defaults = [default for default in drawn if isinstance(default, Candidate)]
    if len(defaults) < len(drawn):
        return {}
    costs = [t.weight * cycles(d.features) for t, d in zip(program.tasks, defaults, strict=True)]
    if not _CYCLES[0] <= sum(costs) <= _CYCLES[1]:
        return {}

    model = session.registry.get("cost model", name)()
    warm, fields = WarmStart([]), [[default] for default in defaults]
    for n in (n for n in open_tasks if costs[n] >= _LEAST_SHARE * sum(costs)):
        workload = program.tasks[n].workload
        state = _state(workload, proposers[n], model, defaults[n])
        relatives = store.relatives(workload, session.target, RELATIVES)
        seeds = warm.seeds(relatives, state, _FAVOURITES // 2)
        fields[n] += seeds + Evolution(state).propose(_FAVOURITES - len(seeds))
    if max(map(len, fields)) == 1:
        return {}
    with contextlib.closing(LocalMeasurer(session.bench)) as measurer:
        outcomes = measurer.race_tasks(program, fields, _RACE_SECONDS)
    if isinstance(outcomes, Failure):
        return {}
    winners = (_clear_winner(*own) for own in zip(fields, outcomes, strict=True))
    return {n: winner for n, winner in enumerate(winners) if winner}


def _can_race(session: Session) -> bool:
    """Timings here say nothing of another processor, or of more threads than there are cores."""
    target, bench = session.target, session.bench
    is_here = not session.cluster and bench.builder.backend.target(None, target.threads) == target
    is_light = session.program.weight_bytes <= _MOST_WEIGHT_BYTES
    return is_here and is_light and target.threads <= bench.cores


def _state(
    workload: Workload, proposer: Proposer, model: CostModel, default: Candidate
) -> SearchState:
    """A search that has met only the default. Its latency is the unit, and need not be known."""
    state = SearchState(workload, proposer, model, random.Random(0), Deadline())
    state.learn([Trial(default, 1.0)])
    return state


def _clear_winner(
    field: Sequence[Candidate], outcomes: Sequence[float | Failure]
) -> Candidate | None:
    """The default is the first."""
    trials = list(map(Trial, field, outcomes))
    best = min(trials, key=lambda trial: trial.latency, default=None)
    return best.candidate if best and best.latency < _CLEAR_WIN * trials[0].latency else None
