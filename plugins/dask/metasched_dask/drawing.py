"""Sharing the search's draws between the tuner and a cluster that is too large for it to feed.

The tuner never waits for a worker. It goes on drawing whatever has no answer yet, so a worker that
is slow, dead or unable to draw needs no other handling.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from metasched import MetaschedError
from metasched.rules import Space
from metasched.searching import Bench, Deadline, Failure, Limits

from . import sources, worker
from .background import BackgroundLoop
from .fleet import Fleet, listing
from .member import Job, Lost, Member, Unfit

T = TypeVar("T")

_FED_BY_A_CORE = 2
"""So many workers are better left to measure, since one of the tuner's cores can draw for them."""
_HEAD_START = 2
"""The draws that one of the tuner's cores makes before a worker can begin."""
_EXTRA_SHARE = 1
"""Larger shares leave out the workers that have only just begun a trial."""


class Drawing:
    def __init__(self, space: Space, bench: Bench, fleet: Fleet, loop: BackgroundLoop) -> None:
        self._digests = sources.digests_of(space)
        self._pool = bench.workers
        self._fleet = fleet
        self._loop = loop
        self._refusals: dict[Member, str] = {}

    @property
    def helpers(self) -> list[Member]:
        """The workers that draw."""
        if self._digests is None or not self._is_outnumbered:
            return []
        return [member for member in self._fleet.devices.copy() if member not in self._refusals]

    @property
    def warnings(self) -> list[str]:
        if self._digests is None and self._is_outnumbered:
            return ["only the client drew candidates: the space has code that is in no package."]
        refusals = {member.address: why for member, why in self._refusals.copy().items()}
        return [listing("some workers drew no candidates.", refusals)] if refusals else []

    def completed(
        self, jobs: Sequence[Callable[[], T]], limits: Limits, deadline: Deadline
    ) -> Iterator[tuple[int, T | Failure]]:
        asked = {} if deadline.passed else self._share_out(jobs, limits)
        waiting = dict.fromkeys(range(len(jobs)))
        try:
            while waiting and not deadline.passed:
                own = list(waiting)[-self._pool.size if asked else 0 :]
                for n, result in self._pool.completed([jobs[p] for p in own], limits, deadline):
                    del waiting[own[n]]
                    yield own[n], result
                for future, first in list(asked.items()):
                    if future.done():
                        del asked[future]
                        for n, result in future.result().items():
                            if first + n in waiting:
                                del waiting[first + n]
                                yield first + n, result
        finally:
            for future in asked:
                future.cancel()

    @property
    def _is_outnumbered(self) -> bool:
        return len(self._fleet.devices) > _FED_BY_A_CORE * self._pool.size

    def _share_out(
        self, jobs: Sequence[Callable[[], T]], limits: Limits
    ) -> dict[Future[dict[int, Any]], int]:
        """Each answer to come, and its first job's position. The tuner begins with the last."""
        helpers = sorted(self.helpers, key=lambda member: member.busy_since)
        shared = jobs[: max(0, len(jobs) - _HEAD_START * self._pool.size)]
        share = math.ceil(len(shared) / (len(helpers) + self._pool.size)) + _EXTRA_SHARE
        return {
            self._loop.start(self._ask(member, shared[first : first + share], limits)): first
            for member, first in zip(helpers, range(0, len(shared), share), strict=False)
        }

    async def _ask(
        self, member: Member, jobs: Sequence[Callable[[], T]], limits: Limits
    ) -> dict[int, Any]:
        """By position, the results that the tuner would have got too."""
        assert self._digests is not None
        checked = [partial(sources.run_if_alike, self._digests, job) for job in jobs]
        job = Job(partial(worker.draw, checked, limits), 2 * limits.seconds, is_urgent=True)
        try:
            results: dict[int, Any] = await member.run(job)
        except Lost:
            return {}
        except (Unfit, MetaschedError) as error:
            self._refusals[member] = str(error)
            return {}
        if unlike := next((r for r in results.values() if isinstance(r, sources.Unlike)), None):
            self._refusals[member] = (
                f"it lacks the client's source of {', '.join(unlike.packages)}."
            )
            return {}
        # Any other failure may be that machine's, and would cost the search a trial.
        return {
            n: result
            for n, result in results.items()
            if not isinstance(result, Failure) or result.cause == "rejected"
        }
