"""`metasched.ablate`: the paper's composition experiment."""

import dataclasses
import functools
import itertools
import math
import time as clock
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Unpack

from metasched import (
    MetaschedError,
    PathLike,
    Progress,
    Settings,
    Trace,
    TuneResult,
    UsageError,
    WorkloadLike,
    tune,
    unknown,
)
from metasched.rules import Space
from metasched.searching import (
    Candidate,
    Deadline,
    Failure,
    LocalMeasurer,
    Recipe,
    Session,
    check_budget,
    open_session,
)

TRIALS = 32
_RACE_SECONDS = 5.0
_WORTH_RACING = 20
_PROBES = [Recipe(), *(Recipe(seed, explore=1.0, wide=True) for seed in range(7))]


@dataclass(frozen=True)
class AblationStep:
    """The space of this rule and those before it. The first step has no rule."""

    rule: str | None
    applies: bool
    """False where the rule changed none of the programs drawn, so that nothing was tuned."""
    latency_s: float | None = None
    """None there too, and where no program ran, as on a GPU before threads are bound."""
    gflops: float | None = None
    gain: float | None = None
    """How many times faster than the last step that has a latency."""
    trials: int = 0

    @property
    def label(self) -> str:
        return f"+ {self.rule}" if self.rule else "no rules"


def ablate(
    workload: WorkloadLike,
    *,
    order: Sequence[str] = (),
    time: float | None = None,
    trials: int | None = None,
    db: PathLike | None = None,
    seed: int = 0,
    on_progress: Callable[[Progress], None] | None = None,
    on_step: Callable[[str | None], None] = lambda _: None,
    **settings: Unpack[Settings],
) -> list[AblationStep]:
    """Add the space's rules one at a time, and tune each step.

    Those in `order` are added first. Within a step the rules always run in the manifest's order.
    `time` is shared among the steps, and `trials` is for each; with neither, each gets 32.
    `on_step` hears of each rule whose step is about to be tuned.
    """
    check_budget(time, trials)
    race_seconds = min(_RACE_SECONDS, 0.05 * (time or math.inf))
    end = clock.monotonic() + (time or math.inf) - 2 * race_seconds
    with open_session(workload, settings) as session:
        spaces = _growing(session.space, order)
        active = _active(session, spaces)
        # The model is read already.
        settings |= {"inputs": {}, "sample_inputs": None, "precision": "fp32", "weights": None}
        results: dict[str | None, TuneResult] = {}
        for done, rule in enumerate(active):
            on_step(rule)
            settings["space"] = spaces[rule]
            try:
                results[rule] = tune(
                    session.program,
                    time=time and max(0.1, (end - clock.monotonic()) / (len(active) - done)),
                    trials=TRIALS if time is None and trials is None else trials,
                    db=db,
                    seed=seed,
                    on_progress=on_progress,
                    **settings,
                )
            except MetaschedError as error:
                # Where no program of this step runs, those of a later one may.
                if isinstance(error, UsageError) or rule == active[-1]:
                    raise
        latencies = _timed_together(session, results, race_seconds)

    steps, before = {rule: AblationStep(rule, applies=rule in active) for rule in spaces}, None
    for rule, result in results.items():
        latency, count = latencies[rule], result.trials + result.reused
        gflops = result.gflops * result.latency_s / latency
        steps[rule] = AblationStep(rule, True, latency, gflops, before and before / latency, count)
        before = latency
    return list(steps.values())


def _timed_together(
    session: Session, results: dict[str | None, TuneResult], seconds: float
) -> dict[str | None, float]:
    """Each step's latency. The winners of a lone kernel are timed again, in turns."""
    latencies = {rule: result.latency_s for rule, result in results.items()}
    if session.program.has_one_call and len(session.program.tasks) == 1:
        limit = _WORTH_RACING * min(latencies.values())
        rules = [rule for rule, latency in latencies.items() if latency < limit]
        outcomes = retime(session, [results[rule].traces[0] for rule in rules], seconds)
        latencies |= {r: t for r, t in zip(rules, outcomes, strict=True) if isinstance(t, float)}
    return latencies


def retime(session: Session, traces: Sequence[Trace], seconds: float) -> list[float | Failure]:
    """An operator's latency under each trace. Apart, a slow spell would pass for a loss."""
    (task,) = session.program.tasks
    winners = [Candidate.of(trace, "", np.zeros(0)) for trace in traces]
    return LocalMeasurer(session.bench).race(task.workload, winners, seconds)


def _growing(space: Space, order: Sequence[str]) -> dict[str | None, Space]:
    """Each step's space, by the rule that it adds."""
    names = [rule.name for rule in space.rules]
    for name in order:
        if name not in names:
            raise UsageError(f"--order: {unknown('rule in this space', name, names)}")
    added = list(dict.fromkeys([*order, *names]))
    return {
        name: dataclasses.replace(
            space, rules=tuple(rule for rule in space.rules if rule.name in added[:count])
        )
        for count, name in enumerate([None, *added])
    }


def _active(session: Session, spaces: dict[str | None, Space]) -> list[str | None]:
    """The steps whose programs differ from those of the step before."""

    @functools.cache
    def programs(rule: str | None, task: int) -> list[str]:
        workload = session.program.tasks[task].workload
        proposer = session.proposer(workload, spaces[rule])
        outcomes = proposer.attempt(_PROBES, Deadline()).values()
        return [
            each.fingerprint if isinstance(each, Candidate) else each.cause for each in outcomes
        ]

    tasks = range(len(session.program.tasks))
    return [None] + [
        rule
        for before, rule in itertools.pairwise(spaces)
        if any(programs(before, task) != programs(rule, task) for task in tasks)
    ]
