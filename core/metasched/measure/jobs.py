"""Checking and timing built kernels. All of this runs in the one worker that has the device."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from metasched.errors import WrongResult
from metasched.ir.workload import Workload
from metasched.language.trial import Failure
from metasched.measure.backend import Executable
from metasched.measure.builder import Builder, Built, bind
from metasched.measure.fence import fenced, is_as, misaligned, perturb_heap, poisoned, snapshot
from metasched.measure.reference import Case
from metasched.measure.timing import DriftReference, Timer, calls_for, quick_latency, sample
from metasched_runtime.arrays import aligned
from metasched_runtime.signature import Array


class _Fixture:
    """One case in memory, laid out by `place`."""

    def __init__(self, workload: Workload, case: Case, place: Callable[[Array], Array]) -> None:
        originals = case.load(workload.arguments)
        self.is_timed = case.is_timed
        self._where = ", ".join(f"{name}={size}" for name, size in case.sizes.items())
        self.values = [place(value) for value in originals]
        self.drift = DriftReference()
        self._poison = case.poison
        expected = case.expectations(workload, originals)
        self._outputs = [(self.values[n], expectation) for n, expectation in expected.items()]
        self._inputs = [
            (snapshot(originals[n]), x) for n, x in enumerate(self.values) if n not in expected
        ]

    def check(self, executable: Executable, built: Built) -> None:
        with self.checking(built):
            run, arguments = bind(executable, built.signature, self.values)
            run(*arguments)

    @contextlib.contextmanager
    def checking(self, built: Built) -> Iterator[None]:
        """Around one run of the kernel on `values`."""
        for output, _ in self._outputs:
            poisoned(output, self._poison)
        yield
        self.compare(built)
        if not all(is_as(before, now) for before, now in self._inputs):
            raise WrongResult("the kernel wrote to one of its inputs.")

    def compare(self, built: Built) -> None:
        for output, expectation in self._outputs:
            try:
                expectation.check(output, built.error)
            except WrongResult as error:
                raise (
                    WrongResult(f"with {self._where}, {error}") if self._where else error
                ) from None


def check(builder: Builder, workload: Workload, cases: tuple[Case, ...], built: Built) -> None:
    """Raise `WrongResult` unless the kernel is right, on misaligned arrays too."""
    executable = builder.open(built)
    for fixture in reversed(_fixtures(workload, cases, misaligned)):
        fixture.check(executable, built)


def trial(
    builder: Builder, workload: Workload, cases: tuple[Case, ...], built: Built, rival: float
) -> float:
    """Check the kernel, then time it: briefly, if it clearly loses to `rival` seconds."""
    timer, first, fixtures = _checked_timer(builder, workload, cases, built)
    latency = quick_latency(timer, first, rival)
    timer(0)
    for fixture in fixtures:
        fixture.compare(built)  # A race, or state kept between calls, may show only now.
    return fixtures[0].drift.correct(timer, latency)


def race(
    builder: Builder,
    workload: Workload,
    cases: tuple[Case, ...],
    finalists: Sequence[Built],
    seconds: float,
) -> list[float | Failure]:
    """The median latency of each finalist, timed in turns so that noise falls on all alike."""
    askew = _Fixture(workload, cases[0], misaligned)  # The export will demand this too.

    def turns(built: Built) -> Iterator[float]:
        askew.check(builder.open(built), built)
        timer, _, fixtures = _checked_timer(builder, workload, cases, built)
        calls = calls_for(timer(1))
        while True:
            latency = sample(timer, calls)
            timer(0)
            for fixture in fixtures:
                fixture.compare(built)  # So many calls are the best chance to see a data race.
            yield latency

    runners = dict(enumerate(map(turns, finalists)))
    samples: list[list[float]] = [[] for _ in finalists]
    failures: dict[int, Failure] = {}
    end = math.inf
    while runners and time.perf_counter() < end:
        for position, runner in list(runners.items()):
            try:
                samples[position].append(next(runner))
            except WrongResult as error:
                failures[position] = Failure("wrong", str(error))
                del runners[position]
        end = min(end, time.perf_counter() + seconds)  # The first round is mostly checks.
    return [failures.get(n) or statistics.median(taken) for n, taken in enumerate(samples)]


def _checked_timer(
    builder: Builder, workload: Workload, cases: tuple[Case, ...], built: Built
) -> tuple[Timer, float, list[_Fixture]]:
    """A timer, how long its first call took, and the arrays that it runs on."""
    executable, fixtures = builder.open(built), _fixtures(workload, cases, aligned)
    timed, timers, firsts = [fixture for fixture in fixtures if fixture.is_timed], [], []
    timed[0].drift.warm_up()
    # Each run follows one on other inputs, so nothing left over in a workspace can be right.
    for fixture in fixtures[len(timed) :]:
        fixture.check(executable, built)
    for fixture in timed:
        with fixture.checking(built):
            run, arguments = bind(executable, built.signature, fixture.values)
            timer = (executable.cold_timer if workload.is_cold else executable.timer)(
                run, arguments
            )
            timers.append(timer)
            firsts.append(timer(1))
            timer(0)
    return functools.partial(_mean_calls, timers), statistics.fmean(firsts), timed


def _mean_calls(timers: Sequence[Timer], calls: int) -> float:
    return statistics.fmean(timer(calls) for timer in timers)


@functools.lru_cache(maxsize=1)
def _fixtures(
    workload: Workload, cases: tuple[Case, ...], place: Callable[[Array], Array]
) -> list[_Fixture]:
    perturb_heap()
    return [_Fixture(workload, case, place if case.is_timed else fenced) for case in cases]
