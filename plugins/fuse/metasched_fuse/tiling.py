"""What both rules do with their stages: draw a tile, have it scheduled, and loop over it."""

import dataclasses

from tvm import tirx

from metasched import Workload
from metasched.rules import CpuTarget, Rewriter, Schedule, Space, Target

from .cycles import cpu_tilings
from .frames import frames
from .gpu.planning import compute_in_kernel
from .programs import programs
from .splicing import splice
from .streaming import Stream


def compute_by_tiles(
    sch: Schedule, rule: str, label: str, stream: Stream, rewriter: Rewriter
) -> None:
    if not isinstance(sch.target, CpuTarget):
        compute_in_kernel(sch, label, stream, rewriter)
        return
    frame = frames(stream, cpu_tilings(stream, sch.target).drawn(sch, label))
    one_thread = dataclasses.replace(sch.target, threads=1, most_threads=1)

    def schedule(name: str, workload: Workload) -> tirx.PrimFunc:
        return scheduled(sch, rule, f"{label}.{name}", workload, one_thread)

    sources = frozenset().union(*(stage.sources for stage in stream.stages))
    constants = frozenset(filter(sch.is_constant, sources - stream.buffers))
    splice(rewriter, programs(frame, constants), schedule)


def scheduled(
    sch: Schedule, rule: str, name: str, workload: Workload, target: Target
) -> tirx.PrimFunc:
    """By all the space's rules but `rule`, with their sites under `name`."""
    others = Space("part", target.kind, tuple(x for x in sch.rules if x.name != rule))
    part = sch.part(name, workload, target)
    for turn in others.turns(part):
        turn.take(part)
    return part.func
