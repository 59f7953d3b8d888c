"""Stores with real schedules and made-up latencies, so that tests know what they should show."""

import contextlib

from metasched import testing
from metasched.rules import Choice
from metasched.search.proposer import draw
from metasched.searching import Failure, Recipe, Store, Trial


def schedule(sch):
    outer, *_, inner = sch.loops(sch.blocks()[0])
    sch.annotate(inner, "noise", sch.sample("noise", Choice(range(8))))
    sch.split(outer, [None, sch.sample("size", Choice([1, 2, 4, 8]))])


def fill(db, workload="matmul:m=8,n=8,k=8", noises=range(8), failure="wrong by a mile"):
    """A trial takes `size` microseconds, and a hundredth for each `noise`. Two more fail."""
    subject, space = testing.workload(workload), testing.load_space(schedule)
    with contextlib.closing(Store(db)) as store:
        study = store.study(subject, testing.processor(), "space")
        with store.transaction():
            for noise in noises:
                for size in (8, 4, 2, 1):
                    recipe = Recipe(pinned={"schedule/noise": noise, "schedule/size": size})
                    candidate = draw(space, subject, testing.processor(), recipe).candidate
                    study.add(Trial(candidate, (size + noise / 100) * 1e-6))
            study.add(Trial(None, Failure("rule", "Traceback:\n  KeyError: 'typo'")))
            study.add(Trial(None, Failure("wrong", failure)))
    return subject
