"""Unrolling register tiles, and the reduction around them."""

import itertools
import math
from typing import Annotated

from pydantic import Field

from metasched.rules import Block, Choice, Loop, Plan, Role, Rule, Schedule, divisors

_SHORT_LOOP = 8
_COMFORTABLE_BODIES = 128
_EPILOGUE_OPERATIONS = 256


class Unroll(Rule):
    """Unroll the register tile, its epilogue, and a sampled number of steps of the reduction."""

    name = "unroll"

    max_bodies: Annotated[int, Field(ge=1, le=2048)] = 384
    """The most copies of a statement. Compile time grows with them."""

    def finish(self, sch: Schedule, block: Block) -> None:
        plan = sch.plan_of(block)
        if plan is None or not plan.roles[Role.REDUCTION]:
            return
        tile = plan.roles[Role.ROW]
        for loop in tile:
            sch.unroll(loop)
        bodies = _extent(tile)
        self._unroll_epilogue(sch, block, plan, bodies)

        steps = list(
            itertools.takewhile(
                plan.roles[Role.REDUCTION].__contains__,
                (x for x in reversed(sch.own_loops(block)) if x.is_serial),
            )
        )
        steps = list(itertools.takewhile(lambda loop: loop.extent, steps))  # Up to an open one.
        count = _extent(steps)
        if plan.steps:
            count = sch.sample("steps", _multiples(plan.steps, steps[0].extent if steps else 1))
        elif count * bodies > _SHORT_LOOP:
            count = sch.sample("steps", self._step_counts(steps, bodies))
        for loop in steps:
            if count == 1:
                break
            extent = loop.extent or 1
            sch.unroll(loop if count >= extent else sch.split(loop, [None, count])[1])
            count = max(1, count // extent)

    def _step_counts(self, steps: list[Loop], bodies: int) -> Choice[int]:
        """Short loops are best unrolled whole, as their overhead is a large share of their time."""
        weights, done, default = {1: 2.0}, 1, 1
        for extent in (loop.extent or 1 for loop in steps):
            for factor in divisors(extent)[1:]:
                if done * factor * bodies <= self.max_bodies and factor <= 2 * _SHORT_LOOP:
                    weights[done * factor] = min(
                        1.0, _COMFORTABLE_BODIES / (done * factor * bodies)
                    )
            if done * extent not in weights:
                break
            done *= extent
            if extent <= _SHORT_LOOP and done * bodies <= _COMFORTABLE_BODIES:
                default = done
        weights[default] = 3.0
        return Choice(weights, weights.values())

    def _unroll_epilogue(self, sch: Schedule, block: Block, plan: Plan, bodies: int) -> None:
        """Indexed by constants alone, the accumulator never has to exist in memory."""
        for consumer in sch.consumers(block) if plan.has_accumulator else ():
            info = sch.info(consumer)
            loops = [loop for loop in sch.own_loops(consumer) if loop.is_serial]
            is_cheap = (
                info and not info.calls_library and info.operations * bodies <= _EPILOGUE_OPERATIONS
            )
            if is_cheap and all(loop.extent for loop in loops) and _extent(loops) <= bodies:
                for loop in loops:
                    sch.unroll(loop)


def _multiples(usual: int, extent: int | None) -> Choice[int]:
    counts = [n * usual for n in (1, 2, 3) if (extent or 1) % (n * usual) == 0] or [1]
    return Choice(counts, [4] + [1] * (len(counts) - 1))


def _extent(loops: list[Loop]) -> int:
    return math.prod(loop.extent or 1 for loop in loops)
