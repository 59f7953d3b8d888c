"""What both rules do with their stages: draw a tile, have it scheduled, and loop over it."""

import dataclasses
import math

from tvm import tirx

from metasched import Workload
from metasched.rules import CpuTarget, Reject, Rewriter, Schedule, Space

from .programs import programs
from .sizes import Sizes, tilings
from .splicing import splice
from .streaming import Stream


def compute_by_tiles(
    sch: Schedule,
    rule: str,
    label: str,
    stream: Stream,
    rewriter: Rewriter,
    *,
    shares_tiles: bool = False,
) -> None:
    """Each thread takes whole tiles. With `shares_tiles`, all work on one tile at a time."""
    assert isinstance(sch.target, CpuTarget)
    one_thread = dataclasses.replace(sch.target, threads=1)
    outer, inner = (one_thread, sch.target) if shares_tiles else (sch.target, one_thread)
    options = tilings(stream, outer)
    sizes: Sizes = ()
    for position in range(len(options.default)):
        sizes += (sch.sample(f"{label}.size{position}", options.choice(sizes)),)
    if options.cost(sizes) == math.inf:
        raise Reject("a tile would need all of an open axis")
    others = Space("tile", inner.kind, tuple(x for x in sch.rules if x.name != rule))

    def schedule(name: str, workload: Workload) -> tirx.PrimFunc:
        part = sch.part(f"{label}.{name}", workload, inner)
        for turn in others.turns(part):
            turn.take(part)
        return part.func

    sources = frozenset().union(*(stage.sources for stage in stream.stages))
    constants = frozenset(filter(sch.is_constant, sources - stream.buffers))
    splice(rewriter, programs(stream, sizes, constants), schedule, outer.threads)
