"""Sharing a tile's chunks among several blocks, where there are too few tiles to fill a GPU.

Each block saves its running results. A second kernel combines them in a fixed order, as the online
softmax combines chunks, and finishes the group.
"""

import functools

from tvm import ir, tirx

from metasched.rules import Axis

from ..stages import Stage
from ..streaming import Stream, finite


def can_be_parted(stream: Stream) -> bool:
    inner = {stage.buffer for stage in stream.step}
    is_apart = all(inner.isdisjoint(stage.sources) for stage in stream.finish)
    return bool(stream.running) and stream.time is None and is_apart


@functools.lru_cache(maxsize=64)
def merging(stream: Stream, parts: int) -> tuple[dict[ir.Var, ir.Var], Stream]:
    """A tensor for the parts of each state, and the stages that make the results of those."""
    saved, stages, top = {}, [], stream.running[0].state
    for each in stream.running:
        assert each.chunk
        state, axes, dtype = each.state, each.first.axes, each.first.axes[0].var.ty
        shape, part = (
            [tirx.const(parts, dtype), *state.shape],
            Axis(ir.Var("part", dtype), parts, True),
        )
        saved[state] = tirx.decl_buffer(shape, state.dtype, f"{state.name}_parts", layout=None)
        term = tirx.BufferLoad(saved[state], [part.var, *(axis.var for axis in axes)])
        if each.row is not None:
            own, whole = saved[top][(part.var, *each.row)], top[tuple(each.row)]
            term = tirx.Mul(term, tirx.exp(tirx.Sub(own, finite(whole))))
        stages.append(Stage(state, axes, term, (part,), each.chunk.combine, each.chunk.init))
    return saved, Stream(_needed((*stages, *stream.finish)))


def _needed(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    wanted = {stage.buffer for stage in stages if stage.is_result}
    for stage in reversed(stages):
        wanted |= stage.sources if stage.buffer in wanted else set()
    return tuple(stage for stage in stages if stage.buffer in wanted)
