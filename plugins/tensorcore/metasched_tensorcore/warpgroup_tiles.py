"""Which tiles suit wgmma: each site prefers the values that the model of `waves.py` finds fast."""

import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from metasched.rules import Choice, Plan, Value

from .priors import Pipeline, Priors, Tiles
from .waves import Config, Costs, Problem, microseconds

V = TypeVar("V", bound=Value)

_SLABS = (1, 2)  # One warpgroup's tiles, one above the other.
_WARPGROUPS = (1, 2)
_STEPS = (2, 4, 8)
_STAGES = (3, 4, 6, 8)
_MOST_SUMS = 128  # In a thread's registers.
_BARRIER_BYTES = 1024  # With their alignment.
_SHARPNESS = 6  # A tenth slower by the model is about half as likely.


class WarpgroupTiles(Priors):
    def draw(self) -> Tiles:
        times = self._times()
        rows, columns = self._draw("tile", times, lambda x: (x.rows, x.columns))
        warpgroups = self._draw("warpgroups", times, lambda x: x.warpgroups)
        instruction = next(row for row in self.rows if row.shape[1] == columns)
        steps = self._draw("steps", times, lambda x: x.depth // instruction.shape[2])
        slabs = rows // (warpgroups * instruction.shape[0])
        return Tiles(instruction, (slabs, 1), (warpgroups, 1), steps)

    def draw_pipeline(self, plan: Plan) -> Pipeline:
        tile, warpgroups = tuple(math.prod(x[1:]) for x in plan.tiles[1:]), plan.tiles[1][2]
        times = {x: time for x, time in self._times().items() if x[:4] == (*tile, warpgroups)}
        return Pipeline(None, True, self._draw("pipeline_depth", times, lambda x: x.stages))

    def _draw(self, site: str, times: dict[Config, float], value: Callable[[Config], V]) -> V:
        """By the best that can still be drawn with each value. The others leave `times`."""
        weights: dict[V, float] = {}
        for config in sorted(times, key=times.__getitem__):
            weights.setdefault(value(config), times[config] ** -_SHARPNESS)
        drawn = self.sch.sample(site, Choice(weights, weights.values()))
        for config in [x for x in times if value(x) != drawn]:
            del times[config]
        return drawn

    def _times(self) -> dict[Config, float]:
        itemsize = np.dtype(self.rows[0].operands[0]).itemsize
        problem, times = Problem(*self.sizes, itemsize), {}
        options = itertools.product(self.rows, _SLABS, _WARPGROUPS, _STEPS, _STAGES)
        for instruction, slabs, warpgroups, steps, stages in options:
            m, n, k = instruction.shape
            config = Config(m * slabs * warpgroups, n, k * steps, warpgroups, stages)
            fits = (
                stages * config.stage_bytes(itemsize) + _BARRIER_BYTES
                <= self.target.max_shared_bytes
            )
            if fits and slabs * m * n <= _MOST_SUMS * instruction.lanes.threads:
                times[config] = microseconds(problem, config, self.target, Costs())
        return times
