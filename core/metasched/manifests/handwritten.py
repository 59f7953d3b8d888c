"""A space that is one function: a probabilistic schedule, written by hand for one operator."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable

import cloudpickle

from metasched.language.rule import Rule
from metasched.language.schedule import Schedule
from metasched.space.space import Space

ScheduleFunction = Callable[[Schedule], object]


def space_of(function: ScheduleFunction, target: str) -> Space:
    class HandWritten(Rule):
        name = getattr(function, "__name__", "schedule")

        def rewrite(self, sch: Schedule) -> None:
            function(sch)

    return Space(HandWritten.name, target, (HandWritten(),), revision=_digest(function))


def _digest(function: ScheduleFunction) -> str:
    content = cloudpickle.dumps(function)  # What it closes over, but of an importable one no code.
    with contextlib.suppress(OSError, TypeError):
        content += inspect.getsource(function).encode()
    return hashlib.sha256(content).hexdigest()[:8]
