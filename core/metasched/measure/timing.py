"""Timing a kernel quickly, on a machine whose speed comes and goes."""

import math
import statistics
import time
from collections.abc import Callable

Timer = Callable[[int], float]
"""Makes that many calls, and gives the seconds they took."""

_SAMPLE_SECONDS = 0.002
_TRIAL_SECONDS = 0.012
_SLOW_SECONDS = 0.2
_COLD_SECONDS = 0.01
"""A first call that is shorter than this may be mostly page faults and waking threads."""
_IDLE_SECONDS = 0.05
_MAX_CALLS = 20_000
_CLEAR_LOSS = 0.3
"""By this much after one sample, by half as much after two, and so on."""
_HOPELESS_LOSS = 2.5
_DRIFT = 1.03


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
    samples = max(2, round(_TRIAL_SECONDS / max(calls * best, _SAMPLE_SECONDS)))
    for taken in range(1, samples + 1):
        best = min(best, timer(calls) / calls)
        if not enough < best < rival * (1 + _CLEAR_LOSS / taken):
            break
    return best


class Yardstick:
    """The fastest kernel yet, kept loaded to tell a kernel's speed from that of the moment.

    On a shared host everything can take twice as long for seconds at a time, which would bury good
    candidates. Only the search sees corrected figures: finalists are timed afresh.
    """

    def __init__(self) -> None:
        self._timer: Timer | None = None
        self._latency = math.inf
        self._last_used = 0.0

    def warm_up(self) -> None:
        """For some milliseconds after other work, such as compiling, any kernel is slow."""
        if self._latency < _COLD_SECONDS and time.monotonic() > self._last_used + _IDLE_SECONDS:
            self._now()

    def correct(self, timer: Timer, latency: float) -> float:
        """`latency`, just measured with `timer`, on the scale of the fastest kernel's record."""
        record = self._latency
        if self._timer and latency < min(_HOPELESS_LOSS * record, _SLOW_SECONDS):
            now = self._now()
            if not record / _DRIFT < now < record * _DRIFT:
                share = latency / now
                if share < 1 + _CLEAR_LOSS:
                    turns = (_sample(timer, now) / _sample(self._timer, now) for _ in range(3))
                    share = statistics.median(turns)
                # An estimate takes the lead only by a hair, or luck would ratchet the record down.
                latency = record * share if share > 1 else min(latency, record * share**0.05)
        if latency < record:
            self._timer, self._latency = timer, latency
        self._last_used = time.monotonic()
        return latency

    def _now(self) -> float:
        assert self._timer is not None
        return quick_latency(self._timer, self._latency, enough=_DRIFT * self._latency)


def _sample(timer: Timer, latency: float) -> float:
    if (calls := calls_for(latency)) > 1:
        timer(1)  # The other kernel has displaced this one's data from the caches.
    return timer(calls) / calls
