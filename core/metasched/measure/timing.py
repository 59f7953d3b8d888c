"""Timing a kernel quickly, on a machine whose speed comes and goes."""

import math
import statistics
import time
from collections.abc import Callable

Timer = Callable[[int], float]
"""Makes that many calls, and gives the seconds they took. With 0, it fetches their outputs."""

_SAMPLE_SECONDS = 0.002
_TRIAL_SECONDS = 0.012
_FIRST_TRIAL_SECONDS = 0.1
"""New threads share one core at first, and a task's first kernel sets the scale for the rest."""
_SLOW_SECONDS = 0.2
_COLD_SECONDS = 0.01
"""A first call that is shorter than this may be mostly page faults and waking threads."""
_IDLE_SECONDS = 0.05
_MAX_CALLS = 20_000
_CLEAR_LOSS = 0.3
"""By this much after one sample, by half as much after two, and so on."""
_HOPELESS_LOSS = 2.5
_DRIFT, _SPED_UP = 1.03, 1.06
_CLEAR_WIN = 0.9
_TURNS = 3


def calls_for(latency: float) -> int:
    """How many calls make one sample long enough for the clock."""
    return min(_MAX_CALLS, math.ceil(_SAMPLE_SECONDS / max(latency, 1e-9)))


def quick_latency(timer: Timer, first: float, rival: float = math.inf, enough: float = 0) -> float:
    """The least of a few samples, since noise only adds. `first` is how long one call has taken.

    Sampling stops once the kernel has clearly lost to `rival`, or has got down to `enough`.
    """
    if first > min(_SLOW_SECONDS, max(_COLD_SECONDS, _HOPELESS_LOSS * rival)):
        return first
    best = timer(1)
    if best > _SAMPLE_SECONDS and not enough < best < (1 + _CLEAR_LOSS) * rival:
        return best
    calls = calls_for(best)
    seconds = _TRIAL_SECONDS if rival < math.inf else _FIRST_TRIAL_SECONDS
    samples = max(2, round(seconds / max(calls * best, _SAMPLE_SECONDS)))
    for taken in range(1, samples + 1):
        best = min(best, timer(calls) / calls)
        if not enough < best < rival * (1 + _CLEAR_LOSS / taken):
            break
    return best


def sample(timer: Timer, calls: int) -> float:
    """The seconds of a call, in a turn that follows another kernel's."""
    timer(1)  # That one has displaced this one's data from the caches.
    return timer(calls) / calls


class DriftReference:
    """One of the fastest kernels, kept loaded to tell a kernel's speed from that of the moment.

    On a shared host everything can take twice as long for seconds at a time, which would bury good
    candidates. Only the search sees corrected figures: finalists are timed afresh.
    """

    def __init__(self) -> None:
        self._timer: Timer | None = None
        self._record = math.inf
        """Its latency when the host is quiet."""
        self._slowdown = 1.0
        """How much longer than that it took, the last time."""
        self._last_used = 0.0
        self._scale = 1.0
        """How much slower the host was when the first kernels were timed, if it has sped up."""

    def warm_up(self) -> None:
        """For some milliseconds after other work, such as compiling, any kernel is slow."""
        if self._record < _COLD_SECONDS and time.monotonic() > self._last_used + _IDLE_SECONDS:
            self._check()

    def correct(self, timer: Timer, latency: float) -> float:
        """`latency`, just measured with `timer`, on the scale of the timings before it."""
        if self._record < _SLOW_SECONDS and latency < _CLEAR_WIN * self._record:
            self._check()  # It may be the host that has become faster.
        if latency < _CLEAR_WIN * self._record:
            # Only a real timing sets the scale. Lucky estimates would ratchet it down.
            self._timer, self._record, self._slowdown = timer, latency, 1.0
        elif latency < min(_HOPELESS_LOSS * self._record * self._slowdown, _SLOW_SECONDS):
            was_slow = self._slowdown > _DRIFT
            self._check()
            if was_slow or self._slowdown > _DRIFT:
                latency = min(latency, self._record * self._share(timer, latency))
        else:
            latency /= self._slowdown
        self._last_used = time.monotonic()
        return latency * self._scale

    def _check(self) -> None:
        assert self._timer is not None
        record = self._record
        now = quick_latency(self._timer, record, _HOPELESS_LOSS * record, enough=_DRIFT * record)
        if now < record / _SPED_UP:
            self._scale *= record / now
        self._record = min(record, now)
        self._slowdown = now / self._record

    def _share(self, timer: Timer, latency: float) -> float:
        """A kernel's time over the reference's. The better it looks, the more turns it gets."""
        assert self._timer is not None
        now = self._record * self._slowdown
        share, calls = latency / now, calls_for(now)

        def turn(kernel: Timer) -> float:
            return sample(kernel, calls) if calls > 1 else kernel(1)  # A long call warms itself.

        turns: list[tuple[float, float]] = []
        for bar in (1 + _CLEAR_LOSS, 1 / _DRIFT, _CLEAR_WIN):
            if share < bar:
                turns += [(turn(timer), turn(self._timer)) for _ in range(_TURNS)]
                own, reference = zip(*turns, strict=True)
                share = max(min(own) / min(reference), statistics.median(a / b for a, b in turns))
        return share
