"""Measuring schedules of one workload for what they teach, and not to find the fastest."""

import contextlib
import math
import random
import statistics
from collections.abc import Sequence

from metasched import Workload
from metasched.searching import (
    Candidate,
    CostModel,
    Deadline,
    LocalMeasurer,
    Measurer,
    Recipe,
    SearchState,
    Session,
    Trial,
)

_CLIMBS = 3
_ROUND = 8
_DRAWN_FOR_EACH = 2
_PARENTS = 3
_ROUND_SECONDS, _LAST_SECONDS = 0.05, 0.7
_CONTENDING = 3
"""A program that is more times slower than the best needs no careful timing."""


def survey(session: Session, workload: Workload, model: CostModel) -> list[Trial]:
    """Some forty programs that have passed their checks, the default first."""
    rng, proposer = random.Random(workload.name), session.proposer(workload)
    state, timed = SearchState(workload, proposer, model, rng, Deadline()), dict[Candidate, float]()
    with contextlib.closing(LocalMeasurer(session.bench)) as measurer:
        for propose in (_near_default, _far, *[_climbing] * _CLIMBS):
            leaders = sorted(timed, key=timed.__getitem__)[:_PARENTS]
            field = [*leaders, *propose(state, leaders)]
            timed |= _raced(measurer, workload, field, _ROUND_SECONDS, timed)
        bar = _CONTENDING * min(timed.values(), default=math.inf)
        close = [candidate for candidate, latency in timed.items() if latency < bar]
        timed |= _raced(measurer, workload, close, _LAST_SECONDS, timed)
    return list(map(Trial, timed, timed.values()))


def _raced(
    measurer: Measurer,
    workload: Workload,
    field: Sequence[Candidate],
    seconds: float,
    known: dict[Candidate, float],
) -> dict[Candidate, float]:
    """Timed in turns and scaled to those `known`, since the host's speed comes and goes."""
    outcomes = zip(field, measurer.race(workload, field, seconds), strict=True)
    timed = {candidate: latency for candidate, latency in outcomes if isinstance(latency, float)}
    shifts = [known[candidate] / timed[candidate] for candidate in timed if candidate in known]
    scale = statistics.median(shifts or [1])
    return {candidate: scale * latency for candidate, latency in timed.items()}


def _near_default(state: SearchState, _: Sequence[Candidate]) -> list[Candidate]:
    defaults = state.take_new(state.draw([Recipe()]), 1)
    return defaults + _favourites(state, defaults)


def _far(state: SearchState, _: Sequence[Candidate]) -> list[Candidate]:
    recipes = [*map(state.random_recipe, (0.3, 0.3, 0.3, 1, 1)), _wide(state), _wide(state)]
    return state.take_new(state.draw(recipes), _ROUND)


def _climbing(state: SearchState, leaders: Sequence[Candidate]) -> list[Candidate]:
    return state.take_new(state.draw([_wide(state)]), 1) + _favourites(state, leaders)


def _favourites(state: SearchState, parents: Sequence[Candidate]) -> list[Candidate]:
    """The neighbours that the model likes best. Its mistakes among them teach the most."""
    chosen = state.rng.choices(parents, k=_DRAWN_FOR_EACH * _ROUND) if parents else []
    moves = state.draw([state.mutation(parent, state.rng.choice((1, 1, 2))) for parent in chosen])
    scores = state.scores([move for move in moves if move])
    return state.take_new(sorted(scores, key=scores.__getitem__, reverse=True), _ROUND - 1)


def _wide(state: SearchState) -> Recipe:
    return Recipe(state.rng.getrandbits(32), explore=1, wide=True)
