"""Which tiles suit the instructions that one warp carries out, counted in fragments."""

import itertools
import math

import numpy as np

from metasched.rules import Choice, Plan

from .gemm import DEPTH
from .instructions import AMPERE_ON, capability
from .priors import Pair, Pipeline, Priors, Tiles

_ROW_PADDINGS = (16, 0, 32)  # In bytes. WMMA needs rows of a multiple of 16.
_SIDES = (1, 2, 4)
_MAX_WARPS = 8  # With more, a thread has too few registers for sixteen fragments.
_GOOD_WARPS = 4


class WarpTiles(Priors):
    def draw(self) -> Tiles:
        sample = self.sch.sample
        warp = sample("warp", self._warp())
        warps = sample("warps", self._warps(warp))
        steps = sample("steps", self._steps((warp[0] * warps[0], warp[1] * warps[1])))
        return Tiles(self.rows[0], warp, warps, steps)

    def draw_pipeline(self, plan: Plan) -> Pipeline:
        sample, is_opaque = self.sch.sample, self.rows[0].is_opaque
        swizzle = not is_opaque and sample("swizzle", Choice([True, False], [7, 1]))
        padding = None if swizzle else sample("row_padding", Choice(_ROW_PADDINGS, [6, 1, 1]))
        can_copy = capability(self.target) in AMPERE_ON and self._depths(plan, swizzle, True)
        # WMMA is the last fallback, so by default it does without.
        copies = Choice([True, False], [3, 1], default=not is_opaque)
        is_async = sample("async_copies", copies if can_copy else Choice([False]))
        depths = self._depths(plan, swizzle, is_async)
        weights = [_near(n, 3 if is_async else 2) for n in depths]
        return Pipeline(padding, is_async, sample("pipeline_depth", Choice(depths, weights)))

    def _warp(self) -> Choice[Pair]:
        """One warp's fragments: as many as still leave the device enough warps."""
        fragments = math.prod(self.sizes[:DEPTH]) / math.prod(self.rows[0].shape[:2])
        ideal = min(max(fragments / (self.target.multiprocessors * _GOOD_WARPS), 1), 16)
        pairs = list(itertools.product(_SIDES, _SIDES))
        return Choice(pairs, [_near(m * n, ideal) * self._merit(m, n) for m, n in pairs])

    def _warps(self, warp: Pair) -> Choice[Pair]:
        weights = {
            (m, n): _near(m * n, _GOOD_WARPS) * self._merit(m * warp[0], n * warp[1])
            for m, n in itertools.product(_SIDES, _SIDES)
            if m * n <= _MAX_WARPS and self._fits((m * warp[0], n * warp[1]), 1, 1)
        }
        return Choice(weights, weights.values())

    def _steps(self, block: Pair) -> Choice[int]:
        steps = [n for n in _SIDES if self._fits(block, n, 1)]
        depth, step = self.sizes[DEPTH], self.rows[0].shape[2]
        return Choice(steps, [_near(n, 2) * _useful(depth, n * step) ** 4 for n in steps])

    def _depths(self, plan: Plan, swizzle: bool, is_async: bool) -> list[int]:
        block = tuple(math.prod(sizes[1:-1]) for sizes in plan.tiles[1:DEPTH])
        (stages, steps, _), is_open = plan.tiles[DEPTH], DEPTH in plan.open_levels
        fitting = [n for n in (2, 3, 4) if self._fits(block, steps, n, is_padded=not swizzle)]
        if is_async:
            return [n for n in fitting if is_open or n <= stages]
        # TVM's pipeline needs a fixed number of stages, and more than it holds.
        return [1, *(n for n in fitting[:2] if not is_open and n < stages)]

    def _merit(self, m: int, n: int) -> float:
        """Squares load least, and padding is wasted."""
        rows, columns, _ = self.rows[0].shape
        useful = _useful(self.sizes[1], m * rows) * _useful(self.sizes[2], n * columns)
        return m * n / (m + n) ** 2 * useful**4

    def _fits(self, block: Pair, steps: int, depth: int, *, is_padded: bool = True) -> bool:
        def size(rows: int, columns: int, dtype: str) -> int:
            padding = 2 * max(_ROW_PADDINGS) * max(rows, columns) * is_padded
            return rows * columns * np.dtype(dtype).itemsize + padding

        instruction = self.rows[0]
        m, n, k = (x * y for x, y in zip((*block, steps), instruction.shape, strict=True))
        stage = sum(size(side, k, instruction.operands[0]) for side in (m, n))
        result = size(m, n, instruction.total) * instruction.is_opaque
        return depth * stage + result <= self.target.max_shared_bytes


def _useful(size: int, tile: int) -> float:
    return size / (math.ceil(size / tile) * tile)


def _near(value: float, ideal: float) -> float:
    return math.exp(-(math.log2(value / ideal) ** 2) / 2)
