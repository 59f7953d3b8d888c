"""Which tiles suit wgmma: each site prefers the values that the model of `waves.py` finds fast."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from metasched.rules import Choice, Plan, Value

from .gemm import COLUMNS, WITHOUT_TMA, Gemm
from .priors import Pipeline, Priors, Tiles
from .waves import LINE_BYTES, Config, Costs, Problem, microseconds

V = TypeVar("V", bound=Value)

_SLABS = (1, 2)  # One warpgroup's tiles, one above the other.
_WARPGROUPS = (1, 2)
_STEPS = (2, 4, 8)
_STAGES = (3, 4, 6, 8)
_MOST_SUMS = 128  # In a thread's registers.
_BARRIER_BYTES = 1024  # With their alignment.
_DOUBT = 1.15  # For a depth that the model was not fitted to.
_SHARPNESS = 6  # A tenth slower by the model is about half as likely.


class WarpgroupTiles(Priors):
    def draw(self) -> Tiles:
        times = {config: self._time(config) for config in self._configs()}
        rows, columns = self._draw("tile", times, lambda x: (x.rows, x.columns))
        warpgroups = self._draw("warpgroups", times, lambda x: x.warpgroups)
        instruction = next(row for row in self.rows if row.shape[1] == columns)
        steps = self._draw("steps", times, lambda x: x.depth // instruction.shape[2])
        slabs = rows // (warpgroups * instruction.shape[0])
        return Tiles(instruction, (slabs, 1), (warpgroups, 1), steps)

    def draw_pipeline(self, plan: Plan) -> Pipeline:
        tile, warpgroups = tuple(math.prod(x[1:]) for x in plan.tiles[1:]), plan.tiles[1][2]
        problem = Problem._make((*self.sizes, self._itemsize))
        own = (config for config in self._configs() if config[:4] == (*tile, warpgroups))
        times = {config: microseconds(problem, config, self.target, Costs()) for config in own}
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

    def _configs(self) -> Iterator[Config]:
        options = itertools.product(self.rows, _SLABS, _WARPGROUPS, _STEPS, _STAGES)
        for instruction, slabs, warpgroups, steps, stages in options:
            m, n, k = instruction.shape
            config = Config(m * slabs * warpgroups, n, k * steps, warpgroups, stages)
            shared = stages * config.stage_bytes(self._itemsize) + _BARRIER_BYTES
            has_registers = slabs * m * n <= _MOST_SUMS * instruction.lanes.threads
            if has_registers and shared <= self.target.max_shared_bytes:
                yield config

    def _time(self, config: Config) -> float:
        gemm = self._gemm(config.rows, config.depth)
        batch, rows, _, depth = (int(group.size) for group in gemm.groups)
        problem = Problem(batch, rows, self.sizes[COLUMNS], depth, self._itemsize)
        slowdown = 1.0 if gemm.is_fed_by_tma else WITHOUT_TMA
        slowdown *= 1 if config.depth * self._itemsize == LINE_BYTES else _DOUBT
        return slowdown * microseconds(problem, config, self.target, Costs())

    @functools.cached_property
    def _gemm(self) -> Callable[[int, int], Gemm]:
        """Rows and depth decide how far boxes overhang, and whether the operands are windows."""
        first = self.rows[0]
        tile = functools.partial(Gemm.of, self.sch, self.block, first)
        return functools.cache(lambda rows, depth: tile((rows, first.shape[1], depth)))

    @property
    def _itemsize(self) -> int:
        return np.dtype(self.rows[0].operands[0]).itemsize
