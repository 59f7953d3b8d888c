"""A small model of how long a wgmma kernel takes: waves of thread blocks, and their traffic."""

import math
from typing import NamedTuple

from metasched.rules import GpuTarget


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int


class Config(NamedTuple):
    rows: int
    columns: int
    depth: int
    warpgroups: int
    stages: int

    def shared_bytes(self, itemsize: int) -> int:
        return self.stages * (self.rows + self.columns) * self.depth * itemsize


def microseconds(problem: Problem, config: Config, target: GpuTarget) -> float:
    blocks = (
        problem.batch
        * math.ceil(problem.rows / config.rows)
        * math.ceil(problem.columns / config.columns)
    )
    each = max(
        config.rows * config.columns * config.depth / 3.3e6,
        (config.rows + config.columns) * config.depth * 2 / 6e4,
        0.2,
        0.7 / (config.stages - 2) * 0.7,
    )
    return 2 + math.ceil(blocks / target.multiprocessors) * (
        1 + math.ceil(problem.depth / config.depth) * each
    )
