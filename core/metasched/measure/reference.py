"""Test cases: random inputs, and what the unscheduled program makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from tvm import ir, tirx

from metasched.errors import UsageError
from metasched.ir.exprs import find, is_call
from metasched.ir.open_sizes import Sizes
from metasched.ir.recurrence import steps_in
from metasched.ir.workload import Workload
from metasched.language.schedule import Schedule
from metasched.measure.backend import Executable
from metasched.measure.builder import Builder, Built, bind
from metasched.measure.compare import Expectation, Tolerance
from metasched.measure.fence import bits, fenced, poisoned
from metasched.measure.interchange import HEAVY_ITERATIONS, reference_program
from metasched_runtime.arrays import empty
from metasched_runtime.signature import Argument, Array

_MOSTLY = 0.9
_CHAOS = 1000
"""A recurrence that amplifies a change of its inputs this much amplifies rounding as well."""

Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]
Run = Callable[..., dict[int, Array]]


@dataclass(frozen=True)
class Style:
    """How one case is drawn. Later draws are for where earlier ones give NaN or a constant."""

    floats: Sequence[Draw]
    is_whole: bool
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
        is_whole=False,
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
        is_whole=True,
        integer_reach=4,
        poison=0x5A,
    ),
)


@dataclass(frozen=True)
class Case:
    """Values for all of a workload's arguments, outputs included, in files."""

    folder: Path
    poison: int
    sizes: Sizes = field(default_factory=dict, hash=False)
    is_timed: bool = False

    def load(self, arguments: Sequence[Argument]) -> list[Array]:
        return [
            np.fromfile(self.folder / str(position), a.dtype).reshape(a.at(self.sizes).shape)
            for position, a in enumerate(arguments)
        ]

    def expectations(self, workload: Workload, values: Sequence[Array]) -> dict[int, Expectation]:
        """By position, what the check expects of each output. `values` is what `load` gave."""
        tolerance = Tolerance.of(replace(workload, timed_on=(self.sizes,)))
        return {
            n: Expectation(argument.name, values[n], tolerance, self._slack(n))
            for n, argument in enumerate(workload.arguments)
            if argument.kind == "output"
        }

    def _slack(self, position: int) -> Array | None:
        """For an output that amplifies rounding: how far each element moves with it."""
        path = self.folder / f"{position}.npy"
        return np.load(path) if path.exists() else None


def make_cases(workload: Workload, builder: Builder, number: int, folder: Path) -> list[Case]:
    """In one of the styles. Kernels are timed on real numbers."""
    style, rng = STYLES[number], np.random.default_rng(number)
    plain = builder.backend.plain_program(workload, builder.target)
    func = plain or reference_program(Schedule(workload, builder.target))
    built = builder.compile(workload, func, folder / "reference")
    executable, cases = builder.open(built), list[Case]()
    for sizes in (workload.typical, *workload.checked_on) if style.is_whole else workload.timed_on:
        case = Case(folder / str(len(cases)), style.poison, sizes, is_timed=not style.is_whole)
        sized = workload.for_sizes([sizes]) if sizes else workload
        if _write_case(sized, executable, built, style, rng, case.folder):
            cases.append(case)
        elif sizes not in workload.checked_on:  # The mean of nothing, say, may well be NaN.
            raise UsageError(
                f"{workload.name} gives only NaN or infinity on every kind of random input, "
                "so no kernel for it can be checked."
            )
    return cases


def _write_case(
    workload: Workload,
    executable: Executable,
    built: Built,
    style: Style,
    rng: np.random.Generator,
    folder: Path,
) -> bool:
    """Whether some draw gave outputs that would show a fault."""

    def run(values: list[Array], poison: int = style.poison) -> dict[int, Array]:
        """The outputs, by their positions."""
        outputs = {
            position: poisoned(fenced(values[position]), poison)
            for position, argument in enumerate(workload.arguments)
            if argument.kind == "output"
        }
        placed = [outputs.get(position, value) for position, value in enumerate(values)]
        call, arguments = bind(executable, built.signature, placed)
        call(*arguments)
        return outputs

    best_share, best_values = 0.0, []
    for draw in style.floats:
        values = [
            np.array(workload.typical[a.name], a.dtype)
            if a.is_size
            else _value(a, style, draw, rng)
            for a in workload.arguments
        ]
        outputs = run(values)
        values = [outputs.get(n, v) for n, v in enumerate(values)]
        share = min(map(_informative_share, outputs.values()))
        if steps_in(workload.func.body) and _is_chaotic(workload, values, rng, run):
            share /= 4
        if share > best_share:
            best_share, best_values = share, values
        if share >= _MOSTLY:
            break
    if not best_values:
        return False
    folder.mkdir()
    _require_defined_outputs(workload, best_values, style.poison, run)
    for position, slack in _sensitivity(workload, best_values, rng, run).items():
        # Whole results of whole inputs stay exact: their ties are what that case is for.
        expected = best_values[position].astype("f8")
        if not (style.is_whole and np.array_equal(expected, np.floor(expected), equal_nan=True)):
            np.save(folder / f"{position}.npy", slack)
    for position, value in enumerate(best_values):
        value.tofile(folder / str(position))
    return True


