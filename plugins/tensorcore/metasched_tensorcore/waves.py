"""A small model of how long a wgmma kernel takes: waves of thread blocks, and their traffic."""

import math
from typing import NamedTuple

from metasched.rules import GpuTarget

LINE_BYTES = 128
"""The depth of a stage, in every kernel that the costs were fitted to."""
_RESERVED_BYTES = 2048  # Of shared memory, for a block's barriers and for the system.
_OTHER_REGISTERS = 32
_WARPGROUP = 128


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    """Of an operand."""


class Config(NamedTuple):
    rows: int
    columns: int
    depth: int
    warpgroups: int
    stages: int

    def stage_bytes(self, itemsize: int) -> int:
        return (self.rows + self.columns) * self.depth * itemsize


class Costs(NamedTuple):
    """In microseconds, on an H100. `benchmarks/gpu_waves.py` fits them."""

    launch: float = 1.4
    block: float = 0.56
    """To fill the pipeline, and to drain it."""
    result: float = 0.068
    """For a thousand results to leave the registers."""
    products: float = 0.3
    """For a multiprocessor to sum a million products of 16-bit operands."""
    iteration: float = 0.22
    """The least for a line of depth, with its barrier and its instructions."""
    latency: float = 0.45
    """From a fetch to its arrival."""
    fetched: float = 0.0097
    """For a multiprocessor to fetch a thousand bytes from the L2."""
    streamed: float = 0.38
    """For the device to read a million bytes of its memory."""
    narrow: float = 30.0
    """The bytes that each row of a tile costs there, beyond its own."""


def microseconds(problem: Problem, config: Config, target: GpuTarget, costs: Costs) -> float:
    batch, rows, columns, depth, itemsize = problem
    blocks = batch * math.ceil(rows / config.rows) * math.ceil(columns / config.columns)
    queue = math.ceil(blocks / target.multiprocessors)
    together = min(queue, _resident(config, itemsize, target))
    results, stage_bytes = config.rows * config.columns, config.stage_bytes(itemsize)

    # What a block needs of its multiprocessor, which those that share one take turns at.
    products = costs.products * results * config.depth * itemsize / 2e6
    own = _larger(products, costs.fetched * stage_bytes / 1e3)
    # What it waits for, while the others work.
    iterations, lines = math.ceil(depth / config.depth), config.depth * itemsize / LINE_BYTES
    ahead = min(config.stages - 2, iterations)
    idle = _larger(costs.iteration * math.ceil(lines), costs.latency / ahead)
    finish = costs.result * results / 1e3

    def wave(count: int) -> float:
        alone = costs.block + iterations * max(own, idle) + finish
        return _larger(alone, count * (iterations * own + finish)) if count > 1 else alone * count

    busy = queue // together * wave(together) + wave(queue % together)
    streaming = costs.streamed * batch * (rows + columns) * depth * itemsize / 1e6
    streaming *= 1 + costs.narrow / (config.columns * itemsize)
    return costs.launch + _larger(busy, streaming)


def _resident(config: Config, itemsize: int, target: GpuTarget) -> int:
    """How many blocks a multiprocessor holds at once."""
    shared = config.stages * config.stage_bytes(itemsize) + _RESERVED_BYTES
    registers = config.rows * config.columns + _OTHER_REGISTERS * _WARPGROUP * config.warpgroups
    return max(1, min(target.max_shared_bytes // shared, target.block_registers // registers))


def _larger(a: float, b: float) -> float:
    """Rounded off, since two limits that are close to each other both show."""
    return float((a**4 + b**4) ** 0.25)
