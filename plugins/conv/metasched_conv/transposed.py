"""Transposed convolution without multiplying zeros."""

import math
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from metasched.rules import (
    Access,
    Block,
    BlockInfo,
    Choice,
    Rule,
    Schedule,
    constant,
    find,
    is_call,
    substitute,
)

from .phases import Lattice, by_phases, uncast
from .products import Window, is_zero, table, windows


class SkipZeros(Rule):
    """Split a convolution over a zero-stuffed input into one dense convolution for each phase.

    With stride s, the outputs at s * q + phase meet real input on every s-th tap only. In two
    dimensions that leaves one product in s * s.
    """

    name = "skip-zeros"
    takes_open_sizes = False

    def rewrite(self, sch: Schedule) -> None:
        for block in sch.blocks():
            info = sch.info(block) if block.node is not None else None
            term = info.summand if info and sch.axis_loops(block) else None
            if info is None or term is None:
                continue
            conditions: list[Any] = []
            product = _unguarded(tvm_ffi.structural_map(term, _inliner(sch, block)), conditions)
            if not isinstance(product, tirx.Mul):
                continue
            factors = [_unguarded(factor, conditions) for factor in (product.a, product.b)]
            for data, weight in (factors, factors[::-1]):
                lattices = _lattices(info, data, weight, conditions)
                if lattices and sch.sample(block.label, Choice([True, False], [20, 1])):
                    sch.rewrite(by_phases(sch.func, info, data, weight, lattices))
                    break


def _inliner(sch: Schedule, block: Block) -> tuple[type, Any]:
    """Replaces loads by the expressions of the producers that only move, pad or stuff data."""
    producers = {
        info.write.buffer: (producer, info)
        for producer in sch.producers(block)
        if (info := sch.info(producer)) and not info.is_reduction and len(info.reads) == 1
    }

    def inline(load: ir.TensorLoad) -> Any:
        if load.source not in producers:
            return load
        producer, info = producers[load.source]
        is_bare = all(isinstance(index, ir.Var) for index in info.write.indices)
        if not is_bare or not isinstance(_unguarded(info.node.body.value, []), ir.TensorLoad):
            return load
        value = tvm_ffi.structural_map(info.node.body.value, _inliner(sch, producer))
        return substitute(value, dict(zip(info.write.indices, load.indices, strict=True)))

    return ir.TensorLoad, inline


def _unguarded(expr: Any, conditions: list[Any]) -> Any:
    """What `expr` is where it is not simply zero. The conditions for that join `conditions`."""
    if is_call(expr, "if_then_else") and is_zero(expr.args[2]):
        conditions += _conjuncts(expr.args[0])
        return _unguarded(expr.args[1], conditions)
    if isinstance(expr, tirx.Cast):
        return tirx.Cast(expr.ty, _unguarded(expr.value, conditions))
    return expr


def _conjuncts(condition: Any) -> list[Any]:
    if isinstance(condition, tirx.And):
        return _conjuncts(condition.a) + _conjuncts(condition.b)
    return [condition]


def _lattices(info: BlockInfo, data: Any, weight: Any, conditions: list[Any]) -> list[Lattice]:
    """One for each window of `data`, if that explains every condition and skips something."""
    loads = [uncast(data), uncast(weight)]
    if not all(isinstance(load, ir.TensorLoad) for load in loads) or find(
        conditions, ir.TensorLoad
    ):
        return []
    read, weights = (Access(load.source, tuple(load.indices), info.axes) for load in loads)
    lattices, unexplained = [], list(conditions)
    for window in windows(info, read):
        own = {info.axes[window.position].var, info.axes[window.tap].var}
        mine = [c for c in unexplained if set(find(c, ir.Var)) <= own]
        unexplained = [c for c in unexplained if not set(find(c, ir.Var)) <= own]
        lattice = _lattice(info, window, read.indices[window.dim], mine)
        if lattice is None or window.position in weights.axes:
            return []
        lattices.append(lattice)
    is_sound = not unexplained and not read.is_gather and not weights.is_gather
    return lattices if is_sound and any(lattice.stride > 1 for lattice in lattices) else []


def _lattice(info: BlockInfo, window: Window, index: Any, conditions: list[Any]) -> Lattice | None:
    tables = [table(expr, info, window) for expr in (index, *conditions)]
    is_live = np.logical_and.reduce([np.ones(tables[0].shape, bool), *tables[1:]])
    divisors = [constant(mod.b) or 1 for mod in find(conditions, (tirx.FloorMod, tirx.Mod))]
    stride = math.lcm(*divisors)
    down, across = np.indices(is_live.shape)
    for sign in (1, -1):
        slides = all(np.array_equal(t[:, ::sign][1:, :-1], t[:, ::sign][:-1, 1:]) for t in tables)
        residues = np.unique((down + sign * across)[is_live] % stride)
        if slides and residues.size == 1 and min(is_live.shape) > 1:
            return Lattice(window, sign, stride, int(residues[0]), conditions)
    return None
