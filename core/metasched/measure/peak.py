"""Whether a kernel already multiplies and adds about as fast as this machine can."""

import math
import time

from metasched.language.trial import UNTUNED
from metasched.measure.bench import Bench
from metasched.measure.builder import Built
from metasched.workers.deadline import Deadline

_NEAR = 0.9
_TIMINGS = 3
_APART_SECONDS = 0.5
_LEAST_FLOPS = 2e10
"""A second and thread. A slower kernel is not worth the time that it takes to find the peak."""


class Peak:
    """It is timed only when it matters, and at several moments, since a busy host lowers it."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._rates: list[float] = []
        self._timed_at = -math.inf

    def is_reached(self, flops: float) -> bool:
        """`flops` are a kernel's operations a second, on float32."""
        least = _LEAST_FLOPS * self._bench.builder.target.threads
        if flops < max([least, *(_NEAR * rate for rate in self._rates)]):
            return False
        if len(self._rates) < _TIMINGS and time.monotonic() > self._timed_at + _APART_SECONDS:
            self._rates.append(self._time())
            self._timed_at = time.monotonic()
        return len(self._rates) == _TIMINGS and flops >= _NEAR * max(self._rates)

    def _time(self) -> float:
        """Infinite where it is not known."""
        bench = self._bench
        if workload := bench.builder.backend.peak_program(bench.builder.target):
            [built] = bench.build_once([(workload, UNTUNED)])
            if isinstance(built, Built):
                seconds = bench.patience(workload)
                latency = bench.trial(workload, built, math.inf, seconds, Deadline())
                if isinstance(latency, float):
                    return workload.flops / latency
        return math.inf
