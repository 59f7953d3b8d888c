"""Sharing a long sum among a GPU's thread blocks."""

import functools
import itertools
import math
import operator

from tvm import tirx

from metasched.rules import (
    Axis,
    Choice,
    Contraction,
    GpuTarget,
    Rewriter,
    Rule,
    Schedule,
    substitute,
)

_PARTS = (2, 3, 4, 6, 8, 9, 12, 16, 32)
_TILE = 64  # About the smallest side of a tile that is computed at full speed.
_RUN_BYTES = 128  # A part's share of a row is whole cache lines.
_WORTH_A_LAUNCH = 1 << 11
"""The bytes of each row that a block must be spared, to pay for the kernel that adds the parts."""


class SplitReduction(Rule):
    """Sum a product in several parts, where it has too few tiles for the multiprocessors.

    Each part is a matrix of a batch, for whichever rule tiles the product. A second kernel adds the
    parts in a fixed order, so the result is the same from run to run.
    """

    name = "split-reduction"

    def rewrite(self, sch: Schedule) -> None:
        if not isinstance(target := sch.target, GpuTarget):
            return
        for block in sch.blocks():
            product = Contraction.of(sch.info(block)) if block.node is not None else None
            if not (product and product.rows and product.columns and sch.axis_loops(block)):
                continue
            if len(weights := _weights(product, target.multiprocessors)) > 1:
                parts = sch.sample(block.label, Choice(weights, weights.values()))
                if parts > 1:
                    sch.rewrite(_in_parts(sch.func, product, parts))


def _weights(product: Contraction, multiprocessors: int) -> dict[int, float]:
    """For each number of parts. A block's time is about the bytes of its rows."""
    batch, rows, columns, depth = product.sizes
    tiles = batch * math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    row_bytes = depth * product.left.reads[0].itemsize
    costs = {1: float(row_bytes)}
    for parts in _PARTS:
        if tiles * parts <= 4 * multiprocessors and _factors(product, parts):
            waves = math.ceil(tiles * parts / multiprocessors)
            costs[parts] = waves * row_bytes / parts + _WORTH_A_LAUNCH * (1 + parts / 32)
    least = min(costs.values())
    return {parts: (least / cost) ** 3 for parts, cost in costs.items() if cost < 2.5 * least}


def _factors(product: Contraction, parts: int) -> list[int] | None:
    """How many pieces each of the sum's axes is cut into, the outermost first."""
    factors: list[int] = []
    for number in product.depth:
        axis, unit = product.info.axes[number], 1
        for read in product.info.reads:
            unit = max(unit, _RUN_BYTES // read.itemsize) if read.stride(number) == 1 else unit
        pieces = 1 if axis.is_open or axis.extent % unit else axis.extent // unit
        factors.append(math.gcd(pieces, parts // math.prod(factors)))
    return factors if math.prod(factors) == parts else None


def _in_parts(func: tirx.PrimFunc, product: Contraction, parts: int) -> tirx.PrimFunc:
    info = product.info
    rewriter, name = Rewriter(func, info.node), str(info.node.name_hint)
    spatial, pieces, steps, values = [info.axes[n] for n in info.spatial_axes], [], [], {}
    for number, factor in zip(product.depth, _factors(product, parts) or (), strict=True):
        step = axis = info.axes[number]
        if factor > 1:
            pieces.append(piece := rewriter.axis("part", factor))
            step = Axis(axis.var, axis.extent // factor, is_reduction=True)
            values[axis.var] = piece.var * step.extent + axis.var
        steps.append(step)

    own = [axis.var for axis in spatial]
    at = (*(piece.var for piece in pieces), *own)
    shape = [axis.extent for axis in (*pieces, *spatial)]
    partial = rewriter.buffer(f"{name}_parts", shape, info.write.dtype)
    rewriter.block(
        rewriter.unused_name(f"{name}_parts"),
        [*pieces, *spatial, *steps],
        tirx.BufferStore(partial, partial[at] + substitute(info.summand, values), at),
        tirx.BufferStore(partial, info.node.init.value, at),
    )
    numbers = itertools.product(*(map(rewriter.index, range(piece.extent)) for piece in pieces))
    total = functools.reduce(operator.add, (partial[(*each, *own)] for each in numbers))
    rewriter.block(name, spatial, tirx.BufferStore(info.write.buffer, total, info.write.indices))
    return rewriter.finish()
