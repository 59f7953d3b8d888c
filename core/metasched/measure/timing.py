"""Timing a kernel quickly, on a machine whose speed comes and goes."""

import math
from collections.abc import Callable

Timer = Callable[[int], float]
"""Makes that many calls, and gives the seconds they took."""

_SAMPLE_SECONDS = 0.002
_TRIAL_SECONDS = 0.02
_SLOW_SECONDS = 0.2
_MAX_CALLS = 20_000
_CLEAR_LOSS = 1.3
_HOPELESS_LOSS = 2.5
_DRIFT = 1.05


def calls_for(latency: float) -> int:
    """How many calls make one sample long enough for the clock."""
    return min(_MAX_CALLS, math.ceil(_SAMPLE_SECONDS / max(latency, 1e-9)))


def quick_latency(timer: Timer, rival: float = math.inf) -> float:
    """The least of a few samples, since noise only adds. A clear loser to `rival` gets two."""
    best = timer(1)
    if best > _SLOW_SECONDS:
        return best
    calls = calls_for(best)
    for _ in range(round(min(max(2, _TRIAL_SECONDS / (calls * best + 1e-9)), 10))):
        best = min(best, timer(calls) / calls)
        if best > _CLEAR_LOSS * rival:
            break
    return best


class Yardstick:
    """The fastest kernel yet, kept loaded to tell a slow candidate from a slow moment.

    On a shared host everything can take twice as long for seconds at a time, which would bury good
    candidates. Only the search sees corrected figures: finalists are timed afresh.
    """

    def __init__(self) -> None:
        self._timer: Timer | None = None
        self._latency = math.inf

    def correct(self, timer: Timer, latency: float) -> float:
        """`latency`, just measured with `timer`, as it would have been at the best of times."""
        if self._timer and _DRIFT < latency / self._latency < _HOPELESS_LOSS:
            now = quick_latency(self._timer)
            self._latency = min(self._latency, now)
            if now > _DRIFT * self._latency:
                latency = min(latency, quick_latency(timer))
                if latency > self._latency:  # An estimate never takes the lead by itself.
                    return max(latency * self._latency / now, self._latency * 1.001)
        if latency < self._latency:
            self._timer, self._latency = timer, latency
        return latency
