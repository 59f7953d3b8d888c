"""Drawing a GPU's kernel for a group."""

import math

from metasched.rules import Choice, GpuTarget, MatrixUnit, Rewriter, Schedule

from ..groups import Group, by_components, has_statistics
from ..streaming import Stream, streamed
from .choices import GpuTilings, gpu_tilings
from .costs import unfused_cycles
from .kernel import add_kernel
from .layout import narrow_factors, rows_of
from .parts import merging

_NO_UNIT = "none"
_DOUBT = 1.3  # Unfused kernels are estimated with none of their waits.


def compute_in_kernel(sch: Schedule, label: str, stream: Stream, rewriter: Rewriter) -> None:
    names = list(units := _ranked_units(sch, stream))
    choice = Choice(names, [8.0**-rank for rank in range(len(names))], fallbacks=names[1:])
    name = sch.sample(f"{label}.unit", choice) if names[1:] else names[0]
    tilings = gpu_tilings(stream, sch.target, units[name])
    layout = tilings.layout(tilings.drawn(sch, label))
    if layout.team.parts == 1:
        add_kernel(rewriter, layout, {})
        return
    saved, rest = merging(stream, layout.team.parts)
    add_kernel(rewriter, layout, {state: rewriter.declare(x) for state, x in saved.items()})
    compute_in_kernel(sch, f"{label}.merge", rest, rewriter)


def streamed_once(group: Group) -> Stream:
    """In chunks, unless the results would then read the inputs a second time, as a norm's do."""
    stream = streamed(group, over_inputs=not has_statistics(group))
    is_twice = any(stage.buffer in stream.dims for stage in stream.finish)
    return Stream(by_components(group)) if is_twice else stream


def pays(sch: Schedule, group: Group, stream: Stream) -> bool | None:
    """None if there is no tile at all."""
    if not (usual := usual_tilings(sch, stream)).is_possible:
        return None
    assert isinstance(sch.target, GpuTarget)
    rate = max((unit.rate for unit in _units(sch, stream)), default=0)
    return usual.least < _DOUBT * unfused_cycles(group, sch.target, rate)


def usual_tilings(sch: Schedule, stream: Stream) -> GpuTilings:
    return gpu_tilings(stream, sch.target, next(iter(_ranked_units(sch, stream).values())))


def _ranked_units(sch: Schedule, stream: Stream) -> dict[str, MatrixUnit | None]:
    """The best first. To do without can pay only where there are few rows."""
    rows, units = rows_of(stream), _units(sch, stream)
    rivals = [*units, None] if rows is None or rows.extent < MatrixUnit.SIDE else units
    costs = {unit: gpu_tilings(stream, sch.target, unit).least for unit in rivals}
    ranked = sorted((unit for unit in costs if costs[unit] < math.inf), key=costs.__getitem__)
    return {unit.name if unit else _NO_UNIT: unit for unit in (*ranked, None)}


def _units(sch: Schedule, stream: Stream) -> list[MatrixUnit]:
    types = {str(x.ty) for stage in stream.stages for x, _, _ in narrow_factors(stage)}
    if len(types) != 1:
        return []
    return [unit for rule in sch.rules for unit in rule.matrix_units(min(types), sch.target)]
