"""Winograd's algorithm for 3x3 convolutions."""

import contextlib
import math
from typing import Annotated

import numpy as np
from pydantic import Field
from tvm import ir, tirx

from metasched.rules import Access, Block, Choice, CpuTarget, Loop, Reject, Role, Rule, Schedule

from .products import table, windows
from .toom_cook import ERRORS, TAPS
from .winograd_blocks import Convolution, transformed

_DIRECT = 1
_MIN_CHANNELS = 16
_ENOUGH_TILES = 32  # With fewer, reading the larger weights costs more than the products save.


class Winograd(Rule):
    """Trade products for additions: tiles of 2x2 need 2.25 times fewer, and of 4x4, 4 times fewer.

    It serves float32, channels-last convolutions of stride 1 with constant weights. The default is
    always the direct algorithm, so a kernel gets this rounding only if it was measured faster.
    """

    name = "winograd"
    takes_open_sizes = False

    max_error: Annotated[float, Field(ge=0)] = 2e-5
    """Tile sizes that add more error than this, relative to the output's size, are not drawn."""

    def rewrite(self, sch: Schedule) -> None:
        sizes = [size for size, error in ERRORS.items() if error <= self.max_error]
        for block in sch.blocks() if isinstance(sch.target, CpuTarget) else ():
            convolution = _recognise(sch, block)
            if convolution is None:
                continue
            area = math.prod(convolution.info.axes[w.position].extent for w in convolution.windows)
            priors = [min(1.0, area / size**2 / _ENOUGH_TILES) ** 2 for size in sizes]
            size = sch.sample(block.label, Choice([_DIRECT, *sizes], [1, *priors], default=_DIRECT))
            if size != _DIRECT:
                func, passes = transformed(sch.func, convolution, size)
                blocks = {str(new.node.name_hint): new for new in sch.rewrite(func)}
                for first, second in zip(passes[::2], passes[1::2], strict=True):
                    sch.claim(blocks[first])
                    sch.claim(blocks[second]).staged.append(blocks[first])
                sch.declare_error(ERRORS[size])

    def place(self, sch: Schedule, block: Block) -> None:
        """Each transform is two passes. Do both for one tile at a time, in registers."""
        plan = sch.own_plan(block)
        if not plan or not plan.staged or not isinstance(sch.target, CpuTarget):
            return
        (first,) = plan.staged
        _join_products(sch, first, block)
        *_, rows, columns, channels = sch.own_loops(block)
        lanes = math.gcd(channels.extent or 1, sch.target.lanes("float32"))
        vectors, _ = sch.split(channels, [None, lanes])
        sch.reorder(vectors, rows, columns)
        sch.compute_at(first, vectors)
        sch.set_scope(first, 0, "local")
        for loop in (rows, columns, *sch.own_loops(first)[:2]):
            sch.unroll(loop)  # Each choice of a matrix row now folds away.


def _join_products(sch: Schedule, first: Block, second: Block) -> None:
    """Move the passes into the threads' loop over the products, so that tiles stay in cache."""
    for products in (*sch.consumers(second), *sch.producers(first)):
        plan = sch.plan_of(products)
        loop = plan.innermost(Role.PARALLEL) if plan else None
        if loop is None or not _spans_whole_tiles(sch, products, loop):
            continue
        if not sch.sample("fuse", Choice([True, False], [4, 1])):
            return
        with contextlib.suppress(Reject):
            if products in sch.consumers(second):
                sch.compute_at(second, loop, True)
            else:
                sch.reverse_compute_at(first, loop, True)
                sch.reverse_compute_at(second, loop, True)
        return


def _spans_whole_tiles(sch: Schedule, products: Block, loop: Loop) -> bool:
    """Whether `loop` leaves all of a tile's transformed elements and channels inside."""
    info = sch.info(products)
    assert info is not None
    inside = sch.tile_under(products, loop)
    e, f, _, channels = info.spatial_axes[-4:]
    return all(inside.get(axis, 1) == info.axes[axis].extent for axis in (e, f, channels))


def _recognise(sch: Schedule, block: Block) -> Convolution | None:
    info = sch.info(block) if block.node is not None else None
    term = info.summand if info and sch.axis_loops(block) else None
    if not info or not isinstance(term, tirx.Mul) or info.write.dtype != "float32":
        return None
    if (
        not all(isinstance(factor, ir.TensorLoad) for factor in (term.a, term.b))
        or len(info.reads) != 2
    ):
        return None
    data, weights = sorted(info.reads, key=lambda read: sch.is_constant(read.buffer))
    found = windows(info, data)
    if len(found) != 2 or len(data.shape) != 4 or len(info.write.shape) != 4 or len(info.axes) != 7:
        return None
    for window, dim in zip(found, (1, 2), strict=True):
        steps = table(data.indices[window.dim], info, window)
        is_plain = steps.shape[1] == TAPS and np.array_equal(steps, np.indices(steps.shape).sum(0))
        if not is_plain or (window.dim, info.write.dim_of(window.position)) != (dim, dim):
            return None
    (channel,) = set(info.reduction_axes).difference(window.tap for window in found)
    batch, filters = (_bare_axis(info.write, dim) for dim in (0, 3))
    is_dense = (
        filters is not None
        and (_bare_axis(data, 0), _bare_axis(data, 3)) == (batch, channel)
        and weights.axes == {channel, filters, *(window.tap for window in found)}
        and min(info.axes[channel].extent, info.axes[filters].extent) >= _MIN_CHANNELS
    )
    is_ready = sch.is_constant(weights.buffer) and batch is not None
    return Convolution(info, data, weights, found) if is_dense and is_ready else None


def _bare_axis(access: Access, dim: int) -> int | None:
    return next((axis for axis in access.dim_axes[dim] if access.dim_of(axis) == dim), None)