def _value(argument: Argument, style: Style, draw: Draw, rng: np.random.Generator) -> Array:
    dtype, shape = np.dtype(argument.dtype), argument.shape
    if argument.kind == "output":
        return empty(shape, dtype)
    value: Array
    if dtype.kind == "b":
        value = rng.integers(0, 2, shape)
    elif argument.index_limit is not None:
        value = rng.integers(argument.index_floor, argument.index_limit, shape)
    elif dtype.kind in "iu":
        low = max(-style.integer_reach, np.iinfo(dtype).min)
        value = rng.integers(low, min(style.integer_reach, np.iinfo(dtype).max) + 1, shape)
    else:
        value = draw(rng, shape)
        if dtype == np.float64 and not style.is_whole:  # Fill the bits that float32 lacks.
            value = value * rng.uniform(1 - 1e-6, 1, shape)
    return fenced(np.asarray(value).astype(dtype))


def _informative_share(output: Array) -> float:
    """From 0 to 1, how well this output would show a fault."""
    if not output.size:
        return 1
    finite = output[np.isfinite(output)]
    is_constant = finite.size > 1 and bool(np.all(finite == finite[0]))
    return finite.size / output.size * (0.5 if is_constant or not finite.any() else 1)


def _is_chaotic(
    workload: Workload, values: list[Array], rng: np.random.Generator, run: Run
) -> bool:
    """As an RNN is with large weights. Then two right kernels soon have nothing in common."""
    most = min(_CHAOS * Tolerance.of(workload).relative, 0.1)
    for position, slack in _sensitivity(workload, values, rng, run).items():
        size = np.nan_to_num(np.abs(values[position].astype("f8")), nan=0, posinf=0)
        if size.size and (slack > most * (size + np.median(size))).any():
            return True
    return False


def _require_defined_outputs(
    workload: Workload, values: list[Array], poison: int, run: Run
) -> None:
    """Refuse a program whose results depend on what its outputs held before."""
    outputs = [v for v, a in zip(values, workload.arguments, strict=True) if a.kind == "output"]
    shows_poison = any(
        (bits(v) == bits(poisoned(empty(1, v.dtype), poison))).any() for v in outputs
    )
    if shows_poison or workload.flops < HEAVY_ITERATIONS:
        for position, output in run(values, 0).items():
            if not np.array_equal(bits(output), bits(values[position])):
                raise UsageError(
                    f"'{workload.arguments[position].name}' is not written everywhere, or is read "
                    "before it is written. Give every element a value, zero if need be."
                )


def _sensitivity(
    workload: Workload, values: list[Array], rng: np.random.Generator, run: Run
) -> dict[int, Array]:
    """How far each output moves when the inputs move by as much as rounding is allowed to.

    `tanh` of a long sum, say, is small where the sum's error is not. Sums alone need none of this.
    """
    nodes = find(workload.func.body, (ir.Call, tirx.Cast))
    is_linear = not steps_in(workload.func.body) and all(
        "float" in str(node.ty) if isinstance(node, tirx.Cast) else is_call(node, "if_then_else")
        for node in nodes
    )
    relative = Tolerance.of(workload).relative
    is_float = [a.kind != "output" and "float" in a.dtype for a in workload.arguments]
    if is_linear or not relative or not any(is_float):
        return {}
    slack: dict[int, Array] = {}
    for _ in range(2):
        noise = [relative * rng.choice([-1, 1], value.shape) for value in values]
        for sign in (1, -1):
            moved = [
                np.asarray(value * (1 + sign * change)).astype(value.dtype) if is_moved else value
                for value, change, is_moved in zip(values, noise, is_float, strict=True)
            ]
            for position, output in run(moved).items():
                with np.errstate(invalid="ignore"):
                    shift = np.abs(output.astype("f8") - values[position].astype("f8"))
                shift = np.nan_to_num(shift, nan=0, posinf=0)
                slack[position] = np.maximum(slack.get(position, shift), shift)
    return slack
