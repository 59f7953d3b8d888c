"""Test cases: random inputs, and what the unscheduled program makes of them."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tvm import s_tir, tirx

from metasched.errors import Reject, UsageError
from metasched.ir.arrays import aligned, empty
from metasched.ir.signature import Argument, Array
from metasched.ir.workload import Workload
from metasched.language.recorder import Block
from metasched.language.schedule import Schedule
from metasched.measure.builder import Builder, Built, bind

HEAVY_ITERATIONS = 50_000_000
"""From here a block takes the naive loop order so long that the reference reorders it."""

_MOSTLY = 0.9

Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]


@dataclass(frozen=True)
class Style:
    """How one case is drawn. Later draws are for where earlier ones give NaN or a constant."""

    floats: Sequence[Draw]
    integer_reach: int
    poison: int
    """The byte that outputs hold before a run."""


STYLES = (
    # Real numbers show a loss of precision.
    Style(
        floats=(
            lambda rng, shape: rng.standard_normal(shape, np.float32),
            lambda rng, shape: rng.uniform(0.05, 0.95, shape),
            lambda rng, shape: rng.normal(0, 0.02, shape),
            lambda rng, shape: rng.uniform(1.05, 4, shape),
        ),
        integer_reach=255,
        poison=0xFF,
    ),
    # Sums of small integers are exact in any order, so they show one wrong term among millions.
    Style(
        floats=(
            lambda rng, shape: rng.integers(-4, 5, shape, np.int8),
            lambda rng, shape: rng.integers(1, 5, shape, np.int8),
            lambda rng, shape: rng.integers(1, 8, shape, np.int8) / 8,
            lambda rng, shape: rng.integers(-4, 5, shape, np.int8) / 256,
        ),
        integer_reach=4,
        poison=0x5A,
    ),
)


@dataclass(frozen=True)
class Case:
    """Values for all of a workload's arguments, outputs included, in files."""

    folder: Path
    poison: int

    def load(self, arguments: Sequence[Argument]) -> list[Array]:
        return [
            np.fromfile(self.folder / str(position), argument.dtype).reshape(argument.shape)
            for position, argument in enumerate(arguments)
        ]


def make_case(
    workload: Workload, builder: Builder, number: int, folder: Path, *, positive: bool = False
) -> Case:
    """Draw case `number`. With `positive`, no integer is zero, so none is divided by it."""
    style = STYLES[number]
    func = reference_program(Schedule(workload, builder.target))
    built = builder.compile(workload, func, folder / "reference")
    rng = np.random.default_rng(number)
    best_share, best_values = 0.0, []
    for draw in style.floats:
        values = [_value(argument, style, draw, rng, positive) for argument in workload.arguments]
        share = _informative_share(builder, built, values)
        if share > best_share:
            best_share, best_values = share, values
        if share >= _MOSTLY:
            break
    if not best_values:
        raise UsageError(
            f"{workload.name} gives only NaN or infinity on every kind of random input, "
            "so no kernel for it can be checked."
        )
    for position, value in enumerate(best_values):
        value.tofile(folder / str(position))
    return Case(folder, style.poison)


def reference_program(sch: Schedule) -> tirx.PrimFunc:
    """The unscheduled program, with the loops of heavy reductions interchanged.

    Each element still gets the same operations in the same order, so the results are the same to
    the bit. Left alone, a large matmul would take longer than its whole tuning budget.
    """
    if isinstance(sch.func.body.block.body, tirx.For | tirx.SeqStmt | s_tir.SBlockRealize):
        for block in sch.blocks():
            with contextlib.suppress(Reject):
                _interchange(sch, block)
    return sch.func


def _interchange(sch: Schedule, block: Block) -> None:
    info, loops = sch.info(block), sch.axis_loops(block)
    if not info or not loops or not info.is_reduction or info.iterations < HEAVY_ITERATIONS:
        return
    spatial = [axis for axis in info.spatial_axes if info.axes[axis].extent > 1]
    if len(spatial) < 2:
        return
    nest = sch.loops(block)
    if all(read.stride(spatial[-1]) in (0, 1) for read in info.reads):
        innermost = loops[spatial[-1]]
        sch.reorder(*(loop for loop in nest if loop is not innermost), innermost)
    sch.parallel(loops[spatial[0]])


def _value(
    argument: Argument, style: Style, draw: Draw, rng: np.random.Generator, positive: bool
) -> Array:
    dtype, shape = np.dtype(argument.dtype), argument.shape
    if argument.kind == "output":
        return poisoned(empty(shape, dtype), style.poison)
    value: Array
    if dtype.kind == "b":
        value = rng.integers(0, 2, shape)
    elif argument.index_limit is not None:
        value = rng.integers(0, argument.index_limit, shape)
    elif dtype.kind in "iu":
        low = 1 if positive else max(-style.integer_reach, np.iinfo(dtype).min)
        value = rng.integers(low, min(style.integer_reach, np.iinfo(dtype).max) + 1, shape)
    else:
        value = draw(rng, shape)
        if dtype == np.float64 and style.integer_reach > 4:  # Fill the bits that float32 lacks.
            value = value * rng.uniform(1 - 1e-6, 1, shape)
    return aligned(np.asarray(value).astype(dtype))


def poisoned(array: Array, byte: int) -> Array:
    array.reshape(-1).view(np.uint8).fill(byte if array.dtype.kind != "b" else byte & 1)
    return array


def _informative_share(builder: Builder, built: Built, values: list[Array]) -> float:
    """Run the program, and rate its outputs from 0 to 1 by how well they would show a fault."""
    run, arguments = bind(builder.open(built), built.signature, values)
    run(*arguments)
    shares = []
    for argument, value in zip(built.signature.arguments, values, strict=True):
        if argument.kind == "output":
            finite = value[np.isfinite(value)]
            is_constant = finite.size > 1 and bool(np.all(finite == finite[0]))
            is_blank = is_constant or not finite.any()
            shares.append(finite.size / value.size * (0.5 if is_blank else 1))
    return min(shares)
