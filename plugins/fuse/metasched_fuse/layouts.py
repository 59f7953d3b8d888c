"""Laying a recurrence's tensors out so that its vectors run along a long axis.

A state of 16 numbers for each channel fills one vector, which a sum over them has to fold at every
step. With the channels along the lanes, that sum is plain vector additions.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Axis, Choice

from .cuts import linked_dims
from .stages import Read, Stage
from .streaming import Stream

T = TypeVar("T")

_SHORT = 4  # Vectors.


def turning(stream: Stream, lanes: int) -> Choice[bool] | None:
    """Whether to move the state's longest axis last. None if it is last already."""
    state = _largest_state(stream)
    last = next((axis for axis in reversed(state.axes) if axis.extent > 1), None)
    if last is None or last is _longest(state) or _longest(state).extent < lanes:
        return None
    is_folded = any(axis.extent == last.extent for stage in stream.step for axis in stage.over)
    pays = last.extent < lanes or (is_folded and last.extent <= _SHORT * lanes)
    return Choice([True, False], [8, 1] if pays else [1, 4])


@functools.lru_cache(maxsize=16)
def turned(stream: Stream) -> Stream:
    state = _largest_state(stream)
    linked, _ = linked_dims(stream.stages, stream.carried)
    dims = dict(sorted(linked[state.buffer, state.axes.index(_longest(state))], key=lambda x: x[1]))
    inner = [x.buffer for x in stream.stages if x.buffer in dims and not x.is_result]
    buffers = {x: _buffer(_last(x.shape, dims[x]), x.dtype, str(x.name)) for x in inner}

    def load(x: ir.TensorLoad) -> Any:
        if x.source not in buffers:
            return x
        return tirx.BufferLoad(buffers[x.source], _last(x.indices, dims[x.source]))

    def new(stage: Stage) -> Stage:
        value = tvm_ffi.structural_map(stage.value, (ir.TensorLoad, load))
        if stage.buffer not in buffers:
            return replace(stage, value=value)
        axes = _last(stage.axes, dims[stage.buffer])
        return replace(stage, buffer=buffers[stage.buffer], axes=axes, value=value)

    stages = {stage: new(stage) for stage in stream.stages}
    outer = {x for stage in stream.step for x in stage.sources} - stream.buffers
    step = []
    for old in stream.step:
        lanes = old.axes[dims[old.buffer]] if old.buffer in buffers else None
        *copies, stages[old] = _with_operands_turned(stages[old], lanes, outer)
        step += [*copies, stages[old]]
    running = (
        replace(x, state=stages[x.first].buffer, first=stages[x.first], updated=stages[x.updated])
        for x in stream.running
    )
    finish = tuple(map(stages.__getitem__, stream.finish))
    return replace(stream, step=tuple(step), running=tuple(running), finish=finish)


def _with_operands_turned(stage: Stage, lanes: Axis | None, outer: set[ir.Var]) -> list[Stage]:
    """It, after a copy of each matrix from outside that it would read down the columns."""
    copies: dict[Any, Stage] = {}
    for read in (x for x in stage.distinct_reads if x.buffer in outer and lanes):
        assert lanes
        others = [x for x in (*stage.axes, *stage.over) if x is not lanes and _moves(x, read)]
        dims = [read.dim_of(axis) for axis in (*others, lanes)]
        if _is_across(dims):
            axes = tuple(replace(axis, is_reduction=False) for axis in (*others, lanes))
            shape = [read.buffer.shape[dim] for dim in dims]
            buffer = _buffer(shape, read.buffer.dtype, f"{read.buffer.name}_turned")
            copies[tvm_ffi.StructuralKey(read.load)] = Stage(buffer, axes, read.load)
    return [*copies.values(), replace(stage, value=_from_copies(stage.value, copies))]


def _from_copies(value: Any, copies: Mapping[Any, Stage]) -> Any:
    def load(x: ir.TensorLoad) -> Any:
        copy = copies.get(tvm_ffi.StructuralKey(x))
        return copy.own(copy.buffer) if copy else x

    return tvm_ffi.structural_map(value, (ir.TensorLoad, load))


def _moves(axis: Axis, read: Read) -> bool:
    return axis.extent > 1 and axis.var in read.variables


def _is_across(dims: Sequence[int | None]) -> bool:
    plain = [dim for dim in dims if dim is not None]
    return len(plain) == len(dims) and plain[-1] != max(plain)


def _largest_state(stream: Stream) -> Stage:
    return max(stream.start, key=lambda first: first.size)


def _longest(stage: Stage) -> Axis:
    return max(reversed(stage.axes), key=lambda axis: axis.extent)


def _last(items: Sequence[T], dim: int) -> tuple[T, ...]:
    return *items[:dim], *items[dim + 1 :], items[dim]


def _buffer(shape: Sequence[Any], dtype: Any, name: str) -> ir.Var:
    return tirx.decl_buffer(shape, dtype, name, layout=None)
