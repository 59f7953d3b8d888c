"""What both rules do with their stages: draw a tile, have it scheduled, and loop over it."""

import dataclasses
import math

from tvm import tirx

from metasched import Workload
from metasched.rules import CpuTarget, Reject, Rewriter, Schedule, Space, Target

from .programs import programs
from .sizes import Sizes, tilings
from .splicing import splice
from .streaming import Stream


def compute_by_tiles(
    sch: Schedule, rule: str, label: str, stream: Stream, rewriter: Rewriter
) -> None:
    assert isinstance(sch.target, CpuTarget)
    options, one_thread = tilings(stream, sch.target), dataclasses.replace(sch.target, threads=1)
    sizes: Sizes = ()
    for position in range(len(options.default)):
        sizes += (sch.sample(f"{label}.size{position}", options.choice(sizes)),)
    if options.cost(sizes) == math.inf:
        raise Reject("a tile would need all of an open axis")

    def schedule(name: str, workload: Workload) -> tirx.PrimFunc:
        return scheduled(sch, rule, f"{label}.{name}", workload, one_thread)

    sources = frozenset().union(*(stage.sources for stage in stream.stages))
    constants = frozenset(filter(sch.is_constant, sources - stream.buffers))
    splice(rewriter, programs(stream, sizes, constants), schedule, sch.target.threads)


def scheduled(
    sch: Schedule, rule: str, name: str, workload: Workload, target: Target
) -> tirx.PrimFunc:
    """By all the space's rules but `rule`, with their sites under `name`."""
    others = Space("part", target.kind, tuple(x for x in sch.rules if x.name != rule))
    part = sch.part(name, workload, target)
    for turn in others.turns(part):
        turn.take(part)
    return part.func
